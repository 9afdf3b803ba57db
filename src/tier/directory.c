#include "tier/directory.h"

#include "base/error.h"
#include "base/sys.h"
#include "base/util.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/stat.h>

#define FORMAT_DIRECTORY "ucm-v1"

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
    char root[PATH_MAX];
    int length = snprintf(root, sizeof root, "%s/" FORMAT_DIRECTORY, parent);
    int rc =
        length < PATH_MAX ? ucm_make_directories(root, directory->directory_mode) : -ENAMETOOLONG;
    char *resolved = realpath(root, NULL);
    if (!resolved) {
        rc = rc < 0 ? rc : -errno;
        return UCM_FAIL(-rc,
                        "cannot write to %s (%s): set storage_backends to a directory that "
                        "this user can write",
                        parent, ucm_describe(rc));
    }
    directory->roots[directory->root_count++] = resolved;
    if (strlen(resolved) > PATH_MAX - 128)
        return UCM_FAIL(ENAMETOOLONG, "%.200s... is too long a path: choose a shorter one", parent);
    return 0;
}

int ucm_directory_open(struct ucm_directory *directory, const struct ucm_directories *given,
                       bool for_group)
{
    directory->file_mode = for_group ? 0660 : 0600;
    directory->directory_mode = for_group ? 02770 : 0700;
    int rc = 0;
    for (size_t i = 0; i < given->count && rc == 0; i++)
        rc = add_root(directory, given->paths[i]);
    struct ucm_path parent;
    if (given->count == 0 && (rc = default_parent(&parent)) == 0)
        rc = add_root(directory, parent.text);
    return rc;
}

void ucm_directory_close(struct ucm_directory *directory)
{
    for (size_t i = 0; i < directory->root_count; i++)
        free(directory->roots[i]);
}

unsigned ucm_bucket_of(const ucm_id *key)
{
    return (unsigned)key->bytes[0] << 4 | key->bytes[1] >> 4;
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

const char *ucm_parse_record_name(const char *name, ucm_id *key)
{
    static const char digits[] = "0123456789abcdef";
    if (strspn(name, digits) != 2 * sizeof *key)
        return NULL;
    for (size_t i = 0; i < sizeof *key; i++, name += 2)
        key->bytes[i] =
            (uint8_t)((strchr(digits, name[0]) - digits) << 4 | (strchr(digits, name[1]) - digits));
    return name;
}

int ucm_directory_create_file(const struct ucm_directory *directory, const struct ucm_path *path,
                              int flags)
{
    flags |= O_CREAT | O_CLOEXEC | O_NOFOLLOW;
    int fd = UCM_SYS(open, path->text, flags, directory->file_mode);
    if (fd == -ENOENT) {
        struct ucm_path parent = *path;
        *strrchr(parent.text, '/') = '\0';
        int rc = ucm_make_directories(parent.text, directory->directory_mode);
        fd = rc < 0 ? rc : UCM_SYS(open, path->text, flags, directory->file_mode);
    }
    if (fd >= 0 && (directory->file_mode & S_IRWXG))
        fchmod(fd, directory->file_mode); /* past the umask */
    return fd;
}
