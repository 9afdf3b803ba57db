/* Every name is taken relative to its open bucket, and no link is followed, so nothing outside the
 * store is read or removed. */
#include "base/clock.h"
#include "base/sys.h"
#include "inspect/scan.h"
#include "tier/file/dir_scan.h"
#include "tier/file/mount.h"

#include <fcntl.h>
#include <unistd.h>

struct bucket {
    struct ucm_scan *scan;
    struct ucm_path path;
    unsigned number;
    int fd;
    bool has_lost_files;
};

struct file {
    struct ucm_record_source source;
    struct bucket *bucket;
    int fd;
};

static int read_file(struct ucm_record_source *source, void *to, size_t bytes, uint64_t offset)
{
    return ucm_read_exactly(UCM_CONTAINER(source, struct file, source)->fd, to, bytes, offset);
}

/* -ENOENT also for a directory, which may hold what is not ours. */
static int audit_file(const struct bucket *bucket, const char *name, struct file *file,
                      struct ucm_record_info *header)
{
    struct stat status = {0};
    int rc = UCM_SYS(fstatat, bucket->fd, name, &status, AT_SYMLINK_NOFOLLOW);
    if (rc < 0 || S_ISDIR(status.st_mode))
        return rc < 0 ? rc : -ENOENT;
    file->source.used_at_ns = ucm_file_rank(&status, ucm_wall_time());
    if (!S_ISREG(status.st_mode))
        return -EBADMSG;
    file->source.bytes = (uint64_t)status.st_size;
    file->fd = UCM_SYS(openat, bucket->fd, name,
                       O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_NOCTTY | O_CLOEXEC);
    if (file->fd < 0)
        return file->fd;
    bool verifies = bucket->scan->options->verifies;
    (void)UCM_SYS_CODE(posix_fadvise, file->fd, 0, 0,
                       verifies ? POSIX_FADV_SEQUENTIAL : POSIX_FADV_RANDOM);
    rc = ucm_record_audit(&file->source, verifies, &bucket->scan->keyring, header);
    ucm_close(file->fd);
    return rc;
}

static int unlink_name(struct bucket *bucket, const char *name)
{
    int rc = UCM_SYS(unlinkat, bucket->fd, name, 0);
    bucket->has_lost_files |= rc == 0;
    return ucm_is_gone(rc) ? 0 : rc;
}

static int remove_file(struct ucm_record_source *source)
{
    return unlink_name(UCM_CONTAINER(source, struct file, source)->bucket,
                       ucm_id_hex(&source->key).text);
}

static void take_record(struct bucket *bucket, const char *name, const ucm_id *key)
{
    struct file file = {{.key = *key, .read = read_file, .remove = remove_file}, bucket, -1};
    struct ucm_record_info header = {0};
    int outcome = audit_file(bucket, name, &file, &header);
    ucm_scan_record(bucket->scan, &file.source, &header, outcome, bucket->path.text);
}

/* What a killed writer left holds KV too. A living one starts again. */
static void take_temporary(struct bucket *bucket, const char *name)
{
    struct stat status = {0};
    if (UCM_SYS(fstatat, bucket->fd, name, &status, AT_SYMLINK_NOFOLLOW) == 0 &&
        ucm_file_rank(&status, ucm_wall_time()) >= bucket->scan->options->created_before_ns)
        return;
    int rc = unlink_name(bucket, name);
    if (rc < 0)
        ucm_scan_fail(bucket->scan, "remove", bucket->path.text, name, rc);
}

static int take_name(int directory, const char *name, void *state)
{
    (void)directory;
    struct bucket *bucket = state;
    struct ucm_file_name parsed = ucm_parse_file_name(name);
    if (parsed.kind == UCM_FILE_FOREIGN || ucm_bucket_of(&parsed.key) != bucket->number)
        return 0;
    if (parsed.kind == UCM_FILE_RECORD)
        take_record(bucket, name, &parsed.key);
    else if (ucm_scan_is_purge(bucket->scan))
        take_temporary(bucket, name);
    return 0;
}

static int list_bucket(struct bucket *bucket)
{
    DIR *listing = UCM_SYS_POINTER(fdopendir, bucket->fd);
    if (listing)
        return ucm_list_and_close(listing, take_name, bucket);
    int rc = ucm_sys_result(-1);
    ucm_close(bucket->fd);
    return rc;
}

static bool is_link(const char *path)
{
    struct stat status = {0};
    return UCM_SYS(lstat, path, &status) == 0 && S_ISLNK(status.st_mode);
}

static void scan_bucket_in(struct ucm_scan *scan, const char *root, unsigned bucket)
{
    struct bucket open_one = {.scan = scan, .number = bucket};
    const char *path = open_one.path.text;
    snprintf(open_one.path.text, sizeof open_one.path.text, "%s/%03x", root, bucket);
    open_one.fd = UCM_SYS(open, path, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    int rc = open_one.fd < 0 ? open_one.fd : list_bucket(&open_one);
    if (rc == -ENOTDIR && is_link(path))
        ucm_scan_fail(scan, "follow the link", path, "", -EPERM);
    else if (rc < 0 && rc != -ENOTDIR && !ucm_is_gone(rc))
        ucm_scan_fail(scan, "list", path, "", rc);
    if (open_one.has_lost_files)
        UCM_SYS(rmdir, path);
}

void ucm_scan_bucket(struct ucm_scan *scan, const struct ucm_directory *directory, unsigned bucket)
{
    /* A bucket may have been in another directory before the list of them changed. Only a purge
     * looks there, since a count would be too high where they are mounts of one file system. */
    for (size_t i = 0; i < (ucm_scan_is_purge(scan) ? directory->root_count : 1); i++)
        scan_bucket_in(scan, directory->roots[(bucket + i) % directory->root_count], bucket);
}

int ucm_remove_record_file(const struct ucm_directory *directory, const ucm_id *key)
{
    struct ucm_path path;
    ucm_bucket_path(directory, ucm_bucket_of(key), &path);
    int fd = UCM_SYS(open, path.text, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    if (fd < 0)
        return ucm_is_gone(fd) ? 0 : fd;
    int rc = UCM_SYS(unlinkat, fd, ucm_id_hex(key).text, 0);
    ucm_close(fd);
    return ucm_is_gone(rc) ? 0 : rc;
}
