#include "store/write_throttle.h"

void ucm_write_throttle_begin_load(struct ucm_write_throttle *throttle)
{
    if (atomic_fetch_add(&throttle->loads, 1) == 0)
        atomic_store(&throttle->loading_since, ucm_now());
}

void ucm_write_throttle_end_load(struct ucm_write_throttle *throttle)
{
    atomic_fetch_sub(&throttle->loads, 1);
}

static bool is_loads_turn(struct ucm_write_throttle *throttle)
{
    int64_t loading_for = ucm_now() - atomic_load(&throttle->loading_since);
    return atomic_load(&throttle->loads) > 0 &&
           loading_for % (UCM_LOADS_TURN + UCM_SHARED_TURN) < UCM_LOADS_TURN;
}

void ucm_write_throttle_wait(struct ucm_write_throttle *throttle)
{
    int64_t deadline = ucm_now() + UCM_LOADS_TURN;
    while (is_loads_turn(throttle) && ucm_now() < deadline)
        ucm_sleep(UCM_MILLISECOND);
}
