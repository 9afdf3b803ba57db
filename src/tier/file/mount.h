/* A mount that other hosts share, and how to get past what this host has cached of it. NFS keeps
 * attributes and missing names for up to a minute, and FUSE for as long as its daemon asks. */
#ifndef UCM_TIER_FILE_MOUNT_H
#define UCM_TIER_FILE_MOUNT_H

#include <errno.h>
#include <stdbool.h>

/* In doubt, true. */
bool ucm_mount_is_shared(const char *path);

/* A file that another host has removed is stale. */
static inline bool ucm_is_gone(int rc)
{
    return rc == -ENOENT || rc == -ESTALE;
}

/* Has the next call on an absolute path see what the server has there now, and says if that is
 * nothing: -ENOENT. Takes about three round trips. */
int ucm_mount_refresh(const char *path);
/* The same in one round trip, unless the file has gone. But one that has only been renamed, as NFS
 * does with a file that is removed while open, passes for being there. */
int ucm_mount_refresh_quickly(const char *path);

#endif
