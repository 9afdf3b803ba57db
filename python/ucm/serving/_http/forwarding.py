"""An HTTP request, as a job that vLLM's own routes answer."""

import asyncio
import json
from collections.abc import Callable, Hashable

from ucm.integration.vllm._serving.drafts import KEY as DRAFTS_KEY
from ucm.integration.vllm._serving.served_model import ServedModel
from ucm.serving._coalescing import JobResult
from ucm.serving._http import replies
from ucm.serving._http.asgi import (
    EVENTS,
    JSON,
    App,
    Chunk,
    Head,
    Message,
    compact,
    header,
    path_of,
    with_length,
)
from ucm.serving._http.requests import Body, choices_of
from ucm.serving._index import Hit
from ucm.serving._policy import Policy
from ucm.serving._question import Question

_SECONDS_TO_ABORT = 5


def vllms_priority(scope: Message, body: Body) -> int:
    """As vLLM reads it. The lower, the sooner."""
    try:
        return int(header(scope, "X-Vllm-Priority"))
    except ValueError:
        return int(body.get("priority") or 0)


class RefusalError(Exception):
    """vLLM's own error reply, or the rest of a stream that failed. Callers get it as it is."""

    def __init__(self, code: int, chunks: list[Chunk]) -> None:
        super().__init__(f"vLLM answered {code}")
        self.code, self.chunks = code, chunks


class _Exchange:
    """One call of vLLM's routes. It passes on a stream's events, but holds the end and errors."""

    def __init__(self, body: bytes, emit: Callable[[Chunk], None], hides_usage: bool) -> None:
        self._unread: bytes | None = body
        self._emit, self._hides_usage = emit, hides_usage
        self.hang_up = asyncio.Event()
        self.head = Head(500, [])
        self.code = 500
        self.parts: list[bytes] = []
        self.held: list[Chunk] = []

    async def receive(self) -> Message:
        if self._unread is not None:
            body, self._unread = self._unread, None
            return {"type": "http.request", "body": body}
        await self.hang_up.wait()
        return {"type": "http.disconnect"}

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.code = message["status"]
            self.head = Head(self.code, list(message["headers"]))
            self.held.append(self.head)
        elif (part := bytes(message.get("body", b""))) and not self.hang_up.is_set():
            self.parts.append(part)
            if self.head.is_stream:
                self._pass_on(part)

    def _pass_on(self, part: bytes) -> None:
        if replies.is_error(part):
            self.code = replies.error_code(part)
        if not (self._hides_usage and replies.is_usage(part)):
            self.held.append(part)
        elif self.held and isinstance(last := self.held[-1], bytes):
            self.held[-1] = replies.with_fingerprint(last, part)
            return
        may_be_last = part == replies.DONE or (self._hides_usage and replies.ends_a_choice(part))
        if self.code == 200 and not may_be_last:
            for chunk in self.held:
                self._emit(chunk)
            self.held.clear()


class Forwarding:
    def __init__(
        self,
        app: App,
        model: ServedModel,
        scope: Message,
        raw: bytes,
        body: Body,
        question: Question | None,
        policy: Policy,
        prompt: str | None,
    ) -> None:
        """`prompt` is what a chat's template made for the question's key."""
        self._app, self._model, self._scope, self._raw, self._body = app, model, scope, raw, body
        self._interruptions = model.interruptions
        self.question, self.policy, self._prompt = question, policy, prompt
        options, is_forced = body.get("stream_options") or {}, model.always_sends_usage
        self._is_stream = bool(body.get("stream"))
        self._wants_usage = is_forced or bool(options.get("include_usage"))
        self._wants_running_usage = is_forced or bool(options.get("continuous_usage_stats"))
        self._wants_running_usage &= self._wants_usage
        self.form: Hashable = (
            self._is_stream,
            self._wants_usage,
            self._wants_running_usage,
            vllms_priority(scope, body),
        )

    def replay(self, hit: Hit) -> list[Chunk]:
        reply = replies.revive(hit._reply)
        if not self._is_stream:
            return [Head(200, [(b"content-type", JSON)]), compact(reply)]
        events = replies.to_events(
            reply, with_usage=self._wants_usage, with_running_usage=self._wants_running_usage
        )
        return [Head(200, [(b"content-type", EVENTS + b"; charset=utf-8")]), *events]

    async def generate(self, drafts: list[int], emit: Callable[[Chunk], None]) -> JobResult[Chunk]:
        changes: Body = {}
        if self._body and drafts:
            changes["vllm_xargs"] = (self._body.get("vllm_xargs") or {}) | {DRAFTS_KEY: drafts}
        if self.question and self.policy.may_store and self._is_stream and not self._wants_usage:
            changes["stream_options"] = {"include_usage": True}  # a whole reply must have it
        raw = compact(self._body | changes) if changes else self._raw
        exchange = _Exchange(raw, emit, hides_usage="stream_options" in changes)
        await self._call(exchange, raw)
        whole = [] if exchange.head.is_stream else [b"".join(exchange.parts)]
        if exchange.code != 200:
            raise RefusalError(exchange.code, [*exchange.held, *whole])
        if self.policy.may_store and await self._has_another_prompt():
            return JobResult([*exchange.held, *whole], lambda: None)
        return JobResult([*exchange.held, *whole], lambda: self._get_answer(exchange))

    def may_retry(self, error: Exception) -> bool:
        is_passing = isinstance(error, RefusalError) and error.code in (500, 503)
        may_have_run_tools = path_of(self._scope) == "/v1/responses"
        return is_passing and not (self._model.is_dead or may_have_run_tools)

    async def _has_another_prompt(self) -> bool:
        """vLLM has rendered it after we did, and the date may have changed in between."""
        if self._prompt is None:
            return False
        parsed = await self._model.parse(self._raw, is_chat=True)
        return parsed is None or parsed.prompt != self._prompt

    async def _call(self, exchange: _Exchange, raw: bytes) -> None:
        """vLLM aborts a request when its client hangs up, but not when its route is cancelled."""
        scope = {
            **self._scope,
            "headers": with_length(self._scope["headers"], raw),
            # From 2.4 on, Starlette's streams do not listen for a hang-up.
            "asgi": {**self._scope["asgi"], "spec_version": "2.3"},
        }
        route = asyncio.ensure_future(self._app(scope, exchange.receive, exchange.send))
        try:
            await asyncio.shield(route)
        except asyncio.CancelledError:
            exchange.hang_up.set()
            await asyncio.wait([route], timeout=_SECONDS_TO_ABORT)
            route.cancel()
            raise

    def _get_answer(self, exchange: _Exchange) -> tuple[str, bytes] | None:
        whole = b"".join(exchange.parts)
        if self._model.interruptions != self._interruptions:
            return None
        if exchange.head.is_stream and not whole.endswith(replies.DONE):
            return None
        reply = replies.from_events(whole) if exchange.head.is_stream else json.loads(whole)
        return replies.get_answer(reply, choices_of(self._body))
