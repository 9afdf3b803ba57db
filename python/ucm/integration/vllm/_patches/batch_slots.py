"""Has a request keep its place in the batch while it loads.

vLLM counts only running requests against --max-num-seqs. So when one place came free, every queued
hit would start to load, and all of them would then go before any later request, however urgent.
"""

from typing import Any

_LIMIT = "max_num_active_reqs"


class _LimitLessLoads:
    def __get__(self, scheduler: Any, _: Any = None) -> Any:
        if scheduler is None:
            return self
        manager = getattr(scheduler, "kv_cache_manager", None)
        return vars(scheduler)[_LIMIT] - len(getattr(manager, "_ucm_loading", ()))

    def __set__(self, scheduler: Any, limit: int) -> None:
        vars(scheduler)[_LIMIT] = limit


def reserve_for(loading: set[str], vllm_config: Any, manager: Any) -> None:
    """The caller keeps `loading` up to date, with the requests that wait for a load."""
    config = vllm_config.scheduler_config
    # With that flag, the operator has asked for loads beyond the batch.
    if manager is not None and not getattr(config, "max_num_inflight_kv_loads", None):
        manager._ucm_loading = loading
        setattr(config.get_scheduler_cls(), _LIMIT, _LimitLessLoads())
