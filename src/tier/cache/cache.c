/* Cache: the tier that keeps records in the host's shared-memory pool. */
#include "tier/cache/cache.h"
#include "base/clock.h"
#include "base/error.h"
#include "base/log.h"
#include "base/sys.h"
#include "record/header.h"
#include "tier/cache/grower.h"
#include "tier/cache/pool.h"
#include "ucm/key.h"

#include <stdlib.h>

struct cache {
    struct ucm_tier tier;
    struct ucm_pool pool;
    struct ucm_grower grower;
    int64_t max_age_ns;
    double tenant_quota;
    atomic_bool has_mapped_tables;
};

static struct cache *as_cache(struct ucm_tier *tier)
{
    return UCM_CONTAINER(tier, struct cache, tier);
}

static void remove_slot(struct ucm_pool *pool, uint32_t slot)
{
    ucm_pool_set_state(pool, slot, UCM_SLOT_REMOVED);
    ucm_pool_requeue(pool, slot);
}

/* As ucm_pool_find, but removes a record that is too old instead of finding it. */
static uint32_t find_unexpired(struct ucm_pool *pool, const ucm_id *key)
{
    int64_t max_age = UCM_CONTAINER(pool, struct cache, pool)->max_age_ns;
    uint32_t slot = ucm_pool_find(pool, key);
    if (max_age == 0 || slot == UCM_NO_SLOT || pool->slots[slot].state != UCM_SLOT_READY)
        return slot;
    int64_t created = ucm_header_created_at(pool->data + slot * pool->extent_bytes);
    if (created == UCM_NEVER_EXPIRES || !ucm_is_expired(created, ucm_wall_time(), max_age))
        return slot;
    remove_slot(pool, slot);
    return UCM_NO_SLOT;
}

static uint32_t find_ready(struct ucm_pool *pool, const ucm_id *key)
{
    uint32_t slot = find_unexpired(pool, key);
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
    slot->is_passing = false;
    slot->rank = ref->rank > slot->rank ? ref->rank : slot->rank;
    slot->level = (uint8_t)ucm_max(ref->level, slot->level);
    ucm_pool_requeue(pool, index);
}

static void pin(struct ucm_pool *pool, uint32_t slot)
{
    atomic_fetch_add(&pool->pin_counts[slot], 1);
    ucm_member_put(pool->slots[slot].pinned_by, pool->member, true);
    ucm_pool_requeue(pool, slot);
}

void ucm_cache_release(struct ucm_tier *tier, struct ucm_record_buffer *buffer)
{
    struct ucm_pool *pool = &as_cache(tier)->pool;
    bool locked = ucm_pool_lock(pool) == 0;
    bool last = atomic_fetch_sub(&pool->pin_counts[buffer->slot], 1) == 1;
    if (locked) {
        if (last)
            ucm_pool_unpin(pool, buffer->slot, pool->member);
        ucm_pool_unlock(pool);
    } else {
        atomic_store(&pool->has_stale_pins, true);
    }
    free(buffer->runs);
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
static int make_buffer(struct ucm_tier *tier, uint32_t slot, bool unchecked,
                       struct ucm_record_buffer *buffer)
{
    const struct ucm_pool *pool = &as_cache(tier)->pool;
    size_t count = list_runs(pool, slot, NULL);
    struct ucm_record_buffer made = {.runs = UCM_SYS_POINTER(calloc, count, sizeof(struct iovec)),
                                     .run_count = count,
                                     .bytes = pool->slots[slot].bytes,
                                     .cache = tier,
                                     .slot = slot,
                                     .unchecked = unchecked};
    if (!made.runs) {
        ucm_cache_release(tier, &made);
        return -ENOMEM;
    }
    list_runs(pool, slot, made.runs);
    *buffer = made;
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

int ucm_cache_acquire(struct ucm_tier *tier, const struct ucm_record_ref *ref,
                      struct ucm_record_buffer *out)
{
    struct ucm_pool *pool = &as_cache(tier)->pool;
    int rc = lock_for_ranking(pool);
    if (rc < 0)
        return rc;
    uint32_t slot = find_unexpired(pool, &ref->key);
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
    return rc < 0 ? rc : make_buffer(tier, slot, unchecked, out);
}

/* -EINPROGRESS: the pool has yet to grow. 1: it took a record that had a lease. */
static int make_room(struct ucm_pool *pool, uint32_t extents, const struct ucm_record_ref *ref,
                     bool may_decline)
{
    int64_t lease_ns = ucm_history_lease_ns(&pool->history, 0, &ref->key);
    const struct ucm_pool_header *header = pool->header;
    if (extents > header->usable)
        return -ENOSPC;
    double quota = UCM_CONTAINER(pool, struct cache, pool)->tenant_quota;
    int rc = ucm_pool_keep_quota(pool, ref, extents, quota, may_decline);
    if (rc < 0)
        return may_decline ? UCM_DECLINED : rc;
    bool is_leased = rc > 0;
    while (ucm_pool_free_extents(pool) < extents) {
        if (header->grown < header->usable)
            return -EINPROGRESS;
        if (ucm_pool_free_extents(pool) + header->evictable < extents)
            return ucm_pool_has_dirty(header) ? -EAGAIN : -ENOSPC;
        uint32_t victim = ucm_pool_next_victim(pool);
        is_leased = ucm_lease_protects(lease_ns, pool->slots[victim].rank, ref->rank);
        if (is_leased && may_decline)
            return UCM_DECLINED;
        remove_slot(pool, victim);
    }
    return is_leased;
}

static int64_t reserve_slot(struct ucm_pool *pool, const struct ucm_record_ref *ref, size_t bytes,
                            unsigned purpose)
{
    uint32_t slot = find_unexpired(pool, &ref->key);
    if (slot != UCM_NO_SLOT && pool->slots[slot].state == UCM_SLOT_READY) {
        raise_rank(pool, slot, ref);
        return -EEXIST;
    }
    if (slot != UCM_NO_SLOT && purpose & UCM_FOR_FETCH)
        return -EBUSY;
    int rc = make_room(pool, ucm_pool_extents_for(pool, bytes), ref, purpose & UCM_MAY_DECLINE);
    if (rc < 0)
        return rc == UCM_DECLINED && purpose & UCM_FOR_FETCH ? -ENOSPC : rc;
    slot = ucm_pool_allocate(pool, ref, bytes);
    pool->slots[slot].is_passing = rc > 0 && purpose & UCM_MAY_PASS;
    pin(pool, slot);
    if (purpose & UCM_FOR_FETCH)
        ucm_pool_set_state(pool, slot, UCM_SLOT_FETCHING);
    return slot;
}

int ucm_cache_reserve(struct ucm_tier *tier, const struct ucm_record_ref *ref, size_t bytes,
                      unsigned purpose, struct ucm_record_buffer *out)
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
            return slot < 0 ? (int)slot : make_buffer(tier, (uint32_t)slot, false, out);
        ucm_pool_grow(pool, grown, false); /* the grower has fallen behind */
    }
}

int ucm_cache_publish(struct ucm_tier *tier, const struct ucm_record_buffer *buffer, bool dirty)
{
    struct ucm_pool *pool = &as_cache(tier)->pool;
    int rc = ucm_pool_lock(pool);
    if (rc < 0)
        return rc;
    struct ucm_slot *slot = &pool->slots[buffer->slot];
    /* A fetch that was removed meanwhile stays so, and the first whole copy of a record wins. */
    if (slot->state != UCM_SLOT_REMOVED && find_ready(pool, &slot->key) == UCM_NO_SLOT) {
        uint32_t rival = ucm_pool_find(pool, &slot->key);
        if (rival != UCM_NO_SLOT && rival != buffer->slot)
            remove_slot(pool, rival);
        slot->dirty = dirty ? ++pool->header->newest_write : 0;
        ucm_pool_set_state(pool, buffer->slot, UCM_SLOT_READY);
        ucm_pool_requeue(pool, buffer->slot);
    } else {
        rc = -EEXIST;
    }
    ucm_pool_unlock(pool);
    return rc;
}

int ucm_cache_hold(struct ucm_tier *tier, const struct ucm_record_buffer *buffer)
{
    struct ucm_pool *pool = &as_cache(tier)->pool;
    int rc = ucm_pool_lock(pool);
    if (rc < 0)
        return rc;
    struct ucm_slot *slot = &pool->slots[buffer->slot];
    uint32_t held = pool->header->held + ucm_pool_extents_for(pool, slot->bytes);
    if (!slot->is_held && held <= pool->header->usable / 2) {
        slot->is_held = true;
        pool->header->held = held;
    }
    rc = slot->is_held ? 0 : -ENOSPC;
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

int ucm_cache_claim_dirty(struct ucm_tier *tier, struct ucm_record_ref *ref,
                          struct ucm_record_buffer *out)
{
    struct ucm_pool *pool = &as_cache(tier)->pool;
    int rc = lock_for_ranking(pool);
    if (rc < 0)
        return rc;
    uint32_t slot = UCM_NO_SLOT;
    if (pool->header->queued[UCM_QUEUE_UNCLAIMED] > 0) {
        slot = ucm_heap_first(&pool->queues[UCM_QUEUE_UNCLAIMED]);
        *ref = (struct ucm_record_ref){pool->slots[slot].key, pool->slots[slot].rank,
                                       pool->slots[slot].level, pool->owners[slot]};
        pin(pool, slot); /* first: a dead member's claims are found by its pins */
        atomic_signal_fence(memory_order_seq_cst);
        pool->slots[slot].writer = (uint8_t)(pool->member + 1);
        ucm_pool_requeue(pool, slot);
    }
    ucm_pool_unlock(pool);
    return slot == UCM_NO_SLOT ? -ENOENT : make_buffer(tier, slot, false, out);
}

/* With a rank just below the lowest, it is evicted first but frees no room for a new lease. */
static void end_passing(struct ucm_pool *pool, struct ucm_slot *slot)
{
    if (slot->is_passing && pool->header->evictable > 0) {
        int64_t lowest = pool->slots[ucm_pool_next_victim(pool)].rank;
        slot->rank = lowest > 0 && lowest <= slot->rank ? lowest - 1 : slot->rank;
    }
    slot->is_passing = false;
}

void ucm_cache_mark_clean(struct ucm_tier *tier, const struct ucm_record_buffer *buffer, bool lost)
{
    struct ucm_pool *pool = &as_cache(tier)->pool;
    if (ucm_pool_lock(pool) < 0)
        return; /* the claim ends when the buffer is released, and the record is written again */
    pool->header->lost_writes += lost;
    pool->slots[buffer->slot].dirty = 0;
    pool->slots[buffer->slot].writer = 0;
    end_passing(pool, &pool->slots[buffer->slot]);
    ucm_pool_requeue(pool, buffer->slot);
    ucm_pool_unlock(pool);
}

int ucm_cache_mark_dirty(struct ucm_tier *tier, const ucm_id *key)
{
    struct ucm_pool *pool = &as_cache(tier)->pool;
    int rc = ucm_pool_lock(pool);
    if (rc < 0)
        return rc;
    uint32_t slot = find_ready(pool, key);
    if (slot != UCM_NO_SLOT && !pool->slots[slot].dirty) {
        pool->slots[slot].dirty = ++pool->header->newest_write;
        ucm_pool_requeue(pool, slot);
    }
    ucm_pool_unlock(pool);
    return slot == UCM_NO_SLOT ? -ENOENT : 0;
}

void ucm_cache_mark_checked(struct ucm_tier *tier, const struct ucm_record_buffer *buffer)
{
    struct ucm_pool *pool = &as_cache(tier)->pool;
    if (ucm_pool_lock(pool) < 0)
        return;
    pool->slots[buffer->slot].unchecked = false;
    ucm_pool_unlock(pool);
}

_Atomic uint64_t *ucm_cache_negative_cache(struct ucm_tier *tier, uint32_t *count)
{
    *count = as_cache(tier)->pool.extents;
    return as_cache(tier)->pool.negative_cache;
}

const struct ucm_history *ucm_cache_history(struct ucm_tier *tier)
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

void ucm_cache_maintain(struct ucm_tier *tier)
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
    return pool->slots[ucm_heap_first(&pool->queues[queue])].dirty;
}

int ucm_cache_state(struct ucm_tier *tier, struct ucm_cache_state *state)
{
    struct cache *cache = as_cache(tier);
    struct ucm_pool *pool = &cache->pool;
    int rc = ucm_pool_lock(pool);
    if (rc < 0)
        return rc;
    const struct ucm_pool_header *header = pool->header;
    uint64_t unclaimed = oldest_in(pool, UCM_QUEUE_UNCLAIMED);
    *state = (struct ucm_cache_state){
        .capacity_bytes = header->usable * pool->extent_bytes,
        .ready_bytes = atomic_load(&cache->grower.ready_bytes),
        .used_bytes = (header->fresh - header->free_count) * pool->extent_bytes,
        .newest_write = header->newest_write,
        .oldest_dirty = ucm_min(unclaimed, oldest_in(pool, UCM_QUEUE_CLAIMED)),
        .oldest_unclaimed = unclaimed,
        .lost_writes = header->lost_writes,
    };
    ucm_pool_unlock(pool);
    return 0;
}

int ucm_cache_count_pinned(struct ucm_tier *tier, uint64_t *bytes)
{
    struct ucm_pool *pool = &as_cache(tier)->pool;
    int rc = ucm_pool_lock(pool);
    if (rc < 0)
        return rc;
    int count = 0;
    for (uint32_t i = 0; i < pool->header->fresh; i++) {
        if (pool->slots[i].state != UCM_SLOT_FREE && ucm_slot_is_pinned(&pool->slots[i])) {
            count++;
            *bytes += ucm_round_up(pool->slots[i].bytes, pool->extent_bytes);
        }
    }
    ucm_pool_unlock(pool);
    return count;
}

static void cache_close(struct ucm_tier *tier)
{
    struct cache *cache = as_cache(tier);
    ucm_grower_stop(&cache->grower);
    ucm_pool_leave(&cache->pool);
    free(cache);
}

/* Members write back each other's records, so they must agree on the tiers below and on
 * encryption. A pool that outlived a power cut, on a disk, is not adopted. */
int ucm_cache_name(const struct ucm_config *config, const ucm_id *below, size_t count, ucm_id *name)
{
    char boot[64];
    ucm_boot_id(boot, sizeof boot);
    struct ucm_field fields[3 + UCM_MAX_TIERS] = {
        {"unique_id", config->unique_id, strlen(config->unique_id)}, {"boot", boot, strlen(boot)}};
    for (size_t i = 0; i < count; i++)
        fields[2 + i] = (struct ucm_field){"below", &below[i], sizeof(ucm_id)};
    const char *keys = config->encryption_key_file;
    fields[2 + count] = (struct ucm_field){"encryption", keys, strlen(keys)};
    return ucm_namespace(UCM_HASH_SHA256, fields, 2 + count + (*keys != '\0'), name);
}

int ucm_cache_open(const struct ucm_config *config, const ucm_id *name,
                   const ucm_id locations[UCM_MAX_TIERS], struct ucm_device *device,
                   struct ucm_tier **out)
{
    static const struct ucm_tier_ops ops = {.size = sizeof ops,
                                            .lookup = cache_lookup,
                                            .remove = cache_remove,
                                            .room = cache_room,
                                            .close = cache_close};

    struct cache *cache = UCM_SYS_POINTER(calloc, 1, sizeof *cache);
    if (!cache)
        return UCM_OUT_OF_MEMORY();
    cache->tier = (struct ucm_tier){.ops = &ops, .identity = *name};
    cache->tenant_quota = config->tenant_quota;
    cache->max_age_ns = config->max_age_ns;
    int rc = ucm_pool_join(&cache->pool, config, name);
    if (rc < 0) {
        free(cache);
        return rc;
    }
    if (ucm_pool_lock(&cache->pool) == 0) {
        memcpy(cache->pool.header->locations, locations, sizeof cache->pool.header->locations);
        ucm_pool_unlock(&cache->pool);
    }
    if (device &&
        (rc = ucm_grower_start(&cache->grower, &cache->pool, device, &config->cores)) < 0) {
        cache_close(&cache->tier);
        return rc;
    }
    ucm_log(ucm_start_up_level(config), "Cache: %.2f GiB for this host in %s",
            ucm_gib(cache->pool.header->budget), cache->pool.path);
    *out = &cache->tier;
    return 0;
}
