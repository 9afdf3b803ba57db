/* Every name is taken relative to its open bucket, and no link is followed, so nothing outside the
 * store is read or removed. */
#include "base/clock.h"
#include "base/sys.h"
#include "inspect/walk.h"
#include "tier/census.h"
#include "tier/mount.h"

#include <dirent.h>
#include <fcntl.h>
#include <unistd.h>

struct bucket {
    struct ucm_walk *walk;
    struct ucm_path path;
    unsigned number;
    int fd;
    bool has_lost_files;
};

struct file {
    struct ucm_source source;
    struct bucket *bucket;
    int fd;
};

static int read_file(struct ucm_source *source, void *to, size_t bytes, uint64_t offset)
{
    return ucm_read_exactly(UCM_CONTAINER(source, struct file, source)->fd, to, bytes, offset);
}

/* -ENOENT also for a directory, which may hold what is not ours. */
static int audit_file(const struct bucket *bucket, const char *name, struct file *file,
                      struct ucm_record_header *header)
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
    bool verifies = bucket->walk->errand->verifies;
    (void)UCM_SYS_CODE(posix_fadvise, file->fd, 0, 0,
                       verifies ? POSIX_FADV_SEQUENTIAL : POSIX_FADV_RANDOM);
    rc = ucm_audit(&file->source, verifies, header);
    ucm_close(file->fd);
    return rc;
}

static int unlink_name(struct bucket *bucket, const char *name)
{
    int rc = UCM_SYS(unlinkat, bucket->fd, name, 0);
    bucket->has_lost_files |= rc == 0;
    return ucm_is_gone(rc) ? 0 : rc;
}

static int remove_file(struct ucm_source *source)
{
    return unlink_name(UCM_CONTAINER(source, struct file, source)->bucket,
                       ucm_id_hex(&source->key).text);
}

static void take_record(struct bucket *bucket, const char *name, const ucm_id *key)
{
    struct file file = {{.key = *key, .read = read_file, .remove = remove_file}, bucket, -1};
    struct ucm_record_header header = {0};
    int outcome = audit_file(bucket, name, &file, &header);
    ucm_walk_take(bucket->walk, &file.source, &header, outcome, bucket->path.text);
}

static void take_name(struct bucket *bucket, const char *name)
{
    const struct ucm_errand *errand = bucket->walk->errand;
    struct ucm_file_name parsed = ucm_parse_file_name(name);
    if (parsed.kind == UCM_FILE_FOREIGN || ucm_bucket_of(&parsed.key) != bucket->number)
        return;
    /* What a killed writer left holds KV too. A living one starts again. */
    bool is_purge = errand->removes && !errand->only_damaged;
    int rc = 0;
    if (parsed.kind == UCM_FILE_RECORD)
        take_record(bucket, name, &parsed.key);
    else if (is_purge && (rc = unlink_name(bucket, name)) < 0)
        ucm_walk_fail(bucket->walk, "remove", bucket->path.text, name, rc);
}

static int list_bucket(struct bucket *bucket)
{
    DIR *listing = UCM_SYS_POINTER(fdopendir, bucket->fd);
    if (!listing) {
        int rc = ucm_sys_result(-1);
        ucm_close(bucket->fd);
        return rc;
    }
    for (;;) {
        errno = 0;
        const struct dirent *entry = UCM_SYS_POINTER(readdir, listing);
        if (!entry)
            break;
        take_name(bucket, entry->d_name);
    }
    int rc = -errno;
    closedir(listing);
    return rc;
}

static bool is_link(const char *path)
{
    struct stat status = {0};
    return UCM_SYS(lstat, path, &status) == 0 && S_ISLNK(status.st_mode);
}

static void walk_bucket_in(struct ucm_walk *walk, const char *root, unsigned bucket)
{
    struct bucket open_one = {.walk = walk, .number = bucket};
    const char *path = open_one.path.text;
    snprintf(open_one.path.text, sizeof open_one.path.text, "%s/%03x", root, bucket);
    open_one.fd = UCM_SYS(open, path, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    int rc = open_one.fd < 0 ? open_one.fd : list_bucket(&open_one);
    if (rc == -ENOTDIR && is_link(path))
        ucm_walk_fail(walk, "follow the link", path, "", -EPERM);
    else if (rc < 0 && rc != -ENOTDIR && !ucm_is_gone(rc))
        ucm_walk_fail(walk, "list", path, "", rc);
    if (open_one.has_lost_files)
        UCM_SYS(rmdir, path);
}

void ucm_walk_bucket(struct ucm_walk *walk, const struct ucm_directory *directory, unsigned bucket)
{
    /* A bucket may have been in another directory before the list of them changed. Only a purge
     * looks there, since a count would be too high where they are mounts of one file system. */
    bool is_purge = walk->errand->removes && !walk->errand->only_damaged;
    for (size_t i = 0; i < (is_purge ? directory->root_count : 1); i++)
        walk_bucket_in(walk, directory->roots[(bucket + i) % directory->root_count], bucket);
}
