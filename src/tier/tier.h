/* The tiers that are built in. Those below Cache read and write, and may hang: the store calls them
 * only from I/O threads. Cache lends its own memory instead, and never blocks for long.
 */
#ifndef UCM_TIER_TIER_H
#define UCM_TIER_TIER_H

#include "base/config.h"
#include "device/device.h"
#include "ucm/tier.h"

#include <limits.h>
#include <stdatomic.h>

/* Memory that holds one record. A run never spans two allocations. */
struct ucm_lease {
    struct iovec *runs;
    size_t run_count;
    size_t bytes;
    struct ucm_tier *lender; /* NULL for the store's own scratch memory */
    uint32_t slot;
    bool unchecked; /* the record lay in a file that no process had open */
};

enum ucm_purpose {
    UCM_FOR_DUMP,  /* private until published, since it may stay partial for long */
    UCM_FOR_FETCH, /* announced, so that others wait instead of reading it too */
};

struct ucm_lender_state {
    uint64_t capacity_bytes, ready_bytes, used_bytes;
    uint64_t newest_write;     /* unwritten records are numbered from 1 as they are published */
    uint64_t oldest_unwritten; /* UINT64_MAX if none, as is the next */
    uint64_t oldest_unclaimed;
    uint64_t lost_writes;
};

struct ucm_lender_ops {
    /* -ENOENT if absent; -EBUSY while it is being fetched. */
    int (*acquire)(struct ucm_tier *tier, const struct ucm_record_ref *ref, struct ucm_lease *out);
    /* -EEXIST if it is there; -EBUSY if another fetches it; -EAGAIN if there will be room once
     * records are written down; -ENOSPC if not. */
    int (*reserve)(struct ucm_tier *tier, const struct ucm_record_ref *ref, size_t bytes,
                   enum ucm_purpose purpose, struct ucm_lease *out);
    /* Makes a reserved record visible. The lease lives on. -EEXIST: it came too late to count. */
    int (*publish)(struct ucm_tier *tier, const struct ucm_lease *lease, bool unwritten);
    /* Lets a lease outlast its transfer. -ENOSPC if those of all processes would pass half of it.
     */
    int (*keep)(struct ucm_tier *tier, const struct ucm_lease *lease);
    /* A reservation that was not published is discarded. */
    void (*release)(struct ucm_tier *tier, struct ucm_lease *lease);

    /* An unwritten record cannot be evicted. Any process may claim the oldest and write it down. */
    int (*claim_unwritten)(struct ucm_tier *tier, struct ucm_record_ref *ref,
                           struct ucm_lease *out);
    void (*mark_written)(struct ucm_tier *tier, const struct ucm_lease *lease, bool lost);
    int (*mark_unwritten)(struct ucm_tier *tier, const ucm_id *key);

    void (*mark_checked)(struct ucm_tier *tier, const struct ucm_lease *lease);
    /* Words that all its users share, zero at first, for the store's own notes. */
    _Atomic uint64_t *(*notes)(struct ucm_tier *tier, uint32_t *count);
    /* The history that all its users share. It evicts by the first bonus there. */
    const struct ucm_history *(*history)(struct ucm_tier *tier);

    /* Takes back what dead processes held. Called a few times a second. */
    void (*maintain)(struct ucm_tier *tier);
    int (*state)(struct ucm_tier *tier, struct ucm_lender_state *state);
    /* The records that are lent or reserved, to any process; adds their size to `bytes`. Walks them
     * all. */
    int (*count_pinned)(struct ucm_tier *tier, uint64_t *bytes);
};

/* Its `remove` may also fail with -EBUSY: ask again shortly. */
struct ucm_lending_tier_ops {
    struct ucm_tier_ops tier;
    struct ucm_lender_ops lender;
};

static inline const struct ucm_lender_ops *ucm_lender_of(const struct ucm_tier *tier)
{
    return &((const struct ucm_lending_tier_ops *)tier->ops)->lender;
}

/* From the identities of the tiers below that keep records. */
int ucm_cache_name(const struct ucm_config *config, const ucm_id *below, size_t count,
                   ucm_id *name);
/* Stores that give the same `name` share a pool. One without a device does not grow it ahead.
 * `locations` are the lower tiers' identities before they connect, which outlast an emptied
 * directory: by them a purge finds every pool that ever served a store. */
int ucm_cache_open(const struct ucm_config *config, const ucm_id *name,
                   const ucm_id locations[UCM_MAX_TIERS], struct ucm_device *device,
                   struct ucm_tier **out);
/* The most that a new pool in the directory would be given. */
UCM_API uint64_t ucm_private_cache_room(const char *directory);
/* Removes the directory's left-over pools, as far as they could keep an engine from starting. */
UCM_API void ucm_private_cache_make_way(const char *directory);
/* Any other stage, by one of those that follow. */
int ucm_lower_tier_open(const struct ucm_config *config, const struct ucm_stage *stage,
                        struct ucm_tier **out);
int ucm_posix_open(const struct ucm_config *config, enum ucm_tier_kind kind, struct ucm_tier **out);
int ucm_s3_open(const struct ucm_config *config, struct ucm_tier **out);
int ucm_bridge_open(const struct ucm_config *config, const char *name, struct ucm_tier **out);
int ucm_module_open(const struct ucm_config *config, const char *name, struct ucm_tier **out);
struct ucm_tier *ucm_empty_tier(void);

#endif
