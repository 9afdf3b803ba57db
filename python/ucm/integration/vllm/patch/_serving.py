"""Two seams for the request layer. The connector is made too late for either."""

import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any

from ucm._errors import BadInputError

_APP_MODULE = "vllm.entrypoints.launchers.app"


def _run_before(owner: Any, name: str, hook: Callable[[Any], None]) -> None:
    """`hook` gets each call's first argument. What has a hook already is left alone."""
    original = getattr(owner, name)
    if hasattr(original, "_ucm_is_hooked"):
        return

    @functools.wraps(original)
    def hooked(first: Any, *more: Any, **options: Any) -> Any:
        hook(first)
        return original(first, *more, **options)

    hooked.__dict__["_ucm_is_hooked"] = True
    setattr(owner, name, hooked)


def before_configuring(prepare: Callable[[Any], None]) -> None:
    """Calls `prepare` with each engine's arguments. A process that has none is left alone."""
    arguments = getattr(sys.modules.get("vllm.engine.arg_utils"), "EngineArgs", None)
    if hasattr(arguments, "create_engine_config"):
        _run_before(arguments, "create_engine_config", prepare)


def while_building_app(extend: Callable[[Any], None]) -> None:
    """Calls `extend` before vLLM adds its own middleware, which therefore runs first.

    An endpoint plug-in has the same place, but loads only if VLLM_PLUGINS names it.
    """
    try:
        _run_before(importlib.import_module(_APP_MODULE), "attach_endpoint_plugins", extend)
    except (ImportError, AttributeError):
        raise BadInputError("ucm_serving does not know this vLLM's server: remove it") from None
