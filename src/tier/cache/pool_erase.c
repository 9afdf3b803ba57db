/* Freeing an extent leaves its bytes, and so does reusing it for a record that ends within it.
 *
 * An extent is stale until it has been seen free or in a whole record, and its unused bytes have
 * been overwritten. Servers go on meanwhile, so that may take several passes. */
#include "base/clock.h"
#include "base/error.h"
#include "tier/cache/pool.h"

#define TIMEOUT (10 * UCM_SECOND)
#define SLOTS_PER_HOLD 1024 /* of the lock */

/* For each extent, in `pin_counts`, which an observer does not use otherwise. */
enum { STALE = 1, TAKEN = 2 };

static void begin(struct ucm_pool *pool, bool drops_unfinished)
{
    for (uint32_t index = 0; index < pool->header->fresh; index++) {
        pool->pin_counts[index] = STALE;
        unsigned state = pool->slots[index].state;
        if (drops_unfinished && (state == UCM_SLOT_PARTIAL || state == UCM_SLOT_FETCHING))
            ucm_pool_set_state(pool, index, UCM_SLOT_REMOVED);
    }
}

static bool has_stale(const struct ucm_pool *pool, uint32_t extent, uint32_t count)
{
    for (; count > 0; count--, extent = pool->next_extent[extent])
        if (pool->pin_counts[extent] & STALE)
            return true;
    return false;
}

/* Called with the lock, for a slot that this member has pinned. Has it again unless it fails. */
static int erase_from(struct ucm_pool *pool, uint32_t index, size_t first_byte)
{
    size_t bytes = pool->slots[index].bytes;
    ucm_pool_unlock(pool);
    uint32_t extent = index;
    for (size_t at = 0; at < bytes; at += pool->extent_bytes) {
        size_t kept = ucm_min(first_byte - ucm_min(first_byte, at), pool->extent_bytes);
        if (atomic_exchange(&pool->pin_counts[extent], 0) & STALE)
            memset(pool->data + extent * pool->extent_bytes + kept, 0, pool->extent_bytes - kept);
        extent = pool->next_extent[extent];
    }
    int rc = ucm_pool_lock(pool);
    if (rc == 0)
        ucm_pool_unpin(pool, index, pool->member);
    return rc;
}

/* As records of a segment each, so that the first are free again within milliseconds. */
static int erase_free(struct ucm_pool *pool)
{
    const struct ucm_pool_header *header = pool->header;
    int rc = ucm_pool_lock(pool);
    if (rc < 0)
        return rc;
    bool takes = has_stale(pool, header->free_head, header->free_count);
    while (takes && header->free_count > 0) {
        size_t extents = ucm_min(header->free_count, ucm_pool_segment_extents(pool));
        struct ucm_record_ref none = {0};
        pool->pin_counts[ucm_pool_allocate(pool, &none, extents * pool->extent_bytes)] |= TAKEN;
    }
    for (uint32_t index = 0; takes && index < header->fresh && rc == 0; index++)
        rc = pool->pin_counts[index] & TAKEN ? erase_from(pool, index, 0) : 0;
    if (rc == 0)
        ucm_pool_unlock(pool);
    return rc;
}

static int erase_padding(struct ucm_pool *pool, uint32_t first)
{
    int rc = ucm_pool_lock(pool);
    for (uint32_t index = first;
         rc == 0 && index < ucm_min(first + SLOTS_PER_HOLD, pool->header->fresh); index++) {
        struct ucm_slot *slot = &pool->slots[index];
        if (slot->state != UCM_SLOT_READY ||
            !has_stale(pool, index, ucm_pool_extents_for(pool, slot->bytes)))
            continue;
        ucm_member_put(slot->pinned_by, pool->member, true);
        ucm_pool_requeue(pool, index);
        rc = erase_from(pool, index, slot->bytes);
    }
    if (rc == 0)
        ucm_pool_unlock(pool);
    return rc;
}

/* Returns whether some extents must wait. */
static int erase_stale(struct ucm_pool *pool)
{
    int rc = erase_free(pool);
    for (uint32_t first = 0; first < pool->extents && rc == 0; first += SLOTS_PER_HOLD)
        rc = erase_padding(pool, first);
    for (uint32_t extent = 0; extent < pool->extents && rc == 0; extent++)
        rc = pool->pin_counts[extent] != 0;
    return rc;
}

int ucm_pool_erase_unused(struct ucm_pool *pool, bool drops_unfinished)
{
    int left = ucm_pool_lock(pool);
    if (left == 0) {
        begin(pool, drops_unfinished);
        ucm_pool_unlock(pool);
        left = erase_stale(pool);
    }
    for (int64_t deadline = ucm_now() + TIMEOUT; left > 0 && ucm_now() < deadline;) {
        ucm_sleep(50 * UCM_MILLISECOND);
        ucm_pool_reap_dead_members(pool);
        left = erase_stale(pool);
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
