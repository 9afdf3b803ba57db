#include "tier/evict/reuse.h"

#include "base/util.h"
#include "tier/evict/bonus.h"

#define LENGTHS 5 /* under 4 records, 8, 16, 32, and more */
#define MEMORY (1 << 18)
_Static_assert(1 + UCM_LEVELS * LENGTHS <= UCM_REUSE_CLASSES, "too few classes");

/* A conversation of short turns goes on more often than one that brings a long document. And a
 * prompt's last record is often cut where no later prompt ends. */
unsigned ucm_reuse_class(unsigned level, size_t fresh, bool is_last)
{
    if (level == 0 && is_last)
        return 0;
    unsigned length = 0;
    while (length < LENGTHS - 1 && fresh >= 4U << length)
        length++;
    return 1 + level * LENGTHS + length;
}

uint8_t ucm_reuse_count(struct ucm_reuse *reuse, unsigned class)
{
    uint64_t uses = atomic_load_explicit(&reuse->uses[class], memory_order_relaxed);
    uint64_t returns = atomic_load_explicit(&reuse->returns[class], memory_order_relaxed);
    ucm_bonus_count(&reuse->uses[class]);
    if (uses > MEMORY) {
        ucm_fade(reuse->uses, UCM_REUSE_CLASSES);
        ucm_fade(reuse->returns, UCM_REUSE_CLASSES);
    }
    return (uint8_t)(UINT8_MAX * ucm_min(returns, uses) / (uses + 1));
}
