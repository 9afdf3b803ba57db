"""Carries an HTTP request's refusal to be stored to the engine.

Some of vLLM's routes, and its beam search, drop the fields that would carry it. So it follows the
request's task instead, and is put into whatever that task sends to the engine.
"""

import contextlib
import json
from contextvars import ContextVar
from typing import Any

from ucm.integration.vllm._engine.transfer_params import add_opt_out, forbids_saving
from ucm.integration.vllm._patches.hooks import run_around

is_opted_out = ContextVar("ucm_is_opted_out", default=False)


def opt_out(engine: Any) -> None:
    """For the rest of this task, and the tasks that it starts."""
    is_opted_out.set(True)
    if engine:
        run_around(type(engine.engine_core), "add_request_async", _add_request)


def _add_request(add: Any, client: Any, request: Any) -> Any:
    if is_opted_out.get():
        add_opt_out(request)
    return add(client, request)


class OptOuts:
    """ASGI middleware. The cache directives count only with the request layer."""

    def __init__(self, app: Any, *, has_request_layer: bool) -> None:
        self._app, self._has_request_layer = app, has_request_layer

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        is_opted_out.set(False)  # a connection's next request may inherit its context
        engine, parts = getattr(scope["app"].state, "engine_client", None), []
        controls = (value for name, value in scope.get("headers", ()) if name == b"cache-control")
        if self._has_request_layer and any(b"no-store" in each.lower() for each in controls):
            opt_out(engine)

        async def receive_and_check() -> Any:
            message = await receive()
            parts.append(message.get("body", b""))
            if not message.get("more_body"):
                if self._refuses(b"".join(parts)):
                    opt_out(engine)
                parts.clear()
            return message

        await self._app(scope, receive_and_check, send)

    def _refuses(self, raw: bytes) -> bool:
        body = None
        if b'"ucm_save"' in raw or (self._has_request_layer and b'"cache"' in raw):
            with contextlib.suppress(ValueError, RecursionError):
                body = json.loads(raw)
        if not isinstance(body, dict):
            return False
        cache = body.get("cache") if self._has_request_layer else None
        if cache is False or (isinstance(cache, dict) and cache.get("no-store")):
            return True
        return any(forbids_saving(body.get(key)) for key in ("vllm_xargs", "kv_transfer_params"))
