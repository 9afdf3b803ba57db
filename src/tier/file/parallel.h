/* A loop whose steps overlap, for calls that each wait for a round trip. */
#ifndef UCM_TIER_FILE_PARALLEL_H
#define UCM_TIER_FILE_PARALLEL_H

#include "base/thread_pool.h"

#include <stddef.h>

#define UCM_MAX_WIDTH 128

/* Calls `step` for each index below `count`, on the caller's thread and `width - 1` of `threads`,
 * which may be NULL. Steps begin in order, and none begins once one has returned false. */
void ucm_for_each(struct ucm_thread_pool *threads, size_t width, size_t count,
                  bool (*step)(void *state, size_t index), void *state);

#endif
