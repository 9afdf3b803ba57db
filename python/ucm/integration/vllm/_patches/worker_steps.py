"""Tells of the step that a worker is executing, and of its sleep, as vLLM tells no connector."""

import importlib
import weakref
from dataclasses import dataclass
from typing import Any

from ucm._errors import BadInputError
from ucm._hooks import parameters, run_around, run_before

MODULE = "vllm.v1.worker.gpu_worker"  # the CPU's worker is a subclass


@dataclass
class _Step:
    scheduler_output: Any = None
    runner: Any = None


current = _Step()
sleep_listeners: weakref.WeakSet[Any] = weakref.WeakSet()  # each has `before_sleep`


def wrap() -> None:
    worker = importlib.import_module(MODULE).Worker
    if parameters(worker, "execute_model")[:2] != ["self", "scheduler_output"]:
        raise BadInputError(
            "UCM does not know how this vLLM's workers take a step: use a version that it is "
            "tested on, or remove ucm_sparse_config"
        )
    run_around(worker, "execute_model", _during_step)
    for name in ("sleep", "discard"):
        if hasattr(worker, name):
            run_before(worker, name, _notify_of_sleep)


def _during_step(execute: Any, worker: Any, scheduler_output: Any, *more: Any, **named: Any) -> Any:
    current.scheduler_output, current.runner = scheduler_output, worker.model_runner
    try:
        return execute(worker, scheduler_output, *more, **named)
    finally:
        current.scheduler_output = current.runner = None


def _notify_of_sleep(_: Any) -> None:
    for listener in sleep_listeners:
        listener.before_sleep()
