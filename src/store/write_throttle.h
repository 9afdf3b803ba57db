/* Loads go before writes to lower tiers, since a request waits for a load. Writes keep a share of
 * the time, so that loads which hang, or never pause, cannot fill Cache with dirty records. */
#ifndef UCM_STORE_WRITE_THROTTLE_H
#define UCM_STORE_WRITE_THROTTLE_H

#include "base/clock.h"

#include <stdatomic.h>

#define UCM_LOADS_TURN (200 * UCM_MILLISECOND)
#define UCM_SHARED_TURN (50 * UCM_MILLISECOND)

struct ucm_write_throttle {
    atomic_uint loads;
    _Atomic int64_t loading_since;
};

void ucm_write_throttle_begin_load(struct ucm_write_throttle *throttle);
void ucm_write_throttle_end_load(struct ucm_write_throttle *throttle);
/* Returns when a write may start: after UCM_LOADS_TURN at most. */
void ucm_write_throttle_wait(struct ucm_write_throttle *throttle);

#endif
