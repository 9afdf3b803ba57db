#include "tier/file/directory.h"

#include "base/error.h"
#include "base/kernels.h"
#include "base/log.h"
#include "base/sys.h"
#include "base/util.h"
#include "tier/file/mount.h"
#include "ucm/key.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#define FORMAT_DIRECTORY "ucm-v1"
#define TEMPORARY_SUFFIX ".tmp"
#define WRITER_DIGITS 16 /* half for its host, and half random */

static const char digits[] = "0123456789abcdef";

static int default_parent(struct ucm_path *path)
{
    const char *cache = getenv("XDG_CACHE_HOME"), *home = getenv("HOME");
    if (cache && *cache == '/')
        snprintf(path->text, sizeof path->text, "%s/ucm", cache);
    else if (home && *home == '/')
        snprintf(path->text, sizeof path->text, "%s/.cache/ucm", home);
    else
        return UCM_FAIL(EINVAL, "neither XDG_CACHE_HOME nor HOME is set: give storage_backends");
    return 0;
}

static int add_root(struct ucm_directory *directory, const char *parent)
{
    char *copy = UCM_SYS_POINTER(strdup, parent);
    directory->given[directory->root_count] = copy;
    directory->root_count += copy != NULL;
    return copy ? 0 : UCM_OUT_OF_MEMORY();
}

static int identify_kernel(uint32_t *kernel)
{
    char boot[64];
    ucm_boot_id(boot, sizeof boot);
    *kernel = ucm_crc32c(0, boot, strlen(boot));
    int rc = *boot ? 0 : ucm_random(kernel, sizeof *kernel);
    return rc < 0 ? UCM_FAIL(-rc, "cannot draw a random number (%s)", ucm_strerror(rc)) : 0;
}

int ucm_directory_init(struct ucm_directory *directory, const struct ucm_directories *given,
                       bool for_group)
{
    *directory = (struct ucm_directory){.file_mode = for_group ? 0660 : 0600,
                                        .directory_mode = for_group ? 02770 : 0700};
    int rc = identify_kernel(&directory->kernel);
    for (size_t i = 0; i < given->count && rc == 0; i++)
        rc = add_root(directory, given->paths[i]);
    struct ucm_path parent;
    if (rc == 0 && given->count == 0 && (rc = default_parent(&parent)) == 0)
        rc = add_root(directory, parent.text);
    return rc;
}

static int find_root(struct ucm_directory *directory, size_t index)
{
    const char *parent = directory->given[index];
    char root[PATH_MAX];
    int length = snprintf(root, sizeof root, "%s/" FORMAT_DIRECTORY, parent);
    int rc =
        length < PATH_MAX ? ucm_make_directories(root, directory->directory_mode) : -ENAMETOOLONG;
    free(directory->roots[index]);
    directory->roots[index] = UCM_SYS_POINTER(realpath, root, NULL);
    if (!directory->roots[index]) {
        rc = rc < 0 ? rc : -errno;
        return UCM_FAIL(-rc,
                        "cannot write to %s (%s): set storage_backends to a directory that "
                        "this user can write",
                        parent, ucm_strerror(rc));
    }
    if (strlen(directory->roots[index]) > PATH_MAX - 128)
        return UCM_FAIL(ENAMETOOLONG, "%.200s... is too long a path: choose a shorter one", parent);
    return 0;
}

/* Locks that do not reach the server are not seen through another mount of it either. */
static int examine_mount(struct ucm_directory *directory, size_t index)
{
    const char *root = directory->roots[index];
    directory->hosts[index] = directory->kernel;
    if (!ucm_mount_is_shared(root))
        return 0;
    struct stat file = {0};
    int rc = UCM_SYS(stat, root, &file);
    if (rc < 0)
        return UCM_FAIL(-rc, "cannot reach %s (%s): check its mount", root, ucm_strerror(rc));
    directory->hosts[index] = ucm_crc32c(directory->kernel, &file.st_dev, sizeof file.st_dev);
    directory->is_shared = true;
    return 0;
}

int ucm_directory_connect(struct ucm_directory *directory)
{
    int rc = 0;
    for (size_t i = 0; i < directory->root_count && rc == 0; i++)
        if ((rc = find_root(directory, i)) == 0)
            rc = examine_mount(directory, i);
    return rc;
}

int ucm_directory_find(struct ucm_directory *directory)
{
    size_t missing = 0;
    for (size_t i = 0; i < directory->root_count; i++) {
        struct ucm_path root;
        snprintf(root.text, sizeof root.text, "%s/" FORMAT_DIRECTORY, directory->given[i]);
        directory->roots[i] = UCM_SYS_POINTER(realpath, root.text, NULL);
        if (!directory->roots[i] && errno == ENOENT) {
            missing++;
            directory->roots[i] = UCM_SYS_POINTER(strdup, root.text);
        }
        int rc = directory->roots[i] ? 0 : ucm_sys_result(-1);
        if (rc < 0)
            return UCM_FAIL(-rc, "cannot reach %s (%s): check the path, its mount and its owner",
                            root.text, ucm_strerror(rc));
    }
    return missing == directory->root_count ? -ENOENT : 0;
}

/* With the paths, because a copy of a directory has its id too; and with the right to write, so
 * that a reader never claims another process's dirty records. */
int ucm_directory_identify(char *const *paths, size_t count, const ucm_id *store_id, bool writable,
                           ucm_id *identity)
{
    struct ucm_field fields[2 + UCM_MAX_DIRECTORIES] = {{"store", store_id, sizeof *store_id},
                                                        {"writable", &writable, sizeof writable}};
    for (size_t i = 0; i < count; i++)
        fields[2 + i] = (struct ucm_field){"path", paths[i], strlen(paths[i])};
    return ucm_namespace(UCM_HASH_SHA256, fields, 2 + count, identity);
}

void ucm_directory_close(struct ucm_directory *directory)
{
    for (size_t i = 0; i < directory->root_count; i++) {
        free(directory->given[i]);
        free(directory->roots[i]);
    }
}

void ucm_bucket_path(const struct ucm_directory *directory, unsigned bucket, struct ucm_path *path)
{
    snprintf(path->text, sizeof path->text, "%s/%03x",
             directory->roots[bucket % directory->root_count], bucket);
}

void ucm_record_path(const struct ucm_directory *directory, const ucm_id *key,
                     struct ucm_path *path)
{
    ucm_bucket_path(directory, ucm_bucket_of(key), path);
    size_t length = strlen(path->text);
    snprintf(path->text + length, sizeof path->text - length, "/%s", ucm_id_hex(key).text);
}

void ucm_lockfile_path(const struct ucm_directory *directory, const char *name,
                       struct ucm_path *path)
{
    snprintf(path->text, sizeof path->text, "%s/claims%s%s", directory->roots[0], *name ? "/" : "",
             name);
}

int ucm_parse_bucket_name(const char *name)
{
    return strspn(name, digits) == 3 && name[3] == '\0' ? (int)strtoull(name, NULL, 16) : -1;
}

struct bucket_search {
    size_t root, root_count;
    bool *exists;
    int count;
};

static int note_bucket(int directory, const char *name, void *state)
{
    (void)directory;
    struct bucket_search *search = state;
    int bucket = ucm_parse_bucket_name(name);
    if (bucket >= 0 && (size_t)bucket % search->root_count == search->root) {
        search->exists[bucket] = true;
        search->count++;
    }
    return 0;
}

int ucm_directory_find_buckets(const struct ucm_directory *directory, bool *exists)
{
    memset(exists, 0, UCM_FAN_OUT * sizeof *exists);
    struct bucket_search search = {.root_count = directory->root_count, .exists = exists};
    for (; search.root < directory->root_count; search.root++) {
        int rc = ucm_list_directory(directory->roots[search.root], note_bucket, &search);
        if (rc < 0 && rc != -ENOENT)
            return rc;
    }
    return search.count;
}

struct ucm_file_name ucm_parse_file_name(const char *name)
{
    struct ucm_file_name file = {.kind = UCM_FILE_FOREIGN};
    if (!ucm_id_from_hex(name, &file.key))
        return file;
    name += 2 * sizeof file.key;
    if (*name == '\0') {
        file.kind = UCM_FILE_RECORD;
    } else if (*name++ == '.' && strspn(name, digits) == WRITER_DIGITS &&
               strcmp(name + WRITER_DIGITS, TEMPORARY_SUFFIX) == 0) {
        file.kind = UCM_FILE_TEMPORARY;
        file.host = (uint32_t)(strtoull(name, NULL, 16) >> 32);
    }
    return file;
}

static int create_file(const struct ucm_directory *directory, const struct ucm_path *path,
                       int flags, bool *is_parent_new)
{
    flags |= O_CREAT | O_CLOEXEC | O_NOFOLLOW;
    int fd = UCM_SYS(open, path->text, flags, directory->file_mode);
    *is_parent_new = fd == -ENOENT;
    if (*is_parent_new) {
        struct ucm_path parent = *path;
        *strrchr(parent.text, '/') = '\0';
        int rc = ucm_make_directories(parent.text, directory->directory_mode);
        fd = rc < 0 ? rc : UCM_SYS(open, path->text, flags, directory->file_mode);
    }
    if (fd >= 0 && (directory->file_mode & S_IRWXG))
        UCM_SYS(fchmod, fd, directory->file_mode); /* past the umask */
    return fd;
}

int ucm_directory_create_file(const struct ucm_directory *directory, const struct ucm_path *path,
                              int flags)
{
    return create_file(directory, path, flags, &(bool){false});
}

static int add_unique_suffix(struct ucm_path *path, uint32_t host, const char *suffix)
{
    uint32_t draw = 0;
    int rc = ucm_random(&draw, sizeof draw);
    size_t length = strlen(path->text);
    snprintf(path->text + length, sizeof path->text - length, ".%08" PRIx32 "%08" PRIx32 "%s", host,
             draw, suffix);
    return rc;
}

int ucm_directory_create_temporary(const struct ucm_directory *directory, const ucm_id *key,
                                   struct ucm_path *path, bool *is_bucket_new)
{
    ucm_record_path(directory, key, path);
    int rc = add_unique_suffix(path, ucm_host_of(directory, ucm_bucket_of(key)), TEMPORARY_SUFFIX);
    int fd = rc < 0 ? rc : create_file(directory, path, O_WRONLY | O_EXCL, is_bucket_new);
    if (fd >= 0)
        ucm_lock_byte(fd, 0, 0); /* on a mount with no locks, an orphan is known by its age */
    if (fd != -ENOTDIR && fd != -ELOOP && fd != -ENOENT)
        return fd;
    struct ucm_path bucket;
    ucm_bucket_path(directory, ucm_bucket_of(key), &bucket);
    if (UCM_SYS(unlink, bucket.text) < 0)
        return fd;
    UCM_WARN_LIMITED("%s was not a directory: making it again", bucket.text);
    return -ENOENT;
}

int ucm_clear_path(const struct ucm_path *path)
{
    int rc = UCM_SYS(unlink, path->text);
    if (rc == -EISDIR)
        rc = UCM_SYS(rmdir, path->text);
    if (rc != -ENOTEMPTY && rc != -EEXIST)
        return rc;
    struct ucm_path aside = *path;
    rc = add_unique_suffix(&aside, 0, ".stray");
    return rc < 0 ? rc : UCM_SYS(rename, path->text, aside.text);
}
