"""Tells who sent each request, on every route, with or without the request layer."""

import contextlib
import hmac
import json
import secrets
from collections.abc import Collection
from http import HTTPStatus

from ucm._operator_key import OPERATOR_KEY_HEADER
from ucm._rate_limit import warn_limited
from ucm._settings.config import ConnectorConfig
from ucm.integration.vllm._engine.transfer_params import forbids_saving
from ucm.integration.vllm._serving.caller import Caller, current
from ucm.logger import init_logger
from ucm.serving._http.asgi import App, Message, Receive, Send, header, header_values
from ucm.serving._http.responder import Responder

logger = init_logger(__name__)

_NO_CREDENTIALS = "\r"


def caller_now() -> Caller:
    """For what runs inside `Callers`."""
    caller = current.get()
    assert caller
    return caller


def tenant_of(scope: Message, tenant_header: str | None) -> str | None:
    """None if a gateway should have named one and did not."""
    credentials = header(scope, "Authorization")
    is_bearer = credentials.lower().startswith("bearer ")
    key = credentials[7:] if is_bearer else _NO_CREDENTIALS + credentials
    if not tenant_header:
        return key
    named = header_values(scope, tenant_header)
    return f"{key}\n{named[0]}" if len(named) == 1 and named[0] else None


def _as_typed(value: str) -> str:
    """A header is read as Latin-1, but most clients send UTF-8."""
    with contextlib.suppress(UnicodeError):
        return value.encode("latin-1").decode()
    return value


class Callers:
    """ASGI middleware. Tenants and cache directives count only with the request layer."""

    def __init__(
        self, app: App, config: ConnectorConfig, api_keys: Collection[str], operator_key: str | None
    ) -> None:
        self._app, self._layer, self._clients = app, config.serving, config.clients
        self._has_one_key, self._operator_key = len(api_keys) == 1, operator_key

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        caller, parts = self._caller(scope), []
        if scope["type"] == "http" and (key := header(scope, OPERATOR_KEY_HEADER)):
            if refusal := self._check(key):
                return await Responder(send).fail(HTTPStatus.FORBIDDEN, refusal)
            caller.is_operator = True
        caller.follow(getattr(scope["app"].state, "engine_client", None))

        async def receive_and_check() -> Message:
            message = await receive()
            parts.append(message.get("body", b""))
            if not message.get("more_body"):
                caller.is_opted_out |= self._refuses(b"".join(parts))
                parts.clear()
            return message

        return await self._app(scope, receive_and_check, send)

    def _check(self, key: str) -> str | None:
        if not self._operator_key:
            return "this server has no operator's key: set operator_key_file or UCM_OPERATOR_KEY"
        is_right = hmac.compare_digest(key.encode(), self._operator_key.encode())
        return None if is_right else f"{OPERATOR_KEY_HEADER} is not this server's operator's key"

    def _caller(self, scope: Message) -> Caller:
        caller = Caller(clients=self._clients)
        if not self._layer:
            return caller
        controls = header_values(scope, "Cache-Control")
        caller.is_opted_out = any("no-store" in each.lower() for each in controls)
        tenant = tenant_of(scope, name := self._layer.tenant_header)
        if tenant is None:  # it shares no answers, and so no KV, not even in vLLM's own cache
            caller.tenant, caller.is_opted_out = secrets.token_hex(16), True
            if scope.get("method") == "POST" and scope["path"].startswith("/v1"):
                warn_limited(logger, "a request is not cached: it needs one %s header", name)
        elif name:
            caller.tenant, caller.name = tenant, _as_typed(header(scope, name))
        elif not self._has_one_key and tenant != _NO_CREDENTIALS:
            caller.tenant = tenant
        return caller

    def _refuses(self, raw: bytes) -> bool:
        body = None
        if b'"ucm_save"' in raw or (self._layer and b'"cache"' in raw):
            with contextlib.suppress(ValueError, RecursionError):
                body = json.loads(raw)
        if not isinstance(body, dict):
            return False
        cache = body.get("cache") if self._layer else None
        if cache is False or (isinstance(cache, dict) and cache.get("no-store")):
            return True
        return any(forbids_saving(body.get(key)) for key in ("vllm_xargs", "kv_transfer_params"))
