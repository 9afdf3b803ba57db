/* Cache: the tier that lends the host's shared pool to the store. */
#include "base/clock.h"
#include "base/error.h"
#include "base/log.h"
#include "base/sys.h"
#include "base/workers.h"
#include "tier/pool.h"

#include <stdlib.h>

struct cache {
    struct ucm_tier tier;
    struct ucm_pool pool;
    struct ucm_device *device;
    struct ucm_workers *grower;
    struct ucm_job growth;
    _Atomic uint64_t ready_bytes;
    atomic_bool closing, has_mapped_tables;
};

static struct cache *as_cache(struct ucm_tier *tier)
{
    return UCM_CONTAINER(tier, struct cache, tier);
}

static uint32_t find_ready(const struct ucm_pool *pool, const ucm_id *key)
{
    uint32_t slot = ucm_pool_find(pool, key);
    return slot != UCM_NO_SLOT && pool->slots[slot].state == UCM_SLOT_READY ? slot : UCM_NO_SLOT;
}

static int lock_for_ranking(struct ucm_pool *pool)
{
    int rc = ucm_pool_lock(pool);
    if (rc == 0)
        ucm_pool_follow_clock(pool);
    return rc;
}

static void raise_rank(struct ucm_pool *pool, uint32_t index, const struct ucm_record_ref *ref)
{
    struct ucm_slot *slot = &pool->slots[index];
    if (ref->rank <= slot->rank && ref->level <= slot->level)
        return;
    slot->rank = ref->rank > slot->rank ? ref->rank : slot->rank;
    slot->level = (uint8_t)ucm_max(ref->level, slot->level);
    ucm_pool_settle(pool, index);
}

static void pin(struct ucm_pool *pool, uint32_t slot)
{
    atomic_fetch_add(&pool->leases[slot], 1);
    ucm_member_put(pool->slots[slot].pinned_by, pool->member, true);
    ucm_pool_settle(pool, slot);
}

static void cache_release(struct ucm_tier *tier, struct ucm_lease *lease)
{
    struct ucm_pool *pool = &as_cache(tier)->pool;
    bool locked = ucm_pool_lock(pool) == 0;
    bool last = atomic_fetch_sub(&pool->leases[lease->slot], 1) == 1;
    if (locked) {
        if (last)
            ucm_pool_unpin(pool, lease->slot, pool->member);
        ucm_pool_unlock(pool);
    } else {
        atomic_store(&pool->has_stale_pins, true);
    }
    free(lease->runs);
}

/* Counts the runs of a pinned slot, and writes them if `runs` is not NULL. */
static size_t list_runs(const struct ucm_pool *pool, uint32_t slot, struct iovec *runs)
{
    size_t count = 0;
    uint32_t extent = slot, previous = slot;
    for (size_t left = pool->slots[slot].bytes;; extent = pool->next_extent[extent]) {
        /* Each segment is registered with the device on its own. */
        bool joins =
            count > 0 && extent == previous + 1 && extent % ucm_pool_segment_extents(pool) != 0;
        if (!joins && runs)
            runs[count] = (struct iovec){.iov_base = pool->data + extent * pool->extent_bytes};
        if (!joins)
            count++;
        size_t bytes = ucm_min(left, pool->extent_bytes);
        if (runs)
            runs[count - 1].iov_len += bytes;
        left -= bytes;
        if (left == 0)
            return count;
        previous = extent;
    }
}

/* Called without the lock: the chain of a pinned slot cannot change. */
static int lend(struct ucm_tier *tier, uint32_t slot, bool unchecked, struct ucm_lease *lease)
{
    const struct ucm_pool *pool = &as_cache(tier)->pool;
    size_t count = list_runs(pool, slot, NULL);
    struct ucm_lease made = {.runs = UCM_SYS_POINTER(calloc, count, sizeof(struct iovec)),
                             .run_count = count,
                             .bytes = pool->slots[slot].bytes,
                             .lender = tier,
                             .slot = slot,
                             .unchecked = unchecked};
    if (!made.runs) {
        cache_release(tier, &made);
        return -ENOMEM;
    }
    list_runs(pool, slot, made.runs);
    *lease = made;
    return 0;
}

static int cache_lookup(struct ucm_tier *tier, const struct ucm_record_ref *refs, size_t count,
                        bool *found)
{
    struct ucm_pool *pool = &as_cache(tier)->pool;
    int rc = lock_for_ranking(pool);
    if (rc < 0)
        return rc;
    for (size_t i = 0; i < count; i++) {
        uint32_t slot = found[i] ? UCM_NO_SLOT : find_ready(pool, &refs[i].key);
        if (slot != UCM_NO_SLOT) {
            found[i] = true;
            raise_rank(pool, slot, &refs[i]);
        }
    }
    ucm_pool_unlock(pool);
    return 0;
}

static int cache_acquire(struct ucm_tier *tier, const struct ucm_record_ref *ref,
                         struct ucm_lease *out)
{
    struct ucm_pool *pool = &as_cache(tier)->pool;
    int rc = lock_for_ranking(pool);
    if (rc < 0)
        return rc;
    uint32_t slot = ucm_pool_find(pool, &ref->key);
    if (slot == UCM_NO_SLOT) {
        rc = -ENOENT;
    } else if (pool->slots[slot].state != UCM_SLOT_READY) {
        rc = -EBUSY;
    } else {
        pin(pool, slot);
        raise_rank(pool, slot, ref);
    }
    bool unchecked = rc == 0 && pool->slots[slot].unchecked;
    ucm_pool_unlock(pool);
    return rc < 0 ? rc : lend(tier, slot, unchecked, out);
}

static void remove_slot(struct ucm_pool *pool, uint32_t slot)
{
    ucm_pool_set_state(pool, slot, UCM_SLOT_REMOVED);
    ucm_pool_settle(pool, slot);
}

/* -EINPROGRESS: the pool has yet to grow. */
static int make_room(struct ucm_pool *pool, uint32_t extents)
{
    const struct ucm_pool_header *header = pool->header;
    if (extents > header->usable)
        return -ENOSPC;
    while (ucm_pool_free_extents(pool) < extents) {
        if (header->grown < header->usable)
            return -EINPROGRESS;
        if (ucm_pool_free_extents(pool) + header->evictable < extents)
            return ucm_pool_has_unwritten(header) ? -EAGAIN : -ENOSPC;
        remove_slot(pool, ucm_pool_next_victim(pool));
    }
    return 0;
}

static int64_t reserve_slot(struct ucm_pool *pool, const struct ucm_record_ref *ref, size_t bytes,
                            enum ucm_purpose purpose)
{
    uint32_t slot = ucm_pool_find(pool, &ref->key);
    if (slot != UCM_NO_SLOT && pool->slots[slot].state == UCM_SLOT_READY) {
        raise_rank(pool, slot, ref);
        return -EEXIST;
    }
    if (slot != UCM_NO_SLOT && purpose == UCM_FOR_FETCH)
        return -EBUSY;
    int rc = make_room(pool, ucm_pool_extents_for(pool, bytes));
    if (rc < 0)
        return rc;
    slot = ucm_pool_allocate(pool, ref, bytes);
    pin(pool, slot);
    if (purpose == UCM_FOR_FETCH)
        ucm_pool_set_state(pool, slot, UCM_SLOT_FETCHING);
    return slot;
}

static int cache_reserve(struct ucm_tier *tier, const struct ucm_record_ref *ref, size_t bytes,
                         enum ucm_purpose purpose, struct ucm_lease *out)
{
    struct ucm_pool *pool = &as_cache(tier)->pool;
    for (;;) {
        int rc = lock_for_ranking(pool);
        if (rc < 0)
            return rc;
        int64_t slot = reserve_slot(pool, ref, bytes, purpose);
        uint32_t grown = pool->header->grown;
        ucm_pool_unlock(pool);
        if (slot != -EINPROGRESS)
            return slot < 0 ? (int)slot : lend(tier, (uint32_t)slot, false, out);
        ucm_pool_grow(pool, grown, false); /* the grower has fallen behind */
    }
}

static int cache_publish(struct ucm_tier *tier, const struct ucm_lease *lease, bool unwritten)
{
    struct ucm_pool *pool = &as_cache(tier)->pool;
    int rc = ucm_pool_lock(pool);
    if (rc < 0)
        return rc;
    struct ucm_slot *slot = &pool->slots[lease->slot];
    /* A fetch that was removed meanwhile stays so, and the first whole copy of a record wins. */
    if (slot->state != UCM_SLOT_REMOVED && find_ready(pool, &slot->key) == UCM_NO_SLOT) {
        uint32_t rival = ucm_pool_find(pool, &slot->key);
        if (rival != UCM_NO_SLOT && rival != lease->slot)
            remove_slot(pool, rival);
        slot->unwritten = unwritten ? ++pool->header->newest_write : 0;
        ucm_pool_set_state(pool, lease->slot, UCM_SLOT_READY);
        ucm_pool_settle(pool, lease->slot);
    } else {
        rc = -EEXIST;
    }
    ucm_pool_unlock(pool);
    return rc;
}

static int cache_keep(struct ucm_tier *tier, const struct ucm_lease *lease)
{
    struct ucm_pool *pool = &as_cache(tier)->pool;
    int rc = ucm_pool_lock(pool);
    if (rc < 0)
        return rc;
    struct ucm_slot *slot = &pool->slots[lease->slot];
    uint32_t kept = pool->header->kept + ucm_pool_extents_for(pool, slot->bytes);
    if (!slot->is_kept && kept <= pool->header->usable / 2) {
        slot->is_kept = true;
        pool->header->kept = kept;
    }
    rc = slot->is_kept ? 0 : -ENOSPC;
    ucm_pool_unlock(pool);
    return rc;
}

int ucm_pool_remove(struct ucm_pool *pool, const ucm_id *key)
{
    int rc = ucm_pool_lock(pool);
    if (rc < 0)
        return rc;
    uint32_t slot = ucm_pool_find(pool, key);
    if (slot != UCM_NO_SLOT && pool->slots[slot].writer)
        rc = -EBUSY; /* the write would bring it back below */
    else if (slot != UCM_NO_SLOT)
        remove_slot(pool, slot);
    ucm_pool_unlock(pool);
    return rc;
}

static int cache_remove(struct ucm_tier *tier, const ucm_id *key)
{
    return ucm_pool_remove(&as_cache(tier)->pool, key);
}

static int cache_claim_unwritten(struct ucm_tier *tier, struct ucm_record_ref *ref,
                                 struct ucm_lease *out)
{
    struct ucm_pool *pool = &as_cache(tier)->pool;
    int rc = lock_for_ranking(pool);
    if (rc < 0)
        return rc;
    uint32_t slot = UCM_NO_SLOT;
    if (pool->header->queued[UCM_QUEUE_UNCLAIMED] > 0) {
        slot = ucm_heap_first(&pool->queues[UCM_QUEUE_UNCLAIMED]);
        *ref = (struct ucm_record_ref){pool->slots[slot].key, pool->slots[slot].rank,
                                       pool->slots[slot].level};
        pin(pool, slot); /* first: a dead member's claims are found by its pins */
        atomic_signal_fence(memory_order_seq_cst);
        pool->slots[slot].writer = (uint8_t)(pool->member + 1);
        ucm_pool_settle(pool, slot);
    }
    ucm_pool_unlock(pool);
    return slot == UCM_NO_SLOT ? -ENOENT : lend(tier, slot, false, out);
}

static void cache_mark_written(struct ucm_tier *tier, const struct ucm_lease *lease, bool lost)
{
    struct ucm_pool *pool = &as_cache(tier)->pool;
    if (ucm_pool_lock(pool) < 0)
        return; /* the claim ends with the lease, and the record is written again */
    pool->header->lost_writes += lost;
    pool->slots[lease->slot].unwritten = 0;
    pool->slots[lease->slot].writer = 0;
    ucm_pool_settle(pool, lease->slot);
    ucm_pool_unlock(pool);
}

static int cache_mark_unwritten(struct ucm_tier *tier, const ucm_id *key)
{
    struct ucm_pool *pool = &as_cache(tier)->pool;
    int rc = ucm_pool_lock(pool);
    if (rc < 0)
        return rc;
    uint32_t slot = find_ready(pool, key);
    if (slot != UCM_NO_SLOT && !pool->slots[slot].unwritten) {
        pool->slots[slot].unwritten = ++pool->header->newest_write;
        ucm_pool_settle(pool, slot);
    }
    ucm_pool_unlock(pool);
    return slot == UCM_NO_SLOT ? -ENOENT : 0;
}

static void cache_mark_checked(struct ucm_tier *tier, const struct ucm_lease *lease)
{
    struct ucm_pool *pool = &as_cache(tier)->pool;
    if (ucm_pool_lock(pool) < 0)
        return;
    pool->slots[lease->slot].unchecked = false;
    ucm_pool_unlock(pool);
}

static _Atomic uint64_t *cache_notes(struct ucm_tier *tier, uint32_t *count)
{
    *count = as_cache(tier)->pool.extents;
    return as_cache(tier)->pool.notes;
}

static const struct ucm_history *cache_history(struct ucm_tier *tier)
{
    return &as_cache(tier)->pool.history;
}

static uint64_t cache_room(struct ucm_tier *tier)
{
    struct ucm_pool *pool = &as_cache(tier)->pool;
    if (ucm_pool_lock(pool) < 0)
        return 0;
    uint64_t records = 0;
    for (unsigned level = 0; level < UCM_LEVELS; level++)
        records += pool->header->queued[level];
    uint64_t room = records * pool->header->usable / ucm_max(pool->header->evictable, 1);
    ucm_pool_unlock(pool);
    return room;
}

static void cache_maintain(struct ucm_tier *tier)
{
    struct cache *cache = as_cache(tier);
    ucm_pool_reap_dead_members(&cache->pool);
    if (!atomic_exchange(&cache->has_mapped_tables, true))
        ucm_pool_map_tables(&cache->pool);
}

static uint64_t oldest_in(const struct ucm_pool *pool, enum ucm_queue queue)
{
    if (pool->header->queued[queue] == 0)
        return UINT64_MAX;
    return pool->slots[ucm_heap_first(&pool->queues[queue])].unwritten;
}

static int cache_state(struct ucm_tier *tier, struct ucm_lender_state *state)
{
    struct cache *cache = as_cache(tier);
    struct ucm_pool *pool = &cache->pool;
    int rc = ucm_pool_lock(pool);
    if (rc < 0)
        return rc;
    const struct ucm_pool_header *header = pool->header;
    uint64_t unclaimed = oldest_in(pool, UCM_QUEUE_UNCLAIMED);
    *state = (struct ucm_lender_state){
        .capacity_bytes = header->usable * pool->extent_bytes,
        .ready_bytes = atomic_load(&cache->ready_bytes),
        .used_bytes = (header->fresh - header->free_count) * pool->extent_bytes,
        .newest_write = header->newest_write,
        .oldest_unwritten = ucm_min(unclaimed, oldest_in(pool, UCM_QUEUE_CLAIMED)),
        .oldest_unclaimed = unclaimed,
        .lost_writes = header->lost_writes,
    };
    ucm_pool_unlock(pool);
    return 0;
}

static int cache_count_pinned(struct ucm_tier *tier, uint64_t *bytes)
{
    struct ucm_pool *pool = &as_cache(tier)->pool;
    int rc = ucm_pool_lock(pool);
    if (rc < 0)
        return rc;
    uint32_t count = ucm_pool_pinned_slots(pool, bytes);
    ucm_pool_unlock(pool);
    return (int)count;
}

/* The first touch of shared memory is some twenty times slower than a copy, so it is done ahead. */
static void grow(struct ucm_job *job)
{
    struct cache *cache = UCM_CONTAINER(job, struct cache, growth);
    struct ucm_pool *pool = &cache->pool;
    for (uint32_t first = 0; !atomic_load(&cache->closing);) {
        size_t bytes = ucm_pool_grow(pool, first, true);
        if (bytes == 0 && atomic_load(&pool->lock_is_stuck)) {
            ucm_sleep(100 * UCM_MILLISECOND);
            continue;
        }
        if (bytes == 0)
            return;
        if (cache->device->ops->register_memory)
            cache->device->ops->register_memory(cache->device,
                                                pool->data + first * pool->extent_bytes, bytes);
        atomic_fetch_add(&cache->ready_bytes, bytes);
        first += ucm_pool_segment_extents(pool);
    }
}

static void cache_close(struct ucm_tier *tier)
{
    struct cache *cache = as_cache(tier);
    atomic_store(&cache->closing, true);
    ucm_workers_free(cache->grower);
    if (cache->device && cache->device->ops->unregister_memory)
        cache->device->ops->unregister_memory(cache->device);
    ucm_pool_leave(&cache->pool);
    free(cache);
}

int ucm_cache_open(const struct ucm_config *config, const ucm_id *name,
                   const ucm_id locations[UCM_MAX_TIERS], struct ucm_device *device,
                   struct ucm_tier **out)
{
    static const struct ucm_lending_tier_ops ops = {
        .tier = {.size = sizeof ops.tier,
                 .lookup = cache_lookup,
                 .remove = cache_remove,
                 .room = cache_room,
                 .close = cache_close},
        .lender = {.acquire = cache_acquire,
                   .reserve = cache_reserve,
                   .publish = cache_publish,
                   .keep = cache_keep,
                   .release = cache_release,
                   .claim_unwritten = cache_claim_unwritten,
                   .mark_written = cache_mark_written,
                   .mark_unwritten = cache_mark_unwritten,
                   .mark_checked = cache_mark_checked,
                   .notes = cache_notes,
                   .history = cache_history,
                   .maintain = cache_maintain,
                   .state = cache_state,
                   .count_pinned = cache_count_pinned},
    };

    struct cache *cache = UCM_SYS_POINTER(calloc, 1, sizeof *cache);
    if (!cache)
        return UCM_OUT_OF_MEMORY();
    cache->tier = (struct ucm_tier){.ops = &ops.tier, .identity = *name};
    cache->device = device;
    cache->growth.run = grow;
    int rc = ucm_pool_join(&cache->pool, config, name);
    if (rc < 0) {
        free(cache);
        return rc;
    }
    if (ucm_pool_lock(&cache->pool) == 0) {
        memcpy(cache->pool.header->locations, locations, sizeof cache->pool.header->locations);
        ucm_pool_unlock(&cache->pool);
    }
    if (device && (rc = ucm_workers_start("ucm-grow", 1, &config->cores, &cache->grower)) < 0) {
        cache_close(&cache->tier);
        return rc;
    }
    if (device)
        ucm_workers_post(cache->grower, UCM_LANE_NORMAL, &cache->growth);
    ucm_log(ucm_start_up_level(config), "Cache: %.2f GiB for this host in %s",
            ucm_gib(cache->pool.header->budget), cache->pool.path);
    *out = &cache->tier;
    return 0;
}
