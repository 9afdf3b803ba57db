/* How likely a record is to be used again, which is what a write budget is spent by.
 *
 * Uses are sorted into classes, and each class counts how many were followed by another. It starts
 * as zeros. Processes share it with no lock, and any bytes in it are safe. */
#ifndef UCM_TIER_EVICT_REUSE_H
#define UCM_TIER_EVICT_REUSE_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define UCM_REUSE_CLASSES 32

struct ucm_reuse {
    _Atomic uint32_t uses[UCM_REUSE_CLASSES], returns[UCM_REUSE_CLASSES];
};

/* For a record of this level, in a chain that ends in `fresh` records of level 0. */
unsigned ucm_reuse_class(unsigned level, size_t fresh, bool is_last);
/* Counts a use, and returns its chance of another in 255ths. */
uint8_t ucm_reuse_count(struct ucm_reuse *reuse, unsigned class);

#endif
