/* A lock that holds between hosts even where byte locks do not, as with NFS's `nolock` and most
 * FUSE daemons: a file that only one of them can make. Nothing removes it when its holder dies, so
 * it lapses, and a holder that stalls for that long may then have company. */
#ifndef UCM_TIER_FILE_LOCKFILE_H
#define UCM_TIER_FILE_LOCKFILE_H

#include "tier/file/directory.h"

struct ucm_claim_terms {
    const char *name;
    int64_t patience, lifetime;
};

struct ucm_claim {
    const struct ucm_directory *directory; /* NULL unless the file was made */
    const struct ucm_claim_terms *terms;
    int64_t renewed_at;
};

/* -EAGAIN if another has it. Succeeds without a file on a local disk, which needs none, and where
 * none can be made: a full disk must still be evicted from. */
int ucm_claim_take(const struct ucm_directory *directory, const struct ucm_claim_terms *terms,
                   struct ucm_claim *claim);
/* Cheap enough to call at every step of a long job. */
void ucm_claim_renew(struct ucm_claim *claim);
void ucm_claim_drop(const struct ucm_claim *claim);

#endif
