#include "store/use_counts.h"

#include "base/clock.h"
#include "base/sys.h"

#include <sys/mman.h>

#define REQUEST_NS (60 * UCM_SECOND) /* from a lookup, through the queue, to the last dump */
#define NEXT_DUMP_NS (10 * UCM_SECOND)

static struct ucm_history make_own_history(void)
{
    size_t bytes = ucm_history_bytes(UCM_HISTORY_MAX_SETS);
    struct ucm_history history = {ucm_map(-1, bytes), UCM_HISTORY_MAX_SETS};
    if (history.memory) /* or each key of a lookup would be on a page of its own */
        UCM_SYS(madvise, history.memory, bytes, MADV_HUGEPAGE);
    return history;
}

void ucm_use_counts_open(struct ucm_store *store)
{
    store->history = store->cache ? *ucm_cache_history(store->cache) : make_own_history();
    for (size_t i = 0; i < store->lower_count && store->history.memory; i++)
        store->lowers[i].bonus = &store->history.memory->bonuses[ucm_tier_index(store, i)];
}

void ucm_use_counts_close(struct ucm_store *store)
{
    if (!store->cache && store->history.memory)
        munmap(store->history.memory, ucm_history_bytes(store->history.set_count));
}

static bool is_within(int64_t rank, int64_t now_ns, int64_t age_ns)
{
    return rank > now_ns - age_ns && rank <= now_ns;
}

bool ucm_join_request(struct ucm_store *store, struct ucm_chain *chain, bool is_dump)
{
    if (!store->history.memory || chain->records == 0)
        return false;
    int64_t rank = ucm_history_requested_rank(&store->history, &chain->refs[0].key);
    /* A caller that looks up in batches stops at the first miss, but dumps the whole chain. */
    int64_t next = is_dump ? atomic_load(&store->next_rank) : 0;
    if (next > rank && is_within(next, chain->used_at_ns, NEXT_DUMP_NS))
        rank = next;
    if (!is_within(rank, chain->used_at_ns, REQUEST_NS))
        return false;
    int64_t shift = rank - chain->refs[0].rank;
    for (size_t i = 0; i < chain->records * chain->parts; i++)
        chain->refs[i].rank += shift;
    chain->used_at_ns += shift;
    if (is_dump)
        atomic_store(&store->next_rank, ucm_rank(rank, chain->records));
    return true;
}

void ucm_count_uses(struct ucm_store *store, const struct ucm_chain *chain,
                    enum ucm_counting counting)
{
    if (!store->history.memory)
        return;
    size_t tiers = ucm_tier_count(store);
    uint32_t tick = ucm_history_use(&store->history, chain, counting, tiers);
    for (size_t i = 0; i < tiers && counting == UCM_COUNT_ALL; i++) {
        struct ucm_tier *tier = ucm_tier_at(store, i);
        struct ucm_bonus *bonus = &store->history.memory->bonuses[i];
        if (tier->ops->room && ucm_bonus_is_due(bonus, tick))
            ucm_history_tune(&store->history, i, tick, chain->used_at_ns, tier->ops->room(tier));
    }
}
