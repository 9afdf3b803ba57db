#include "tier/file/mount.h"

#include "base/sys.h"
#include "base/util.h"
#include "python_abi.h"

#include <fcntl.h>
#include <limits.h>
#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#define ZFS_SUPER_MAGIC 0x2FC12FC1

bool ucm_mount_is_shared(const char *path)
{
    static const uint32_t local[] = {EXT4_SUPER_MAGIC,     XFS_SUPER_MAGIC, BTRFS_SUPER_MAGIC,
                                     F2FS_SUPER_MAGIC,     ZFS_SUPER_MAGIC, TMPFS_MAGIC,
                                     OVERLAYFS_SUPER_MAGIC};
    struct statfs mount = {0};
    UCM_SYS(statfs, path, &mount);
    for (size_t i = 0; i < UCM_COUNT(local); i++)
        if ((uint32_t)mount.f_type == local[i])
            return false;
    return true;
}

/* Returns the file's number of links. If it is a directory that has changed, NFS then drops the
 * names that it had cached there, whatever the mount's options. */
static int fetch_attributes(const char *path)
{
    struct statx file = {0};
    int rc = UCM_SYS(statx, AT_FDCWD, path, AT_STATX_FORCE_SYNC | AT_SYMLINK_NOFOLLOW,
                     STATX_BASIC_STATS, &file);
    if (rc < 0)
        return ucm_is_gone(rc) ? -ENOENT : rc;
    return file.stx_nlink > 0;
}

/* FUSE keeps a name whatever becomes of its directory, but looks it up again for a call that would
 * make it. This one never can, since no directory may be linked. */
static void force_lookup(const char *path)
{
    UCM_SYS(link, "/", path);
}

int ucm_mount_refresh(const char *path)
{
    char part[PATH_MAX];
    size_t length = (size_t)snprintf(part, sizeof part, "%s", path);
    /* Up to the nearest directory that is still there, and down again by fresh names. */
    int rc = -ENOENT;
    for (char *slash; (rc == 0 || rc == -ENOENT) && (slash = strrchr(part + 1, '/'));) {
        *slash = '\0';
        rc = fetch_attributes(part);
    }
    for (size_t end = strlen(part); rc >= 0 && end < length; end = strlen(part)) {
        part[end] = '/';
        force_lookup(part);
        rc = fetch_attributes(part);
    }
    return rc < 0 ? rc : 0;
}

int ucm_mount_refresh_quickly(const char *path)
{
    return fetch_attributes(path) > 0 ? 0 : ucm_mount_refresh(path);
}

bool ucm_private_refresh_if_shared(const char *directory, const char *file)
{
    bool is_shared = UCM_SYS(access, directory, F_OK) == 0 && ucm_mount_is_shared(directory);
    if (is_shared)
        ucm_mount_refresh_quickly(file);
    return is_shared;
}
