"""The connectors, under the module name that configs give."""

import hashlib
import pickle
from typing import Any

from ucm.integration.vllm._engine.start_up import stopping_start_up

with stopping_start_up():  # these import vLLM's internals
    from ucm.integration.vllm._engine import interfaces

    interfaces.check_vllm()
    from ucm.integration.vllm._connector.connector import (
        UCMConnector,
        UCMDirectConnector,
        UCMLayerWiseConnector,
    )

    interfaces.check_connector(UCMConnector)

__all__ = ["RequestHasher", "UCMConnector", "UCMDirectConnector", "UCMLayerWiseConnector"]


class RequestHasher:
    """Upstream's hash of bytes or any picklable value, for programs that name their own blocks.

    The connector's ids do not come from it: it covers neither the weights nor a request's extras.
    """

    def __init__(self, vllm_config: Any, rank_id: int) -> None:
        model, ranks = vllm_config.model_config, vllm_config.parallel_config.tensor_parallel_size
        self._prefix = f"{model.model}:{ranks}:{model.dtype}:{rank_id}".encode()

    def __call__(self, input_data: Any) -> bytes:
        data = input_data if isinstance(input_data, bytes) else pickle.dumps(input_data, protocol=5)
        return hashlib.md5(self._prefix + data, usedforsecurity=False).digest()
