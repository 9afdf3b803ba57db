"""Fetches an idle engine's metrics for a scrape, since vLLM carries them only with steps."""

import asyncio
from typing import Any

from ucm._rate_limit import warn_limited
from ucm._settings.config import ConnectorConfig
from ucm.integration.vllm._connector import connector_stats
from ucm.logger import init_logger

logger = init_logger(__name__)

_WAIT_SECONDS = 0.5  # an engine in a long step answers late, and then has nothing to add


class IdleMetrics:
    """ASGI middleware."""

    def __init__(self, app: Any, *, config: ConnectorConfig) -> None:
        self._app, self._config = app, config
        self._fetch: asyncio.Task[None] | None = None

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if scope.get("path", "").rstrip("/").endswith("/metrics"):
            engine = getattr(scope["app"].state, "engine_client", None)
            if engine and getattr(engine, "log_stats", False) and not engine.errored:
                if not self._fetch or self._fetch.done():
                    self._fetch = asyncio.create_task(self._publish(engine))
                await asyncio.wait([self._fetch], timeout=_WAIT_SECONDS)  # which cancels nothing
        await self._app(scope, receive, send)

    async def _publish(self, engine: Any) -> None:
        exporter = connector_stats.exporter_for(engine.vllm_config, self._config)
        client = engine.engine_core
        call = client._call_utility_async
        asks = [call(connector_stats.IDLE_CALL, engine=each) for each in client.core_engines]
        for reply in asyncio.as_completed(asks):
            try:
                for worker_id, readings in (await reply).items():
                    exporter.publish(worker_id, readings)
            except Exception as error:
                warn_limited(logger, "an idle engine's metrics may be stale: %s", error)
