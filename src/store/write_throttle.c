#include "store/write_throttle.h"

void ucm_precedence_begin_load(struct ucm_precedence *precedence)
{
    if (atomic_fetch_add(&precedence->loads, 1) == 0)
        atomic_store(&precedence->loading_since, ucm_now());
}

void ucm_precedence_end_load(struct ucm_precedence *precedence)
{
    atomic_fetch_sub(&precedence->loads, 1);
}

static bool is_loads_turn(struct ucm_precedence *precedence)
{
    int64_t loading_for = ucm_now() - atomic_load(&precedence->loading_since);
    return atomic_load(&precedence->loads) > 0 &&
           loading_for % (UCM_LOADS_TURN + UCM_SHARED_TURN) < UCM_LOADS_TURN;
}

void ucm_precedence_give_way(struct ucm_precedence *precedence)
{
    int64_t deadline = ucm_now() + UCM_LOADS_TURN;
    while (is_loads_turn(precedence) && ucm_now() < deadline)
        ucm_sleep(UCM_MILLISECOND);
}
