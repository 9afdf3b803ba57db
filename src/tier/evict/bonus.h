/* How much longer a tier keeps records for having been used often.
 *
 * No fixed bonus suits all traffic: in a small tier, conversations gain from a large one, while
 * sessions of a set length lose from any. So each tier counts how soon the records of each level
 * are used again, estimates its hits for a range of bonuses, and takes the best. Zero is plain LRU.
 *
 * Time is counted in ticks, one for each use of a record, so that idle hours do not count. It
 * starts as zeros. Processes share it with no lock, and any bytes in it are safe. */
#ifndef UCM_TIER_EVICT_BONUS_H
#define UCM_TIER_EVICT_BONUS_H

#include "tier/evict/evict.h"

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>

#define UCM_GAP_BINS 124 /* four for each doubling of a 32-bit gap */

struct ucm_bonus {
    _Atomic uint64_t unit_ns, tuned_at_ns, tick_ns;
    _Atomic uint32_t tuned_tick, period;
    _Atomic uint32_t uses[UCM_LEVELS];                  /* by the level that they led to */
    _Atomic uint32_t returns[UCM_LEVELS][UCM_GAP_BINS]; /* of those, by the gap to the next use */
};

/* What a tier evicts by, lowest first. It never falls as the level rises. */
int64_t ucm_bonus_add(const struct ucm_bonus *bonus, int64_t rank, unsigned level);

/* A count that a race loses does not matter, and a locked addition would double a lookup's cost. */
static inline void ucm_bonus_count(_Atomic uint32_t *count)
{
    atomic_store_explicit(count, atomic_load_explicit(count, memory_order_relaxed) + 1,
                          memory_order_relaxed);
}

static inline unsigned ucm_gap_bin(uint32_t ticks)
{
    if (ticks < 4)
        return ticks;
    unsigned shift = 29 - (unsigned)__builtin_clz(ticks);
    return 4 * shift + (ticks >> shift);
}

static inline double ucm_gap_bin_start(unsigned bin)
{
    return bin < 4 ? bin : (double)((uint64_t)(4 + bin % 4) << (bin / 4 - 1) % 32);
}

/* Takes a quarter off each, so that recent uses weigh more. */
void ucm_fade(_Atomic uint32_t *counts, size_t count);
/* The number of uses past which counts fade. */
uint64_t ucm_bonus_memory(const struct ucm_bonus *bonus);

/* The share of recent uses that would have hit with room for this many records. */
double ucm_bonus_hit_ratio(const struct ucm_bonus *bonus, double room);

bool ucm_bonus_is_due(struct ucm_bonus *bonus, uint32_t tick);
/* `room` is the number of records that the tier can hold; 0 if there is no telling, or no limit.
 * Returns the hit ratio that it expects. */
double ucm_bonus_tune(struct ucm_bonus *bonus, uint32_t tick, int64_t now_ns, uint64_t room);

#endif
