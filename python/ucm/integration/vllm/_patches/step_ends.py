"""Lets UCM take back a step's output for a request, and keep KV out of vLLM's prefix cache."""

import time
from collections.abc import Callable
from typing import Any

from vllm.v1.request import RequestStatus

from ucm._errors import BadInputError
from ucm._hooks import parameters, run_around

# Gets the scheduler, the step and the connector's output, before the scheduler reads that.
StepCallback = Callable[[Any, Any, Any], None]


def wrap(scheduler_class: Any, manager: Any) -> bool:
    """False if this scheduler is not of a kind that is known."""
    update_takes = ["self", "scheduler_output", "model_runner_output"]
    if (
        parameters(scheduler_class, "update_from_output") != update_takes
        or "drop_stale_output" not in parameters(scheduler_class, "_preempt_request")
        or parameters(getattr(manager, "coordinator", None), "cache_blocks")[:1] != ["request"]
    ):
        return False
    run_around(scheduler_class, "update_from_output", _call_back)
    return True


def _call_back(update: Any, scheduler: Any, scheduler_output: Any, model_runner_output: Any) -> Any:
    for callback in getattr(scheduler.kv_cache_manager, "_ucm_step_callbacks", ()):
        callback(scheduler, scheduler_output, model_runner_output.kv_connector_output)
    return update(scheduler, scheduler_output, model_runner_output)


def watch(manager: Any, callback: StepCallback) -> None:
    manager._ucm_step_callbacks = [*getattr(manager, "_ucm_step_callbacks", ()), callback]


def discard_output(scheduler: Any, request: Any) -> None:
    """For a callback: drops the request's output of every step in flight, as a reset of the prefix
    cache would, and has it computed again."""
    if request.status != RequestStatus.RUNNING:
        request.drop_stale_output = True
        return
    scheduler.running.remove(request)
    scheduler._preempt_request(request, time.monotonic(), drop_stale_output=True)
    getattr(scheduler, "prev_step_scheduled_req_ids", set()).discard(request.request_id)


def watch_method(
    vllm_config: Any, manager: Any, exact_tokens: Callable[[Any], int], callback: StepCallback
) -> None:
    """For a sparse method, whose inexact KV it also keeps out of vLLM's prefix cache."""
    if not wrap(vllm_config.scheduler_config.get_scheduler_cls(), manager):
        raise BadInputError(
            "sparse methods need vLLM's own scheduler, and UCM outside any wrapper such as "
            "vLLM-Ascend's: change that, or remove ucm_sparse_config"
        )

    def cache_exact(cache: Any, request: Any, tokens: int, *more: Any, **options: Any) -> None:
        if limit := exact_tokens(request):
            cache(request, min(tokens, limit), *more, **options)

    watch(manager, callback)
    run_around(manager.coordinator, "cache_blocks", cache_exact)
