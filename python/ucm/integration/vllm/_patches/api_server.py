"""Two hooks for the request layer. The connector is made too late for either."""

import importlib
import sys
from collections.abc import Callable
from typing import Any

from ucm._errors import BadInputError
from ucm.integration.vllm._patches.hooks import run_before

_APP_MODULE = "vllm.entrypoints.launchers.app"


def before_configuring(prepare: Callable[[Any], None]) -> None:
    """Calls `prepare` with each engine's arguments. A process that has none is left alone."""
    arguments = getattr(sys.modules.get("vllm.engine.arg_utils"), "EngineArgs", None)
    if hasattr(arguments, "create_engine_config"):
        run_before(arguments, "create_engine_config", prepare)


def while_building_app(extend: Callable[[Any], None]) -> None:
    """Calls `extend` before vLLM adds its own middleware, which therefore runs first.

    An endpoint plug-in has the same place, but loads only if VLLM_PLUGINS names it.
    """
    try:
        run_before(importlib.import_module(_APP_MODULE), "attach_endpoint_plugins", extend)
    except (ImportError, AttributeError):
        raise BadInputError("ucm_serving does not know this vLLM's server: remove it") from None
