"""Upstream's name for a connector with Blend."""

from typing import Any

from ucm._errors import BadInputError
from ucm.integration.vllm._engine.start_up import stopping_start_up
from ucm.integration.vllm.ucm_connector import UCMConnector

__all__ = ["UCMBlendConnector"]


class UCMBlendConnector(UCMConnector):
    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any = None) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        with stopping_start_up():
            if not self._methods.blend:
                raise BadInputError(
                    "UCMBlendConnector needs ucm_sparse_config: {Blend: {separator: ...}}"
                )
