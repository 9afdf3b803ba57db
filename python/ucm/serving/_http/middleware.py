"""Routes what generates through the queue, and chat and completions through the answer cache."""

import asyncio
import contextlib
import math
import uuid
from http import HTTPStatus
from typing import Any

from ucm._errors import BadInputError, StoreError
from ucm._settings.serving import MAX_SECONDS, ServingSettings
from ucm.integration.vllm._serving.caller import Caller
from ucm.integration.vllm._serving.served_model import ServedModel
from ucm.logger import init_logger
from ucm.serving._answers import Answers
from ucm.serving._http import requests
from ucm.serving._http.asgi import (
    App,
    Message,
    Receive,
    Send,
    header,
    header_values,
    path_of,
    read_body,
)
from ucm.serving._http.callers import caller_now, tenant_of
from ucm.serving._http.forwarding import Forwarding, RefusalError, vllms_priority
from ucm.serving._http.responder import Responder
from ucm.serving._http.retention import retention_seconds
from ucm.serving._manager import CacheRequestManager
from ucm.serving._policy import parse_cache_control, policy_of
from ucm.serving._processor import CacheOutputProcessor
from ucm.serving._requests import (
    NotCachedError,
    Priority,
    QueueFullError,
    RequestCancelledError,
    RequestTimeoutError,
)

logger = init_logger(__name__)

_CHAT, _COMPLETIONS = "/v1/chat/completions", "/v1/completions"
_RESPONSES, _MESSAGES = "/v1/responses", "/v1/messages"
_QUEUED = {_CHAT, _COMPLETIONS, _RESPONSES, _MESSAGES, f"{_CHAT}/batch"}
_ANSWERS = "/v1/ucm/answers"  # under /v1, which vLLM's API key guards
# A whole reply that was aborted after a tool call still says `tool_calls`.
_MAY_ABORT = {"/pause", "/sleep", "/abort_requests"}
_STATUS_OF = {
    BadInputError: HTTPStatus.BAD_REQUEST,
    QueueFullError: HTTPStatus.TOO_MANY_REQUESTS,
    RequestTimeoutError: HTTPStatus.GATEWAY_TIMEOUT,
    NotCachedError: HTTPStatus.GATEWAY_TIMEOUT,
    RequestCancelledError: HTTPStatus.SERVICE_UNAVAILABLE,
    StoreError: HTTPStatus.SERVICE_UNAVAILABLE,
}


def _priority(scope: Message, body: requests.Body, caller: Caller) -> Priority:
    vllms = vllms_priority(scope, body)
    name = header(scope, "X-UCM-Priority").strip()
    name = name or ("high" if vllms < 0 else "low" if vllms else "normal")
    if name.upper() not in Priority.__members__:
        raise BadInputError(f"X-UCM-Priority is {name!r:.60}: give low, normal, high or urgent")
    highest = caller.max_priority(requests.salt_of(body))
    return min(Priority[name.upper()], Priority[highest.upper()])


def _timeout(scope: Message) -> float | None:
    if not (text := header(scope, "X-UCM-Timeout")):
        return None
    seconds = math.nan
    with contextlib.suppress(ValueError):
        seconds = float(text)
    if not 0 < seconds < MAX_SECONDS:
        raise BadInputError(f"X-UCM-Timeout is {text!r:.60}: give a number of seconds above 0")
    return seconds


def _directives(scope: Message, body: requests.Body, caller: Caller) -> dict[str, object]:
    """The body's `cache` is what LiteLLM's clients send."""
    in_body = body.get("cache")
    if not isinstance(in_body, dict):
        in_body = dict.fromkeys(("no-cache", "no-store"), in_body is False)
    in_header = parse_cache_control(",".join(header_values(scope, "Cache-Control")))
    return in_body | in_header | ({"no-store": True} if caller.is_opted_out else {})


def _is_route(scope: Message, path: str) -> bool:
    """No API key guards these paths, so they count only where vLLM has them."""
    return any(getattr(route, "path", None) == path for route in scope["app"].routes)


async def _hang_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


class Middleware:
    """It goes inside vLLM's check of the API key."""

    def __init__(self, app: App, settings: ServingSettings) -> None:
        self._app, self._settings = app, settings
        self._manager = CacheRequestManager(settings, CacheOutputProcessor())

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._live(scope, receive, send)
        method, path = scope.get("method"), path_of(scope)
        if not self._manager.is_running:
            return await self._app(scope, receive, send)
        if method == "POST" and path in _QUEUED:
            responder = Responder(send, names_events=path in (_RESPONSES, _MESSAGES))
            return await self._serve(scope, receive, responder, path)
        if method == "DELETE" and f"{path}/".startswith(f"{_ANSWERS}/"):
            entry_id = None if path == _ANSWERS else path.removeprefix(f"{_ANSWERS}/")
            return await self._delete(scope, Responder(send), entry_id)
        if method == "POST" and path in _MAY_ABORT and _is_route(scope, path):
            self._model.interruptions += 1
        return await self._app(scope, receive, send)

    async def _live(self, scope: Message, receive: Receive, send: Send) -> None:
        try:
            if model := await asyncio.to_thread(ServedModel.of_app, scope["app"], self._settings):
                self._model, self._answers = model, Answers(self._settings, model)
                self._manager._start(self._answers, model.max_running, model.publish_metrics)
                logger.info("The request layer is on")
        except Exception as error:  # uvicorn would take it to mean that there is no start-up
            logger.error("UCM cannot start: %s", error, exc_info=not isinstance(error, StoreError))
            await receive()
            return await send({"type": "lifespan.startup.failed", "message": str(error)})
        try:
            return await self._app(scope, receive, send)
        finally:
            await self._manager._stop()

    async def _delete(self, scope: Message, responder: Responder, entry_id: str | None) -> None:
        try:
            if (tenant := tenant_of(scope, self._settings.tenant_header)) is None:
                raise BadInputError(f"name the tenant in one {self._settings.tenant_header} header")
            deleted = await self._answers.delete(tenant, entry_id, _timeout(scope))
        except (StoreError, RequestTimeoutError) as error:
            return await responder.fail(_STATUS_OF[type(error)], str(error))
        if entry_id and not deleted:
            return await responder.fail(HTTPStatus.NOT_FOUND, "this tenant has no such answer")
        return await responder.json({"deleted": deleted})

    async def _serve(
        self, scope: Message, receive: Receive, responder: Responder, path: str
    ) -> None:
        if (raw := await read_body(receive)) is None:
            return
        answering = asyncio.create_task(self._answer(scope, raw, responder, path))
        hang_up = asyncio.create_task(_hang_up(receive))
        try:
            await asyncio.wait([answering, hang_up], return_when=asyncio.FIRST_COMPLETED)
        finally:
            hang_up.cancel()
            answering.cancel()
        await asyncio.wait([answering])
        if not answering.cancelled():
            answering.result()

    async def _answer(self, scope: Message, raw: bytes, responder: Responder, path: str) -> None:
        try:
            body = requests.parse_body(raw, header(scope, "Content-Type"))
            caller = caller_now()
            caller.retention_seconds = retention_seconds(body or {})
            job = await self._job(scope, raw, body, path, caller)
            collector = await self._manager._submit(
                job, _priority(scope, body or {}, caller), _timeout(scope)
            )
            name = header(scope, "X-Request-Id") or (body or {}).get("request_id")
            reply_id = f"{'chatcmpl' if path == _CHAT else 'cmpl'}-{name or uuid.uuid4().hex}"
            with contextlib.closing(collector):
                await responder.relay(collector, reply_id)
        except RefusalError as error:
            await responder.send_chunks(error.chunks)
        except tuple(_STATUS_OF) as error:
            await responder.fail(_STATUS_OF[type(error)], str(error))

    async def _job(
        self, scope: Message, raw: bytes, body: requests.Body | None, path: str, caller: Caller
    ) -> Forwarding:
        fields: dict[str, Any] = body or {}
        temperature, seed = fields.get("temperature"), fields.get("seed")
        policy = policy_of(
            self._settings,
            _directives(scope, fields, caller),
            is_greedy=(self._model.temperature if temperature is None else temperature) == 0,
            is_seeded=isinstance(seed, int) and seed != -1,  # vLLM reads -1 as none
        )
        question, prompt, is_chat = None, None, path == _CHAT
        tenant, namespace = (
            tenant_of(scope, self._settings.tenant_header),
            requests.namespace_of(fields),
        )
        is_wanted = policy.may_reuse or policy.may_store or policy.may_draft
        is_wanted &= path in (_CHAT, _COMPLETIONS)
        if body and tenant is not None and is_wanted and requests.is_cacheable(body, is_chat):
            model = await self._model.identity_of_name(body.get("model"))
            if model and (parsed := await self._model.parse(raw, is_chat)):
                tag = caller.tag(requests.salt_of(body))
                question = requests.question_of(parsed, tenant, tag, model, namespace)
                prompt = parsed.prompt
        return Forwarding(self._app, self._model, scope, raw, fields, question, policy, prompt)
