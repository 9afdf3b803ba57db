/* A lock that holds between hosts even where byte locks do not, as with NFS's `nolock` and most
 * FUSE daemons: a file that only one of them can make. Nothing removes it when its holder dies, so
 * it expires, and a holder that stalls for that long may then share it. */
#ifndef UCM_TIER_FILE_LOCKFILE_H
#define UCM_TIER_FILE_LOCKFILE_H

#include "tier/file/directory.h"

struct ucm_lockfile_spec {
    const char *name;
    int64_t timeout, lifetime;
};

struct ucm_lockfile {
    const struct ucm_directory *directory; /* NULL unless the file was made */
    const struct ucm_lockfile_spec *spec;
    _Atomic int64_t renewed_at;
};

/* -EAGAIN if another has it. Succeeds without a file on a local disk, which needs none, and where
 * none can be made: a full disk must still be evicted from. */
int ucm_lockfile_take(const struct ucm_directory *directory, const struct ucm_lockfile_spec *spec,
                      struct ucm_lockfile *lockfile);
/* Cheap enough to call at every step of a long job, from any of its threads. */
void ucm_lockfile_renew(struct ucm_lockfile *lockfile);
void ucm_lockfile_release(const struct ucm_lockfile *lockfile);

#endif
