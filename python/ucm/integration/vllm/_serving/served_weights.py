"""Tells an API server whether its engines still have the weights that they started with."""

import asyncio
import secrets
from typing import Any

from ucm._hooks import run_around
from ucm._rate_limit import warn_limited
from ucm.integration.vllm._patches.weight_calls import EPOCH_CALL
from ucm.logger import init_logger

logger = init_logger(__name__)

_CALLS_THAT_REACH_WEIGHTS = {"collective_rpc", "sleep", "wake_up"}


class ServedWeights:
    """An engine answers only between steps. So it is asked only if a call may have reached the
    weights, which a server knows unless there are others."""

    def __init__(
        self, engine: Any, *, is_static: bool, has_connector: bool, timeout: float
    ) -> None:
        self._has_connector, self._timeout = has_connector, timeout
        self._has_peers = engine.vllm_config.parallel_config._api_process_count > 1
        self._epoch = b""
        self._calls = 0
        self._must_ask = has_connector and not is_static
        if not is_static:
            self._client = engine.engine_core
            run_around(self._client, "_call_utility_async", self._note_call)

    async def epoch(self) -> bytes | None:
        """Empty for those weights, and new after each change. None while in doubt."""
        if not self._must_ask:
            return self._epoch
        calls, call = self._calls, self._client._call_utility_async
        asks = [call(EPOCH_CALL, engine=each) for each in self._client.core_engines]
        try:
            # vLLM's client fails on the reply to a call that was cancelled.
            replies = await asyncio.wait_for(asyncio.shield(asyncio.gather(*asks)), self._timeout)
        except Exception as error:
            cause = type(error).__name__
            warn_limited(logger, "an answer is not cached: checking the weights gave %s", cause)
            return None
        epochs, may_change = zip(*replies, strict=True)
        if None in epochs or calls != self._calls:
            return None
        self._epoch = bytes.fromhex("".join(epochs))
        self._must_ask = self._has_peers or any(may_change)
        return self._epoch

    async def _note_call(self, call: Any, method: str, *arguments: Any, **options: Any) -> Any:
        if method in _CALLS_THAT_REACH_WEIGHTS and self._has_connector:
            self._must_ask = True
            self._calls += 1
        elif method == "collective_rpc":  # and nothing in the engine checks the weights
            self._epoch = secrets.token_bytes(16)
        return await call(method, *arguments, **options)
