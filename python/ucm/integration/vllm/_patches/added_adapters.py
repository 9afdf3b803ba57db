"""Tells of the adapters that workers load ahead of any request, as vLLM tells no connector."""

import functools
import inspect
import weakref
from contextlib import AbstractContextManager, ExitStack
from typing import Any, Protocol

from vllm.v1.engine import core


class Watcher(Protocol):
    def adding(self, request: Any) -> AbstractContextManager[None]:
        """The workers read the adapter's files within it."""


_watchers: weakref.WeakSet[Watcher] = weakref.WeakSet()


def watch(watcher: Watcher) -> bool:
    """False if this vLLM adds adapters in a way that is not known."""
    engine: Any = getattr(core, "EngineCore", None)
    add_lora = getattr(engine, "add_lora", None)
    if not add_lora or list(inspect.signature(add_lora).parameters) != ["self", "lora_request"]:
        return False

    @functools.wraps(add_lora)  # vLLM decodes the argument by its annotation
    def add_watched(self: Any, lora_request: Any) -> Any:
        with ExitStack() as stack:
            for each in list(_watchers):
                stack.enter_context(each.adding(lora_request))
            return add_lora(self, lora_request)

    if not hasattr(engine, "_ucm_watches_adapters"):
        engine.add_lora, engine._ucm_watches_adapters = add_watched, True
    _watchers.add(watcher)
    return True
