"""Two hooks for UCM's middleware. The connector is made too late for either."""

import importlib
import sys
from collections.abc import Callable
from typing import Any

from ucm._hooks import run_before

_APP_MODULE = "vllm.entrypoints.launchers.app"


def before_configuring(prepare: Callable[[Any], None]) -> None:
    """Calls `prepare` with each engine's arguments. A process that has none is left alone."""
    arguments = getattr(sys.modules.get("vllm.engine.arg_utils"), "EngineArgs", None)
    if hasattr(arguments, "create_engine_config"):
        run_before(arguments, "create_engine_config", prepare)


def may_build_app() -> bool:
    return _APP_MODULE in sys.modules


def while_building_app(extend: Callable[[Any], None]) -> None:
    """Calls `extend` before vLLM adds its own middleware, which therefore runs first.

    An endpoint plug-in has the same place, but loads only if VLLM_PLUGINS names it.
    """
    run_before(importlib.import_module(_APP_MODULE), "attach_endpoint_plugins", extend)
