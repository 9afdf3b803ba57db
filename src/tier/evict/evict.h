/* The order in which Cache and Posix evict: lowest first, by a record's rank plus the tier's bonus
 * (bonus.h) for its level (history.h). */
#ifndef UCM_TIER_EVICT_EVICT_H
#define UCM_TIER_EVICT_EVICT_H

#include "base/util.h"

#define UCM_LEVELS 6 /* for 1 use, 2, up to 4, 8, 16, and more */

/* The least recently used chain goes first, from its tail: a prefix is usable only up to its first
 * gap, so losing the head would strand all that follows. A rank is a time, so that a file can keep
 * it as its mtime. A step of 100 ns is the finest that SMB stores. */
static inline int64_t ucm_rank(int64_t used_at_ns, uint64_t records_before)
{
    return used_at_ns - 100 * (int64_t)records_before;
}

/* What a quota knows a tenant by. 0 stands for none. */
static inline uint32_t ucm_owner_of(const ucm_id *tenant)
{
    uint32_t owner;
    memcpy(&owner, tenant, sizeof owner);
    return owner ? owner : !ucm_id_equal(tenant, &(ucm_id){{0}});
}

struct ucm_heap_node {
    int64_t order;
    uint32_t place;
};

/* A view of a min-heap of small integers. It holds no pointer in its arrays, so they can lie in
 * shared memory, and heaps that never hold the same item can share `nodes`. */
struct ucm_heap {
    uint32_t *count;
    uint32_t *items;
    struct ucm_heap_node *nodes; /* by item */
};

void ucm_heap_push(const struct ucm_heap *heap, uint32_t item, int64_t order);
void ucm_heap_remove(const struct ucm_heap *heap, uint32_t item);
/* For a heap of the `most` highest orders that it is offered. Returns the item that now has this
 * one, or -1. */
int64_t ucm_heap_keep_highest(const struct ucm_heap *heap, uint32_t most, int64_t order);
/* Empties the heap, and leaves its items in their array from the highest on. Returns how many. */
uint32_t ucm_heap_sort(const struct ucm_heap *heap);

/* For a heap that is not empty. */
static inline uint32_t ucm_heap_first(const struct ucm_heap *heap)
{
    return heap->items[0];
}

#endif
