"""Shows UCM a worker's model, as vLLM shows it to no connector.

The handshake is the one call that every rank gets once it has both its model and its connector.
The warm-up will not do: on a GPU, 0.35 makes the connector after it.
"""

import functools
import pkgutil
from collections.abc import Callable
from typing import Any

_waiting: list[Callable[[Any], None]] = []


def show_at_handshake(vllm_config: Any, bind_model: Callable[[Any], None]) -> None:
    _waiting.append(bind_model)
    worker = pkgutil.resolve_name(vllm_config.parallel_config.worker_cls)
    shake_hands = worker.get_kv_connector_handshake_metadata
    if hasattr(shake_hands, "_ucm_shows_model"):
        return

    @functools.wraps(shake_hands)
    def show_and_shake_hands(self: Any, *arguments: Any, **options: Any) -> Any:
        while _waiting:
            _waiting.pop()(self.get_model())
        return shake_hands(self, *arguments, **options)

    show_and_shake_hands._ucm_shows_model = True  # type: ignore[attr-defined]
    worker.get_kv_connector_handshake_metadata = show_and_shake_hands
