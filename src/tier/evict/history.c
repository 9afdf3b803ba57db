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

static void prefetch(const struct ucm_history_set *set)
{
    __builtin_prefetch(set, 1);
    __builtin_prefetch(&set->marks[UCM_HISTORY_WAYS - 1], 1);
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

/* What is noted of a record's last use. */
union marks {
    struct {
        uint32_t sizes : UCM_MAX_TIERS *UCM_LEASE_SIZES; /* that admitted it, of each tier */
        uint32_t class : 5, chance : 8, is_late : 1;
        uint32_t is_pending : 1; /* between the two passes over a chain */
        uint32_t is_request : 1; /* not a dump on its own */
    };
    uint32_t word;
};
_Static_assert(sizeof(union marks) == 4 && UCM_REUSE_CLASSES == 1 << 5, "marks do not fit");

struct walk {
    const struct ucm_history *history;
    enum ucm_counting counting;
    int64_t used_at_ns, latest_ns;
    size_t tiers;
    uint32_t first_tick, tick;
    int64_t last_use_ns; /* of the last record in the chain that it knew */
    bool is_late;
    bool simulates[UCM_MAX_TIERS];
    struct ucm_lease_request requests[UCM_MAX_TIERS];
};

static unsigned sizes_of(union marks marks, size_t tier)
{
    return (unsigned)marks.sizes >> tier * UCM_LEASE_SIZES & ((1U << UCM_LEASE_SIZES) - 1);
}

/* Gives each tier a use of a record, which had `before` uses. Returns its new marks. */
static union marks count_use(struct walk *walk, unsigned before, unsigned uses, uint32_t gap,
                             int64_t last_use_ns, union marks old)
{
    struct ucm_history_memory *memory = walk->history->memory;
    if (before > 0)
        ucm_bonus_count(&memory->reuse.returns[old.class]);
    union marks marks = {.word = 0};
    marks.is_pending = true;
    marks.is_request = walk->counting == UCM_COUNT_ALL;
    for (size_t tier = 0; tier < walk->tiers; tier++) {
        struct ucm_lease_request *request = &walk->requests[tier];
        ucm_bonus_count(&memory->bonuses[tier].uses[level_of(uses)]);
        if (before > 0)
            ucm_bonus_count(&memory->bonuses[tier].returns[level_of(before)][ucm_gap_bin(gap)]);
        if (walk->tick == walk->first_tick)
            walk->simulates[tier] =
                ucm_lease_begin(&memory->leases[tier], walk->used_at_ns, request);
        if (walk->simulates[tier])
            marks.sizes |= (uint16_t)(ucm_lease_use(request, sizes_of(old, tier), last_use_ns)
                                      << tier * UCM_LEASE_SIZES);
    }
    return marks;
}

/* Returns the record's uses, which are `least` or more. */
static unsigned visit(struct walk *walk, const struct ucm_record_ref *ref, unsigned least)
{
    const ucm_id *key = &ref->key;
    struct ucm_history_set *set = set_of(walk->history, key);
    uint64_t entry;
    size_t way = find_way(set, tag_of(key), walk->tick, &entry);
    unsigned before = uses_in(entry);
    int64_t last_use = before ? atomic_load(&set->ranks[way]) + (walk->used_at_ns - ref->rank) : 0;
    bool is_later = walk->used_at_ns > last_use || last_use > walk->latest_ns;
    bool counts = before == 0 ? walk->counting != UCM_COUNT_NONE
                              : walk->counting == UCM_COUNT_ALL && is_later;
    unsigned uses = (unsigned)ucm_max(ucm_min(before + counts, MAX_USES), least);
    if (!counts)
        return uses;

    if (walk->last_use_ns == 0)
        walk->last_use_ns = last_use;
    union marks marks = {.word = before ? atomic_load(&set->marks[way]) : 0};
    marks = count_use(walk, before, uses, walk->tick - (uint32_t)entry, last_use, marks);
    atomic_store_explicit(&set->entries[way], make_entry(tag_of(key), uses, walk->tick++),
                          memory_order_relaxed);
    atomic_store_explicit(&set->ranks[way], ref->rank, memory_order_relaxed);
    atomic_store_explicit(&set->marks[way], marks.word, memory_order_relaxed);
    return uses;
}

/* NULL for a record that it does not know. */
static _Atomic uint32_t *find_marks(const struct ucm_history *history, const ucm_id *key)
{
    struct ucm_history_set *set = set_of(history, key);
    uint64_t entry;
    size_t way = find_way(set, tag_of(key), 0, &entry);
    return entry ? &set->marks[way] : NULL;
}

/* From the head, since a record is of no use without those before it: they are admitted first, and
 * its chance is no better than theirs. */
static void mark_uses(struct walk *walk, const struct ucm_chain *chain)
{
    size_t known = 0, count = chain->records * chain->parts;
    while (known < chain->records && chain->refs[known * chain->parts].level > 0)
        known++;
    uint8_t chance = UINT8_MAX;
    for (size_t i = 0; i < count; i++) {
        _Atomic uint32_t *word = find_marks(walk->history, &chain->refs[i].key);
        union marks marks = {.word = word ? atomic_load(word) : 0};
        if (!marks.is_pending)
            continue;
        unsigned class = ucm_reuse_class(chain->refs[i].level, chain->records - known,
                                         i + chain->parts >= count);
        chance = (uint8_t)ucm_min(chance, ucm_reuse_count(&walk->history->memory->reuse, class));
        marks.class = class % UCM_REUSE_CLASSES;
        marks.chance = chance;
        marks.is_late = walk->is_late;
        marks.is_pending = false;
        for (size_t tier = 0; tier < walk->tiers; tier++)
            if (walk->simulates[tier])
                marks.sizes |=
                    (uint16_t)(ucm_lease_admit(&walk->requests[tier], sizes_of(marks, tier))
                               << tier * UCM_LEASE_SIZES);
        atomic_store_explicit(word, marks.word, memory_order_relaxed);
    }
}

uint32_t ucm_history_use(const struct ucm_history *history, const struct ucm_chain *chain,
                         enum ucm_counting counting, size_t tiers)
{
    uint32_t first_tick = atomic_load(&history->memory->tick);
    struct walk walk = {.history = history,
                        .counting = counting,
                        .used_at_ns = chain->used_at_ns,
                        .latest_ns = ucm_wall_time() + UCM_CLOCK_TOLERANCE,
                        .tiers = tiers,
                        .first_tick = first_tick,
                        .tick = first_tick};
    for (size_t part = 0; part < chain->parts; part++) {
        /* From the tail, since each use of a record was a use of all before it. */
        unsigned uses = 0;
        for (size_t record = chain->records; record-- > 0;) {
            struct ucm_record_ref *ref = &chain->refs[record * chain->parts + part];
            if (record >= LOOK_AHEAD)
                prefetch(set_of(history, &(ref - LOOK_AHEAD * chain->parts)->key));
            uses = visit(&walk, ref, uses);
            ref->level = level_of(uses);
        }
    }
    walk.is_late = ucm_lease_is_late(history->memory->leases, walk.last_use_ns, chain->used_at_ns);
    for (size_t tier = 0; tier < tiers; tier++)
        if (walk.simulates[tier])
            ucm_lease_end(&walk.requests[tier], walk.is_late);
    uint32_t ticks = walk.tick - first_tick;
    if (ticks > 0)
        mark_uses(&walk, chain);
    return atomic_fetch_add(&history->memory->tick, ticks) + ticks;
}

static union marks marks_of(const struct ucm_history *history, const ucm_id *key)
{
    _Atomic uint32_t *word = find_marks(history, key);
    return (union marks){.word = word ? atomic_load(word) : 0};
}

int64_t ucm_history_requested_rank(const struct ucm_history *history, const ucm_id *key)
{
    struct ucm_history_set *set = set_of(history, key);
    uint64_t entry;
    size_t way = find_way(set, tag_of(key), 0, &entry);
    union marks marks = {.word = entry ? atomic_load(&set->marks[way]) : 0};
    return marks.is_request ? atomic_load(&set->ranks[way]) : 0;
}

uint8_t ucm_history_chance(const struct ucm_history *history, const ucm_id *key)
{
    return marks_of(history, key).chance;
}

int64_t ucm_history_lease_ns(const struct ucm_history *history, size_t tier, const ucm_id *key)
{
    return ucm_lease_ns(&history->memory->leases[tier], marks_of(history, key).is_late);
}

void ucm_history_tune(const struct ucm_history *history, size_t tier, uint32_t tick, int64_t now_ns,
                      uint64_t room)
{
    struct ucm_bonus *bonus = &history->memory->bonuses[tier];
    ucm_lease_tune(&history->memory->leases[tier], bonus, ucm_bonus_tune(bonus, tick, now_ns, room),
                   room);
}
