#include "tier/evict/history.h"

#include "base/clock.h"

#define MAX_USES 17 /* the first of the top level */
#define LOOK_AHEAD 12

/* An entry is 24 bits of its key, 8 of uses and the 32 of its last use's tick. 0 is free. */
static uint64_t make_entry(uint32_t tag, unsigned uses, uint32_t tick)
{
    return (tag << 8 | uses) * (UINT64_C(1) << 32) + tick;
}

static uint32_t tag_of(const ucm_id *key)
{
    uint32_t word;
    memcpy(&word, key->bytes + 12, sizeof word);
    return word >> 8;
}

static unsigned uses_in(uint64_t entry)
{
    return (unsigned)ucm_min(entry >> 32 & 0xFF, MAX_USES);
}

static uint8_t level_of(unsigned uses)
{
    return uses <= 1 ? 0 : (uint8_t)(32 - __builtin_clz(uses - 1));
}

static struct ucm_history_set *set_of(const struct ucm_history *history, const ucm_id *key)
{
    return &history->memory->sets[ucm_id_bucket(key, history->set_count)];
}

/* The tag's way and its entry; or else the way that is to make room, and 0. */
static size_t find_way(struct ucm_history_set *set, uint32_t tag, uint32_t tick, uint64_t *found)
{
    size_t stalest = 0;
    uint32_t longest = 0;
    for (size_t way = 0; way < UCM_HISTORY_WAYS; way++) {
        *found = atomic_load_explicit(&set->entries[way], memory_order_relaxed);
        if (*found == 0 || *found >> 40 == tag)
            return way;
        if (tick - (uint32_t)*found > longest) {
            longest = tick - (uint32_t)*found;
            stalest = way;
        }
    }
    *found = 0;
    return stalest;
}

struct walk {
    const struct ucm_history *history;
    enum ucm_counting counting;
    int64_t used_at_ns, latest_ns;
    size_t tiers;
    uint32_t tick;
};

/* Returns the record's uses, which are `least` or more. */
static unsigned visit(struct walk *walk, const ucm_id *key, unsigned least)
{
    struct ucm_history_set *set = set_of(walk->history, key);
    uint64_t entry;
    size_t way = find_way(set, tag_of(key), walk->tick, &entry);
    unsigned before = uses_in(entry);
    int64_t last_use = atomic_load(&set->used_at_ns[way]);
    bool is_later = walk->used_at_ns > last_use || last_use > walk->latest_ns;
    bool counts = before == 0 ? walk->counting != UCM_COUNT_NONE
                              : walk->counting == UCM_COUNT_ALL && is_later;
    unsigned uses = (unsigned)ucm_max(ucm_min(before + counts, MAX_USES), least);
    if (!counts)
        return uses;

    struct ucm_bonus *bonuses = walk->history->memory->bonuses;
    unsigned bin = ucm_gap_bin(walk->tick - (uint32_t)entry);
    for (struct ucm_bonus *bonus = bonuses; bonus < bonuses + walk->tiers; bonus++) {
        ucm_bonus_count(&bonus->uses[level_of(uses)]);
        if (before > 0)
            ucm_bonus_count(&bonus->returns[level_of(before)][bin]);
    }
    atomic_store_explicit(&set->entries[way], make_entry(tag_of(key), uses, walk->tick++),
                          memory_order_relaxed);
    atomic_store_explicit(&set->used_at_ns[way], walk->used_at_ns, memory_order_relaxed);
    return uses;
}

uint32_t ucm_history_use(const struct ucm_history *history, const struct ucm_chain *chain,
                         enum ucm_counting counting, size_t tiers)
{
    uint32_t first_tick = atomic_load(&history->memory->tick);
    int64_t latest = ucm_wall_time() + UCM_CLOCK_TOLERANCE;
    struct walk walk = {history, counting, chain->used_at_ns, latest, tiers, first_tick};
    for (size_t part = 0; part < chain->parts; part++) {
        /* From the tail, since each use of a record was a use of all before it. */
        unsigned uses = 0;
        for (size_t record = chain->records; record-- > 0;) {
            struct ucm_record_ref *ref = &chain->refs[record * chain->parts + part];
            if (record >= LOOK_AHEAD)
                __builtin_prefetch(set_of(history, &(ref - LOOK_AHEAD * chain->parts)->key), 1);
            uses = visit(&walk, &ref->key, uses);
            ref->level = level_of(uses);
        }
    }
    uint32_t ticks = walk.tick - first_tick;
    return atomic_fetch_add(&history->memory->tick, ticks) + ticks;
}
