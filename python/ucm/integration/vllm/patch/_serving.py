"""Two seams for the request layer. The connector is made too late for either."""

import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any

from ucm._errors import BadInputError

_APP_MODULE = "vllm.entrypoints.launchers.app"


def before_configuring(prepare: Callable[[Any], None]) -> None:
    """Calls `prepare` with each engine's arguments. A process that has none is left alone."""
    arguments: Any = getattr(sys.modules.get("vllm.engine.arg_utils"), "EngineArgs", None)
    create: Any = getattr(arguments, "create_engine_config", None)
    if create is None or hasattr(create, "_ucm_prepares"):
        return

    @functools.wraps(create)
    def create_prepared(self: Any, *more: Any, **options: Any) -> Any:
        prepare(self)
        return create(self, *more, **options)

    create_prepared.__dict__["_ucm_prepares"] = True
    arguments.create_engine_config = create_prepared


def while_building_app(extend: Callable[[Any], None]) -> None:
    """Calls `extend` before vLLM adds its own middleware, which therefore runs first.

    An endpoint plug-in has the same place, but loads only if VLLM_PLUGINS names it.
    """
    try:
        module: Any = importlib.import_module(_APP_MODULE)
        attach = module.attach_endpoint_plugins
    except (ImportError, AttributeError):
        raise BadInputError("ucm_serving does not know this vLLM's server: remove it") from None
    if hasattr(attach, "_ucm_extends"):
        return

    @functools.wraps(attach)
    def attach_extended(app: Any, *more: Any, **options: Any) -> Any:
        extend(app)
        return attach(app, *more, **options)

    attach_extended.__dict__["_ucm_extends"] = True
    module.attach_endpoint_plugins = attach_extended
