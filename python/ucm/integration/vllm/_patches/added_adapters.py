"""Tells of the adapters that workers load ahead of any request, as vLLM tells no connector."""

import weakref
from contextlib import AbstractContextManager, ExitStack
from typing import Any, Protocol

from vllm.v1.engine import core

from ucm._hooks import parameters, run_around


class Watcher(Protocol):
    def adding(self, request: Any) -> AbstractContextManager[None]:
        """The workers read the adapter's files within it."""


_watchers: weakref.WeakSet[Watcher] = weakref.WeakSet()


def watch(watcher: Watcher) -> bool:
    """False if this vLLM adds adapters in a way that is not known."""
    engine: Any = getattr(core, "EngineCore", None)
    if parameters(engine, "add_lora") != ["self", "lora_request"]:
        return False
    run_around(engine, "add_lora", _add_watched)
    _watchers.add(watcher)
    return True


def _add_watched(add_lora: Any, engine: Any, lora_request: Any) -> Any:
    with ExitStack() as stack:
        for each in list(_watchers):
            stack.enter_context(each.adding(lora_request))
        return add_lora(engine, lora_request)
