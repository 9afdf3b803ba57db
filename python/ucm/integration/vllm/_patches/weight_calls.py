"""Tells of the calls after which an engine's weights may differ."""

import weakref
from collections.abc import Callable, Iterator
from typing import Any

import vllm.envs
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor.abstract import Executor

from ucm._errors import BadInputError
from ucm._hooks import run_around, run_before
from ucm._weights import fingerprints
from ucm._weights.updates import WeightUpdates

EPOCH_CALL = "ucm_weights_epoch"  # an API server may call any method of the engine core by name

_executors: list["weakref.ref[Any]"] = []  # the executor that has just collected its handshakes


def prepare() -> None:
    """For a connector that is being made. vLLM shows it neither the engine nor its executor."""
    run_before(Executor, "get_kv_connector_handshake_metadata", _note_executor)
    before_call = _notifying(WeightUpdates.before_unknown_call)
    run_before(EngineCore, "collective_rpc", lambda core: before_call(core.model_executor))
    run_before(Executor, "sleep", _notifying(WeightUpdates.before_sleep))
    run_before(Executor, "wake_up", _notifying(WeightUpdates.after_wake_or_reset))
    setattr(EngineCore, EPOCH_CALL, _epoch_of)
    if hasattr(Executor, "discard"):
        run_before(Executor, "discard", _notifying(WeightUpdates.before_sleep))


def watch(epoch: Callable[[bool], bytes | None]) -> WeightUpdates:
    """At the handshake. `epoch` names the weights, and is told whether the engine is idle."""
    executor = _executors.pop()() if _executors else None
    if executor is None:
        raise BadInputError(
            "with this executor UCM cannot see whether the weights change: if they never do in a "
            "running server, set static_weights"
        )
    is_in_callers_process = not vllm.envs.VLLM_ENABLE_V1_MULTIPROCESSING
    call_workers = executor.collective_rpc
    updates = WeightUpdates(
        lambda whole: list(call_workers(_fingerprint, args=(whole,))),
        is_exposed=is_in_callers_process,
    )
    executor._ucm_weight_updates, executor._ucm_epoch = updates, epoch
    return updates


def watch_resets(manager: Any, on_reset: Callable[[bool], None]) -> None:
    """`on_reset` is told whether vLLM's own prefix cache is empty now."""

    def reset_and_notify(reset: Any, *arguments: Any, **options: Any) -> Any:
        is_empty = reset(*arguments, **options)
        on_reset(bool(is_empty))
        return is_empty

    run_around(manager, "reset_prefix_cache", reset_and_notify)


def _models_of(worker: Any) -> Iterator[Any]:
    yield worker.get_model()
    if hasattr(worker, "get_draft_model") and (draft := worker.get_draft_model()) is not None:
        yield draft


def _fingerprint(worker: Any, whole: bool) -> fingerprints.Fingerprint:
    return fingerprints.take(_models_of(worker), whole)


def _epoch_of(core: Any) -> tuple[str | None, bool]:
    """Also tells whether it could change with no further call."""
    executor, updates = core.model_executor, core.model_executor._ucm_weight_updates
    if executor.is_sleeping and updates.may_have_changed:
        return None, True  # they cannot be read now
    epoch = executor._ucm_epoch(not core.scheduler.has_unfinished_requests())
    return None if epoch is None else epoch.hex(), updates.may_have_changed


def _note_executor(executor: Any) -> None:
    _executors[:] = [weakref.ref(executor)]


def _notifying(event: Callable[[WeightUpdates], None]) -> Callable[[Any], None]:
    def notify(executor: Any) -> None:
        if updates := getattr(executor, "_ucm_weight_updates", None):
            event(updates)

    return notify
