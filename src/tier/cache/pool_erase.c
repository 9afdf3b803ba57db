/* Freeing an extent leaves its bytes, and so does reusing it for a record that ends within it. */
#include "base/clock.h"
#include "base/error.h"
#include "tier/cache/pool.h"

#define TIMEOUT (10 * UCM_SECOND)

/* Stored in `pin_counts`, which an observer does not use otherwise. */
enum erasure { NOTHING, ERASE_PADDING, ERASE_ALL };

/* In one hold of the lock, or old bytes could move from a place that is yet to be erased to one
 * that has been. A record that is being filled is dropped, since it may never cover them. */
static void pin_everything(struct ucm_pool *pool)
{
    while (pool->header->free_count > 0) {
        size_t extents = ucm_min(pool->header->free_count, ucm_pool_segment_extents(pool));
        ucm_pool_allocate(pool, &(struct ucm_record_ref){0}, extents * pool->extent_bytes);
    }
    for (uint32_t index = 0; index < pool->header->fresh; index++) {
        struct ucm_slot *slot = &pool->slots[index];
        if (slot->state == UCM_SLOT_FREE)
            continue;
        pool->pin_counts[index] = slot->state == UCM_SLOT_READY ? ERASE_PADDING : ERASE_ALL;
        ucm_member_put(slot->pinned_by, pool->member, true);
        if (slot->state != UCM_SLOT_READY)
            ucm_pool_set_state(pool, index, UCM_SLOT_REMOVED);
        ucm_pool_requeue(pool, index);
    }
}

static void erase_from(const struct ucm_pool *pool, uint32_t index, size_t first_byte)
{
    uint32_t extent = index;
    for (size_t at = 0; at < pool->slots[index].bytes; at += pool->extent_bytes) {
        size_t kept = ucm_min(first_byte - ucm_min(first_byte, at), pool->extent_bytes);
        memset(pool->data + extent * pool->extent_bytes + kept, 0, pool->extent_bytes - kept);
        extent = pool->next_extent[extent];
    }
}

/* -EBUSY while another member may be reading what would be erased. */
static int erase_slot(struct ucm_pool *pool, uint32_t index)
{
    int rc = ucm_pool_lock(pool);
    if (rc < 0)
        return rc;
    struct ucm_slot slot = pool->slots[index];
    ucm_pool_unlock(pool);
    ucm_member_put(slot.pinned_by, pool->member, false);
    bool is_whole = pool->pin_counts[index] == ERASE_ALL;
    if (is_whole && ucm_slot_is_pinned(&slot))
        return -EBUSY;
    erase_from(pool, index, is_whole ? 0 : slot.bytes);
    if ((rc = ucm_pool_lock(pool)) < 0)
        return rc;
    pool->pin_counts[index] = NOTHING;
    ucm_pool_unpin(pool, index, pool->member);
    ucm_pool_unlock(pool);
    return 0;
}

/* Returns how many slots must wait. */
static int erase_slots(struct ucm_pool *pool, enum erasure erasure)
{
    int left = 0;
    for (uint32_t index = 0; index < pool->extents; index++) {
        int rc = pool->pin_counts[index] == erasure ? erase_slot(pool, index) : 0;
        if (rc < 0 && rc != -EBUSY)
            return rc;
        left += rc == -EBUSY;
    }
    return left;
}

int ucm_pool_erase_unused(struct ucm_pool *pool)
{
    int left = ucm_pool_lock(pool);
    if (left == 0) {
        pin_everything(pool);
        ucm_pool_unlock(pool);
        left = erase_slots(pool, ERASE_PADDING); /* first, so that eviction can go on */
    }
    if (left == 0)
        left = erase_slots(pool, ERASE_ALL);
    for (int64_t deadline = ucm_now() + TIMEOUT; left > 0 && ucm_now() < deadline;) {
        ucm_sleep(10 * UCM_MILLISECOND);
        ucm_pool_reap_dead_members(pool);
        left = erase_slots(pool, ERASE_ALL);
    }
    if (left < 0)
        return UCM_FAIL(-left, "a stopped process holds the lock of %s: resume or end it",
                        pool->path);
    if (left > 0)
        return UCM_FAIL(EBUSY,
                        "a running process still pins removed records in %s: purge again once "
                        "its requests have ended, or stop it",
                        pool->path);
    return 0;
}
