/* NUMA and huge-page placement. Both are hints: on a host that refuses them, all still works. */
#ifndef UCM_BASE_PLACEMENT_H
#define UCM_BASE_PLACEMENT_H

#include <stddef.h>
#include <stdint.h>

/* Interleaves a mapping's future pages across the NUMA nodes, unless the user has set a policy.
 * Ranks on every node use the same records, and one node should not have to find all the memory. */
void ucm_interleave(void *memory, size_t bytes);

/* Backs the aligned part of a mapping of tmpfs with huge pages, keeping its contents. */
void ucm_make_huge(uint8_t *memory, size_t bytes);

#endif
