/* A tenant that is at its quota makes room among its own records. They have no queue of their own,
 * so a search of the slots finds the lowest, and enough are evicted to make searches rare. */
#include "tier/cache/pool.h"
#include "tier/evict/lease.h"

#include <errno.h>

#define MAX_VICTIMS 256
#define SLACK_SHARE 64 /* of the quota */

struct victims {
    uint32_t used; /* extents, by all the tenant's records */
    uint32_t count;
    uint32_t slots[MAX_VICTIMS], items[MAX_VICTIMS];
    struct ucm_heap_node nodes[MAX_VICTIMS];
};

/* `items` then has them from the lowest on. */
static void find_victims(const struct ucm_pool *pool, uint32_t owner, struct victims *victims)
{
    uint32_t size = victims->used = 0;
    struct ucm_heap highest = {&size, victims->items, victims->nodes};
    for (uint32_t index = 0; index < pool->header->fresh; index++) {
        const struct ucm_slot *slot = &pool->slots[index];
        if (pool->owners[index] != owner || slot->state == UCM_SLOT_FREE)
            continue;
        victims->used += ucm_pool_extents_for(pool, slot->bytes);
        if (slot->queue >= UCM_LEVELS)
            continue;
        int64_t order = -ucm_bonus_add(pool->history.memory->bonuses, slot->rank, slot->level);
        int64_t item = ucm_heap_keep_highest(&highest, MAX_VICTIMS, order);
        if (item >= 0)
            victims->slots[item] = index;
    }
    victims->count = ucm_heap_sort(&highest);
}

int ucm_pool_keep_quota(struct ucm_pool *pool, const struct ucm_record_ref *ref, uint32_t extents,
                        double share, bool spares_leased)
{
    uint32_t quota = (uint32_t)(share * pool->header->usable);
    if (share == 0 || ref->owner == 0 || *ucm_pool_use_by(pool, ref->owner) + extents <= quota)
        return 0;
    if (extents > quota)
        return -ENOSPC;
    int64_t lease_ns = ucm_history_lease_ns(&pool->history, 0, &ref->key);
    bool took_leased = false;
    struct victims victims;
    do {
        find_victims(pool, ref->owner, &victims);
        if (victims.used + extents <= quota) /* the count was another tenant's too */
            break;
        if (victims.count == 0)
            return -ENOSPC;
        for (uint32_t i = 0;
             i < victims.count && victims.used + extents + quota / SLACK_SHARE > quota; i++) {
            uint32_t index = victims.slots[victims.items[i]];
            bool is_leased = ucm_lease_protects(lease_ns, pool->slots[index].rank, ref->rank);
            if (is_leased && victims.used + extents <= quota)
                break;
            if (is_leased && spares_leased)
                return -ENOSPC;
            took_leased |= is_leased;
            victims.used -= ucm_pool_extents_for(pool, pool->slots[index].bytes);
            ucm_pool_set_state(pool, index, UCM_SLOT_REMOVED);
            ucm_pool_requeue(pool, index);
        }
    } while (victims.used + extents > quota);
    return took_leased;
}
