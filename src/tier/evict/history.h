/* How often each record was used, remembered long after its eviction: in a small tier, most of what
 * is worth keeping has been evicted once already.
 *
 * It is a set-associative table of a fixed size, which replaces the least recently used key. It
 * starts as zeros. Processes share it with no lock, and any bytes in it are safe. */
#ifndef UCM_TIER_EVICT_HISTORY_H
#define UCM_TIER_EVICT_HISTORY_H

#include "base/util.h"
#include "config/config.h"
#include "tier/evict/lease.h"
#include "tier/evict/reuse.h"
#include "ucm/tier.h"

#define UCM_HISTORY_WAYS 4
#define UCM_HISTORY_MAX_SETS 262144 /* 28 MiB */

struct ucm_history_set {
    _Atomic uint64_t entries[UCM_HISTORY_WAYS];
    _Atomic int64_t ranks[UCM_HISTORY_WAYS];
    _Atomic uint32_t marks[UCM_HISTORY_WAYS];
};

/* An entry is 32 bits of a block's id and the 32 of its last use's tick. */
struct ucm_block_set {
    _Atomic uint64_t entries[UCM_HISTORY_WAYS];
};

struct ucm_history_memory {
    _Atomic uint32_t tick, block_tick;
    struct ucm_bonus bonuses[UCM_MAX_TIERS]; /* by place in the pipeline */
    struct ucm_lease leases[UCM_MAX_TIERS];
    struct ucm_reuse reuse;
    _Alignas(64) struct ucm_history_set sets[]; /* and after them, as many sets of blocks */
};

struct ucm_history {
    struct ucm_history_memory *memory;
    uint32_t set_count;
};

static inline size_t ucm_history_bytes(uint32_t set_count)
{
    size_t each = sizeof(struct ucm_history_set) + sizeof(struct ucm_block_set);
    return ucm_round_up(sizeof(struct ucm_history_memory) + set_count * each,
                        _Alignof(struct ucm_history_memory));
}

enum ucm_counting {
    UCM_COUNT_NONE,
    UCM_COUNT_NEW, /* only the records that it does not know */
    UCM_COUNT_ALL, /* except those already counted at this time, or later */
};

/* Records in order from head to tail, each with a ref for every part. */
struct ucm_chain {
    struct ucm_record_ref *refs;
    size_t records, parts;
    int64_t used_at_ns;
};

/* Counts a use for the first `tiers` tiers, and gives each ref its level: never a lower one than
 * a record behind it has. Returns the tick. */
uint32_t ucm_history_use(const struct ucm_history *history, const struct ucm_chain *chain,
                         enum ucm_counting counting, size_t tiers);
/* The rank of a record's last use, if UCM_COUNT_ALL counted that; or else 0. */
int64_t ucm_history_requested_rank(const struct ucm_history *history, const ucm_id *key);
/* The chance in 255ths that a record is used again, as of its last use. */
uint8_t ucm_history_chance(const struct ucm_history *history, const ucm_id *key);
/* The lease in a tier that this record has to respect, if it is new there. */
int64_t ucm_history_lease_ns(const struct ucm_history *history, size_t tier, const ucm_id *key);
/* Chooses a tier's bonus or lease. `room` is as for ucm_bonus_tune. */
void ucm_history_tune(const struct ucm_history *history, size_t tier, uint32_t tick, int64_t now_ns,
                      uint64_t room);

#endif
