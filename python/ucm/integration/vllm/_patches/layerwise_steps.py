"""Makes it safe to compute on a load before it is known to have worked.

vLLM's own recovery from such a load is not enough. It has put the blocks in its prefix cache by
then, where other requests find them; it keeps the output of steps that were scheduled meanwhile;
and its V2 runner does not go back to the failed token. So a request stays out of the prefix cache
until its step is back, and if its load failed it is preempted, as for a reset of that cache.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from vllm.v1.request import RequestStatus

from ucm._hooks import run_around
from ucm.integration.vllm._patches import step_ends


@dataclass(frozen=True)
class _Load:
    step: Any
    request: Any
    preemptions: int
    first_token: int
    block_ids: list[int]
    computed: int  # after the step


class LayerwiseSteps:
    def __init__(self, manager: Any, block_tokens: int, on_end: Callable[[str], None]) -> None:
        self.offered: str | None = None  # the request that vLLM is allocating blocks for
        self._block_tokens = block_tokens
        self._on_end = on_end
        self._loads: list[_Load] = []
        step_ends.watch(manager, self._after_step)
        run_around(manager.coordinator, "cache_blocks", self._cache_if_confirmed)

    def begin(self, step: Any, request: Any, first_block: int, block_ids: list[int]) -> None:
        computed = request.num_computed_tokens + step.num_scheduled_tokens[request.request_id]
        first_token = first_block * self._block_tokens
        self._loads.append(
            _Load(step, request, request.num_preemptions, first_token, block_ids, computed)
        )

    def is_unconfirmed(self, request: Any) -> bool:
        return bool(self._loads) and any(load.request is request for load in self._loads)

    def _cache_if_confirmed(self, cache: Any, request: Any, *more: Any, **options: Any) -> None:
        if request.request_id != self.offered and not self.is_unconfirmed(request):
            cache(request, *more, **options)

    def _after_step(self, scheduler: Any, step: Any, transfers: Any) -> None:
        ended = [load for load in self._loads if load.step is step]
        self._loads = [load for load in self._loads if load.step is not step]
        for load in ended:
            bad = (transfers.invalid_block_ids if transfers else set()).intersection(load.block_ids)
            if bad:
                transfers.invalid_block_ids -= bad
            self._commit(scheduler, load, bad)
            self._on_end(load.request.request_id)

    def _commit(self, scheduler: Any, load: _Load, bad: set[int]) -> None:
        request = load.request
        if request.status != RequestStatus.RUNNING or request.num_preemptions != load.preemptions:
            request.drop_stale_output |= bool(bad)
            return
        good_tokens = min(load.computed, request.num_tokens)
        if bad:
            good = next(index for index, block in enumerate(load.block_ids) if block in bad)
            good_tokens = load.first_token + good * self._block_tokens
        scheduler.kv_cache_manager.cache_blocks(request, good_tokens)
        if bad:
            step_ends.discard_output(scheduler, request)
