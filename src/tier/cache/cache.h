/* Cache, the shared-memory tier. It hands out its own memory instead of reading and writing, and
 * never blocks for long. Its `remove` op may also fail with -EBUSY: try again shortly. */
#ifndef UCM_TIER_CACHE_CACHE_H
#define UCM_TIER_CACHE_CACHE_H

#include "config/config.h"
#include "device/device.h"
#include "record/buffer.h"

enum ucm_purpose {
    UCM_FOR_DUMP,  /* private until published, since it may stay partial for long */
    UCM_FOR_FETCH, /* announced, so that others wait instead of reading it too */
    /* Either may be added, for when every record that could make room has a lease. */
    UCM_MAY_DECLINE = 2,
    UCM_MAY_PASS = 4, /* taken in for its writeback, and then the next to be evicted */
};

#define UCM_DECLINED (-EDQUOT)

struct ucm_cache_state {
    uint64_t capacity_bytes, ready_bytes, used_bytes;
    uint64_t newest_write; /* dirty records are numbered from 1 as they are published */
    uint64_t oldest_dirty; /* UINT64_MAX if none, as is the next */
    uint64_t oldest_unclaimed;
    uint64_t lost_writes;
};

/* From the identities of the tiers below that keep records. */
int ucm_cache_name(const struct ucm_config *config, const ucm_id *below, size_t count,
                   ucm_id *name);
/* Stores that give the same `name` share a pool. One without a device does not grow it ahead.
 * `locations` are the lower tiers' identities before they connect, which outlast an emptied
 * directory. A purge uses them to find every pool that ever served a store. */
int ucm_cache_open(const struct ucm_config *config, const ucm_id *name,
                   const ucm_id locations[UCM_MAX_TIERS], struct ucm_device *device,
                   struct ucm_tier **out);

/* -ENOENT if absent; -EBUSY while it is being fetched. */
int ucm_cache_acquire(struct ucm_tier *tier, const struct ucm_record_ref *ref,
                      struct ucm_record_buffer *out);
/* -EEXIST if it is there; -EBUSY if another fetches it; -EAGAIN if there will be room once
 * records are written back; -ENOSPC if not. A dump that is declined gets UCM_DECLINED, and a
 * fetch -ENOSPC. */
int ucm_cache_reserve(struct ucm_tier *tier, const struct ucm_record_ref *ref, size_t bytes,
                      unsigned purpose, struct ucm_record_buffer *out);
/* Makes a reserved record visible. The buffer stays valid. -EEXIST if another copy came first. */
int ucm_cache_publish(struct ucm_tier *tier, const struct ucm_record_buffer *buffer, bool dirty);
/* Lets a buffer stay pinned after its transfer. -ENOSPC if held ones would pass half the pool. */
int ucm_cache_hold(struct ucm_tier *tier, const struct ucm_record_buffer *buffer);
/* A reservation that was not published is discarded. */
void ucm_cache_release(struct ucm_tier *tier, struct ucm_record_buffer *buffer);

/* A dirty record cannot be evicted. Any process may claim the oldest and write it back. */
int ucm_cache_claim_dirty(struct ucm_tier *tier, struct ucm_record_ref *ref,
                          struct ucm_record_buffer *out);
void ucm_cache_mark_clean(struct ucm_tier *tier, const struct ucm_record_buffer *buffer, bool lost);
int ucm_cache_mark_dirty(struct ucm_tier *tier, const ucm_id *key);

void ucm_cache_mark_checked(struct ucm_tier *tier, const struct ucm_record_buffer *buffer);
/* Words that all its users share, zero at first, for the store's negative cache. */
_Atomic uint64_t *ucm_cache_negative_cache(struct ucm_tier *tier, uint32_t *count);
/* The history that all its users share. It evicts by the first bonus and lease there. */
const struct ucm_history *ucm_cache_history(struct ucm_tier *tier);

/* Releases what dead processes held. Called a few times a second. */
void ucm_cache_maintain(struct ucm_tier *tier);
int ucm_cache_state(struct ucm_tier *tier, struct ucm_cache_state *state);
/* Counts the records that any process has acquired or reserved, and adds up their `bytes`. */
int ucm_cache_count_pinned(struct ucm_tier *tier, uint64_t *bytes);

#endif
