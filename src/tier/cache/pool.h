/* The shared memory behind Cache. Each store handle that maps it is a member. Records are chains of
 * fixed-size extents, and each has a slot for its metadata.
 *
 * A member may die at any instruction. So only the slots and their chains are authoritative, and
 * each change to them takes effect by one store to `state`. The buckets, heaps, counts and free
 * list are derived, and are rebuilt when the lock's owner has died. */
#ifndef UCM_TIER_CACHE_POOL_H
#define UCM_TIER_CACHE_POOL_H

#include "base/util.h"
#include "tier/evict/history.h"

#include <limits.h>
#include <pthread.h>
#include <stdatomic.h>

#define UCM_POOL_LAYOUT 5 /* in the pool's name: raise it with any change to these structs */
#define UCM_POOL_MEMBERS 128
#define UCM_POOL_MEMBER_WORDS (UCM_POOL_MEMBERS / 64)
#define UCM_POOL_SEGMENT_BYTES (32 * UCM_MIB)
#define UCM_NO_SLOT UINT32_MAX

/* Only FETCHING and READY slots can be found by key. All but READY last only while pinned. */
enum ucm_slot_state {
    UCM_SLOT_FREE,
    UCM_SLOT_PARTIAL,
    UCM_SLOT_FETCHING,
    UCM_SLOT_READY,
    UCM_SLOT_REMOVED,
};

/* Evictable records come first, in a queue for each level, so that a new bonus holds at once. */
enum ucm_queue { UCM_QUEUE_UNCLAIMED = UCM_LEVELS, UCM_QUEUE_CLAIMED, UCM_QUEUES };

/* A record has the slot of its first extent. */
struct ucm_slot {
    ucm_id key;
    int64_t rank;
    uint64_t dirty; /* its number among the writes, or 0 once it is written back */
    uint64_t pinned_by[UCM_POOL_MEMBER_WORDS]; /* a bit per member: a dead one's can be cleared */
    uint32_t bytes;
    uint32_t next_in_bucket;
    uint8_t state;
    uint8_t queue;  /* UCM_QUEUES: in none */
    uint8_t writer; /* the member that claimed it, plus one */
    uint8_t unchecked;
    uint8_t level;
    uint8_t is_held;    /* for a caller, and not only for a transfer; until its last pin ends */
    uint8_t is_passing; /* declined, and here only until it is written back */
};
_Static_assert(sizeof(struct ucm_slot) == 64, "layout changed: raise UCM_POOL_LAYOUT");

struct ucm_pool_header {
    uint64_t magic;  /* written last, when the pool is made */
    uint64_t budget; /* the whole file's size at most; the geometry follows from it */
    uint64_t asked;  /* the creator's setting */
    uint32_t usable; /* extents that may ever be used: fewer than planned if memory ran out */
    uint32_t grown;  /* extents that have memory behind them */
    uint32_t fresh;  /* the first extent that was never used */
    uint32_t free_head, free_count;
    uint32_t evictable, held; /* extents */
    uint32_t queued[UCM_QUEUES];
    _Atomic uint32_t lock;
    uint64_t newest_write, lost_writes;
    uint64_t members[UCM_POOL_MEMBER_WORDS];
    int64_t ranked_at;               /* by the wall clock, when a rank was last given */
    ucm_id locations[UCM_MAX_TIERS]; /* as ucm_cache_open was given them */
};
_Static_assert(sizeof(struct ucm_pool_header) == 192, "layout changed: raise UCM_POOL_LAYOUT");

/* One member's view. */
struct ucm_pool {
    char path[PATH_MAX];
    int fd;
    unsigned member;
    size_t mapped_bytes, data_offset, extent_bytes;
    uint32_t extents;
    uint64_t min_memory; /* with less available, this member does not grow it */
    bool persists;       /* this member leaves the file behind, even as the last */

    struct ucm_pool_header *header;
    struct ucm_slot *slots;
    _Atomic uint64_t *negative_cache; /* as many as extents */
    uint32_t *next_extent;            /* of a record's chain, or of the free list */
    uint32_t *buckets;
    uint32_t *owners;       /* by slot */
    uint32_t *use_by_owner; /* extents, by a hash, so tenants may share a count */
    struct ucm_heap queues[UCM_QUEUES];
    struct ucm_history history;
    uint8_t *data;

    pthread_mutex_t thread_lock;  /* one of this member's threads at a time goes for the lock */
    _Atomic uint32_t *pin_counts; /* this member's, by slot */
    atomic_bool lock_is_stuck, has_stale_pins;
};

static inline uint32_t ucm_pool_segment_extents(const struct ucm_pool *pool)
{
    return (uint32_t)(UCM_POOL_SEGMENT_BYTES / pool->extent_bytes);
}

static inline uint32_t ucm_pool_extents_for(const struct ucm_pool *pool, size_t bytes)
{
    return (uint32_t)ucm_divide_up(bytes, pool->extent_bytes);
}

static inline uint32_t ucm_pool_dirty_records(const struct ucm_pool_header *header)
{
    return header->queued[UCM_QUEUE_UNCLAIMED] + header->queued[UCM_QUEUE_CLAIMED];
}

static inline uint32_t *ucm_pool_use_by(const struct ucm_pool *pool, uint32_t owner)
{
    return &pool->use_by_owner[owner % pool->extents];
}

static inline bool ucm_pool_has_dirty(const struct ucm_pool_header *header)
{
    return ucm_pool_dirty_records(header) > 0;
}

/* The byte of the pool's file that a member keeps locked for as long as it lives. */
static inline off_t ucm_member_lock_byte(unsigned member)
{
    return 1 + (off_t)member;
}

static inline bool ucm_member_in(const uint64_t *set, unsigned member)
{
    return set[member / 64] >> (member % 64) & 1;
}

static inline void ucm_member_put(uint64_t *set, unsigned member, bool in)
{
    uint64_t bit = UINT64_C(1) << (member % 64);
    set[member / 64] = in ? set[member / 64] | bit : set[member / 64] & ~bit;
}

static inline bool ucm_slot_is_pinned(const struct ucm_slot *slot)
{
    for (size_t word = 0; word < UCM_POOL_MEMBER_WORDS; word++)
        if (slot->pinned_by[word])
            return true;
    return false;
}

/* ---- pool_file.c: who is in the pool, and how large it is ---- */

void ucm_pool_set_path(struct ucm_pool *pool, const struct ucm_config *config, const ucm_id *name);
bool ucm_pool_has_our_layout(const char *file_name);
int ucm_pool_join(struct ucm_pool *pool, const struct ucm_config *config, const ucm_id *name);
void ucm_pool_leave(struct ucm_pool *pool);
/* Opens and maps the pool at `path`, and changes nothing. Gives its header, and returns whether any
 * process uses it; -ENOENT if there is none. An observer holds no member lock, so it must not touch
 * the mapping: a start may cut the file short. */
int ucm_pool_observe(struct ucm_pool *pool, struct ucm_pool_header *header);
/* Makes an observer a member. */
int ucm_pool_become_member(struct ucm_pool *pool);
/* Removes the pool too, if it is empty and the observer had become its only member. */
void ucm_pool_stop_observing(struct ucm_pool *pool);
/* Removes a pool of any layout, unless a process uses it. */
int ucm_pool_discard(const char *path);
void ucm_pool_reap_dead_members(struct ucm_pool *pool);
/* Puts memory behind the segment that starts at extent `first`, and returns its bytes; 0 if the
 * pool ends there. With `touch`, maps its pages into this process too. Call without the lock. */
size_t ucm_pool_grow(struct ucm_pool *pool, uint32_t first, bool touch);
/* Maps the pages of all but the records into this process, so that lookups need not. */
void ucm_pool_map_tables(struct ucm_pool *pool);

/* ---- pool_erase.c ---- */

/* For an observer that became a member: overwrites every byte that belongs to no record. It
 * waits for records that are being filled, or else drops them. */
int ucm_pool_erase_unused(struct ucm_pool *pool, bool drops_unfinished);

/* ---- pool_quota.c: called with the lock ---- */

/* Evicts the tenant's own records until `extents` more are within its `share` of the pool. -ENOSPC
 * if it cannot; 1 if it took a record that had a lease. */
int ucm_pool_keep_quota(struct ucm_pool *pool, const struct ucm_record_ref *ref, uint32_t extents,
                        double share, bool spares_leased);

/* ---- cache.c ---- */

/* Takes the lock. -EBUSY while the record is being written back. */
int ucm_pool_remove(struct ucm_pool *pool, const ucm_id *key);

/* ---- pool_lock.c ---- */

/* -ETIMEDOUT if a member that is stopped holds it. */
int ucm_pool_lock(struct ucm_pool *pool);
void ucm_pool_unlock(struct ucm_pool *pool);

/* ---- pool_index.c: called with the lock ---- */

void ucm_pool_rebuild(struct ucm_pool *pool);
/* For a pool with no members, whose file anything may have happened to: forgets their pins, and
 * marks the records as unchecked. False if the slots make no sense. */
bool ucm_pool_adopt(struct ucm_pool *pool);
/* Before a rank is given: if the wall clock has stepped back, all ranks go back with it. */
void ucm_pool_follow_clock(struct ucm_pool *pool);
/* Releases a member's pins and claims. */
void ucm_pool_release_member(struct ucm_pool *pool, unsigned member);

uint32_t ucm_pool_find(const struct ucm_pool *pool, const ucm_id *key);
uint32_t ucm_pool_free_extents(const struct ucm_pool *pool);
/* For a pool that has an evictable record. */
uint32_t ucm_pool_next_victim(const struct ucm_pool *pool);
/* With enough free extents, makes a partial record that this member has pinned. */
uint32_t ucm_pool_allocate(struct ucm_pool *pool, const struct ucm_record_ref *ref, size_t bytes);
void ucm_pool_set_state(struct ucm_pool *pool, uint32_t slot, enum ucm_slot_state state);
/* After any change to a slot: frees it, or puts it in the queue that it now belongs in. */
void ucm_pool_requeue(struct ucm_pool *pool, uint32_t index);
/* For a slot that this member no longer has a buffer on. */
void ucm_pool_unpin(struct ucm_pool *pool, uint32_t index, unsigned member);

#endif
