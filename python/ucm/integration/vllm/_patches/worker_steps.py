"""Tells of the step that a worker is executing, and of its sleep, as vLLM tells no connector."""

import functools
import importlib
import inspect
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ucm._errors import BadInputError

MODULE = "vllm.v1.worker.gpu_worker"  # the CPU's worker is a subclass


@dataclass
class _Step:
    scheduler_output: Any = None
    runner: Any = None


current = _Step()
sleepers: weakref.WeakSet[Any] = weakref.WeakSet()  # each has `before_sleep`


def wrap() -> None:
    worker = importlib.import_module(MODULE).Worker
    execute = worker.execute_model
    if hasattr(execute, "_ucm_is_hooked"):
        return
    if list(inspect.signature(execute).parameters)[:2] != ["self", "scheduler_output"]:
        raise BadInputError(
            "UCM does not know how this vLLM's workers take a step: use a version that it is "
            "tested on, or remove ucm_sparse_config"
        )

    @functools.wraps(execute)
    def notify_and_execute(self: Any, scheduler_output: Any, *more: Any, **named: Any) -> Any:
        current.scheduler_output, current.runner = scheduler_output, self.model_runner
        try:
            return execute(self, scheduler_output, *more, **named)
        finally:
            current.scheduler_output = current.runner = None

    notify_and_execute._ucm_is_hooked = True  # type: ignore[attr-defined]
    worker.execute_model = notify_and_execute
    for name in ("sleep", "discard"):
        if hasattr(worker, name):
            setattr(worker, name, _notifying_sleepers(getattr(worker, name)))


def _notifying_sleepers(unmap: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(unmap)
    def notify_and_unmap(*arguments: Any, **options: Any) -> Any:
        for sleeper in sleepers:
            sleeper.before_sleep()
        return unmap(*arguments, **options)

    return notify_and_unmap
