#include "base/clock.h"
#include "tier/cache/pool.h"

static bool is_findable(unsigned state)
{
    return state == UCM_SLOT_FETCHING || state == UCM_SLOT_READY;
}

static uint32_t *bucket_of(const struct ucm_pool *pool, const ucm_id *key)
{
    return &pool->buckets[ucm_id_bucket(key, pool->extents)];
}

uint32_t ucm_pool_find(const struct ucm_pool *pool, const ucm_id *key)
{
    uint32_t slot = *bucket_of(pool, key);
    while (slot != UCM_NO_SLOT && !ucm_id_equal(&pool->slots[slot].key, key))
        slot = pool->slots[slot].next_in_bucket;
    return slot;
}

static void link_slot(struct ucm_pool *pool, uint32_t slot)
{
    uint32_t *bucket = bucket_of(pool, &pool->slots[slot].key);
    pool->slots[slot].next_in_bucket = *bucket;
    *bucket = slot;
}

static void unlink_slot(struct ucm_pool *pool, uint32_t slot)
{
    uint32_t *link = bucket_of(pool, &pool->slots[slot].key);
    while (*link != slot)
        link = &pool->slots[*link].next_in_bucket;
    *link = pool->slots[slot].next_in_bucket;
}

void ucm_pool_set_state(struct ucm_pool *pool, uint32_t slot, enum ucm_slot_state state)
{
    unsigned previous = pool->slots[slot].state;
    /* Death comes between two instructions, as a signal does: no store may cross this one. */
    atomic_signal_fence(memory_order_seq_cst);
    pool->slots[slot].state = (uint8_t)state;
    atomic_signal_fence(memory_order_seq_cst);
    if (is_findable(previous) && !is_findable(state))
        unlink_slot(pool, slot);
    else if (!is_findable(previous) && is_findable(state))
        link_slot(pool, slot);
}

uint32_t ucm_pool_free_extents(const struct ucm_pool *pool)
{
    return pool->header->free_count + pool->header->grown - pool->header->fresh;
}

uint32_t ucm_pool_next_victim(const struct ucm_pool *pool)
{
    uint32_t victim = UCM_NO_SLOT;
    int64_t lowest = 0;
    for (unsigned level = 0; level < UCM_LEVELS; level++) {
        if (pool->header->queued[level] == 0)
            continue;
        uint32_t slot = ucm_heap_first(&pool->queues[level]);
        int64_t order = ucm_bonus_add(pool->history.memory->bonuses, pool->slots[slot].rank, level);
        if (victim == UCM_NO_SLOT || order < lowest) {
            victim = slot;
            lowest = order;
        }
    }
    return victim;
}

static uint32_t take_extent(struct ucm_pool *pool)
{
    struct ucm_pool_header *header = pool->header;
    if (header->free_count == 0)
        return header->fresh++;
    uint32_t extent = header->free_head;
    header->free_head = pool->next_extent[extent];
    header->free_count--;
    return extent;
}

uint32_t ucm_pool_allocate(struct ucm_pool *pool, const struct ucm_record_ref *ref, size_t bytes)
{
    uint32_t first = take_extent(pool);
    for (uint32_t last = first, left = ucm_pool_extents_for(pool, bytes) - 1; left > 0; left--) {
        pool->next_extent[last] = take_extent(pool);
        last = pool->next_extent[last];
    }
    struct ucm_slot *slot = &pool->slots[first];
    *slot = (struct ucm_slot){.key = ref->key,
                              .rank = ref->rank,
                              .level = ref->level,
                              .bytes = (uint32_t)bytes,
                              .queue = UCM_QUEUES};
    pool->owners[first] = ref->owner;
    *ucm_pool_use_by(pool, ref->owner) += ucm_pool_extents_for(pool, bytes);
    ucm_member_put(slot->pinned_by, pool->member, true);
    ucm_pool_set_state(pool, first, UCM_SLOT_PARTIAL);
    return first;
}

/* The chain joins the free list in its own order, so neighbours stay neighbours for DMA. */
static void free_slot(struct ucm_pool *pool, uint32_t slot)
{
    ucm_pool_set_state(pool, slot, UCM_SLOT_FREE);
    uint32_t extents = ucm_pool_extents_for(pool, pool->slots[slot].bytes), last = slot;
    for (uint32_t i = 1; i < extents; i++)
        last = pool->next_extent[last];
    pool->next_extent[last] = pool->header->free_head;
    pool->header->free_head = slot;
    pool->header->free_count += extents;
    *ucm_pool_use_by(pool, pool->owners[slot]) -= extents;
}

void ucm_pool_requeue(struct ucm_pool *pool, uint32_t index)
{
    struct ucm_slot *slot = &pool->slots[index];
    if (slot->state == UCM_SLOT_FREE)
        return;
    if (slot->queue < UCM_LEVELS)
        pool->header->evictable -= ucm_pool_extents_for(pool, slot->bytes);
    if (slot->queue != UCM_QUEUES)
        ucm_heap_remove(&pool->queues[slot->queue], index);
    slot->queue = UCM_QUEUES;

    if (slot->state != UCM_SLOT_READY) {
        if (!ucm_slot_is_pinned(slot))
            free_slot(pool, index);
    } else if (slot->dirty) {
        slot->queue = slot->writer ? UCM_QUEUE_CLAIMED : UCM_QUEUE_UNCLAIMED;
        ucm_heap_push(&pool->queues[slot->queue], index, (int64_t)slot->dirty);
    } else if (!ucm_slot_is_pinned(slot)) {
        slot->queue = slot->level;
        pool->header->evictable += ucm_pool_extents_for(pool, slot->bytes);
        ucm_heap_push(&pool->queues[slot->queue], index, slot->rank);
    }
}

void ucm_pool_unpin(struct ucm_pool *pool, uint32_t index, unsigned member)
{
    struct ucm_slot *slot = &pool->slots[index];
    if (!ucm_member_in(slot->pinned_by, member))
        return;
    if (slot->writer == member + 1)
        slot->writer = 0;
    ucm_member_put(slot->pinned_by, member, false);
    if (slot->is_held && !ucm_slot_is_pinned(slot)) {
        slot->is_held = false;
        pool->header->held -= ucm_pool_extents_for(pool, slot->bytes);
    }
    ucm_pool_requeue(pool, index);
}

void ucm_pool_release_member(struct ucm_pool *pool, unsigned member)
{
    for (uint32_t slot = 0; slot < pool->header->fresh; slot++)
        ucm_pool_unpin(pool, slot, member);
    ucm_member_put(pool->header->members, member, false);
}

/* Marks the extents of records, with the buckets as scratch space. False if the chains cross or
 * leave the pool. */
static bool mark_used_extents(struct ucm_pool *pool)
{
    uint32_t *in_use = pool->buckets, fresh = pool->header->fresh;
    memset(in_use, 0, pool->extents * sizeof *in_use);
    for (uint32_t slot = 0; slot < fresh; slot++) {
        if (pool->slots[slot].state == UCM_SLOT_FREE)
            continue;
        uint32_t left = ucm_pool_extents_for(pool, pool->slots[slot].bytes);
        if (pool->slots[slot].bytes < UCM_IO_ALIGNMENT)
            return false;
        for (uint32_t extent = slot; left-- > 0; extent = pool->next_extent[extent]) {
            if (extent >= fresh || in_use[extent])
                return false;
            in_use[extent] = true;
        }
    }
    return true;
}

bool ucm_pool_adopt(struct ucm_pool *pool)
{
    struct ucm_pool_header *header = pool->header;
    bool ends_a_segment =
        header->grown == pool->extents || header->grown % ucm_pool_segment_extents(pool) == 0;
    if (header->fresh > header->grown || header->grown > pool->extents || !ends_a_segment ||
        !mark_used_extents(pool))
        return false;
    header->usable = pool->extents; /* there may be memory now */
    memset(header->members, 0, sizeof header->members);
    for (uint32_t index = 0; index < pool->extents; index++) {
        struct ucm_slot *slot = &pool->slots[index];
        if (index >= header->fresh || slot->state != UCM_SLOT_READY)
            slot->state = UCM_SLOT_FREE;
        memset(slot->pinned_by, 0, sizeof slot->pinned_by);
        slot->writer = 0;
        slot->level %= UCM_LEVELS;
        slot->unchecked = true;
    }
    return true;
}

static void rebuild_free_list(struct ucm_pool *pool)
{
    struct ucm_pool_header *header = pool->header;
    const uint32_t *in_use = pool->buckets;
    mark_used_extents(pool);
    header->free_count = 0;
    for (uint32_t extent = header->fresh; extent-- > 0;) {
        if (in_use[extent])
            continue;
        pool->next_extent[extent] = header->free_head;
        header->free_head = extent;
        header->free_count++;
    }
}

void ucm_pool_rebuild(struct ucm_pool *pool)
{
    rebuild_free_list(pool);
    memset(pool->buckets, 0xFF, pool->extents * sizeof *pool->buckets);
    memset(pool->use_by_owner, 0, pool->extents * sizeof *pool->use_by_owner);
    memset(pool->header->queued, 0, sizeof pool->header->queued);
    pool->header->evictable = pool->header->held = 0;
    for (uint32_t index = 0; index < pool->header->fresh; index++) {
        struct ucm_slot *slot = &pool->slots[index];
        slot->queue = UCM_QUEUES;
        slot->is_held = slot->is_held && ucm_slot_is_pinned(slot);
        if (slot->is_held)
            pool->header->held += ucm_pool_extents_for(pool, slot->bytes);
        if (slot->state != UCM_SLOT_FREE)
            *ucm_pool_use_by(pool, pool->owners[index]) += ucm_pool_extents_for(pool, slot->bytes);
        if (is_findable(slot->state))
            link_slot(pool, index);
        ucm_pool_requeue(pool, index);
    }
}

void ucm_pool_follow_clock(struct ucm_pool *pool)
{
    int64_t now = ucm_wall_time(), before = pool->header->ranked_at;
    if (before > now) {
        for (struct ucm_slot *slot = pool->slots; slot < pool->slots + pool->header->fresh; slot++)
            slot->rank = slot->rank > before - now ? slot->rank - (before - now) : 0;
        ucm_pool_rebuild(pool);
    }
    pool->header->ranked_at = now;
}
