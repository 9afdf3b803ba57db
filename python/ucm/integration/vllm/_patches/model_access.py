"""Shows UCM a worker's model, as vLLM shows it to no connector.

The handshake is the one call that every rank gets once it has both its model and its connector.
The warm-up will not do: on a GPU, 0.35 makes the connector after it.
"""

import pkgutil
from collections.abc import Callable
from typing import Any

from ucm._hooks import run_before

_waiting: list[Callable[[Any], None]] = []


def show_at_handshake(vllm_config: Any, bind_model: Callable[[Any], None]) -> None:
    _waiting.append(bind_model)
    worker = pkgutil.resolve_name(vllm_config.parallel_config.worker_cls)
    run_before(worker, "get_kv_connector_handshake_metadata", _show_model)


def _show_model(worker: Any) -> None:
    while _waiting:
        _waiting.pop()(worker.get_model())
