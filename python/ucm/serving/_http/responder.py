"""Sends one client its reply."""

from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from ucm.serving._collector import CacheRequestOutputCollector
from ucm.serving._http import replies
from ucm.serving._http.asgi import JSON, Chunk, Head, Headers, Send, compact, send_whole


def _cache_headers(metrics: Mapping[str, Any]) -> Headers:
    is_hit = metrics["cache_hit"]
    values = {
        "x-ucm-cache": metrics["cache"],
        "x-ucm-cache-id": metrics["entry_id"],
        "x-ucm-cache-similarity": f"{metrics['similarity']:.4f}" if is_hit else None,
        "x-ucm-cache-veto": metrics["veto"],
        "x-ucm-drafts": None if is_hit else metrics["similar_answers_count"] or None,
        "age": int(metrics["age"]) if is_hit else None,
    }
    return [
        (name.encode(), str(each).encode()) for name, each in values.items() if each is not None
    ]


class Responder:
    def __init__(self, send: Send, *, names_events: bool = False) -> None:
        """Anthropic's streams name their events, as do those of OpenAI's Responses."""
        self._send, self._names_events = send, names_events
        self._head: Head | None = None
        self._more_headers: Headers = []
        self._own_id: str | None = None

    async def relay(self, collector: CacheRequestOutputCollector[Chunk], reply_id: str) -> None:
        """`reply_id` replaces that of a reply which was made for another request."""
        while True:
            outputs = await collector.get()
            if self._head is None:
                metrics = collector.metrics
                self._more_headers = _cache_headers(metrics)
                self._own_id = None if metrics["cache"] in ("miss", "bypass") else reply_id
            await self.send_chunks(outputs.chunks, is_last=outputs.finished)
            if outputs.finished:
                return

    async def json(self, value: object, status: int = 200) -> None:
        headers = [(b"content-type", JSON)]
        if status == HTTPStatus.TOO_MANY_REQUESTS:
            headers.append((b"retry-after", b"1"))
        await send_whole(self._send, Head(status, headers), compact(value))

    async def fail(self, status: HTTPStatus, message: str) -> None:
        """In the form of vLLM's errors."""
        kind = status.phrase.replace(" ", "") + "Error"
        error = {"error": {"message": message, "type": kind, "param": None, "code": status.value}}
        named = {"type": "error", **error}
        if self._head is None:
            await self.json(named if self._names_events else error, status.value)
        elif self._names_events:
            await self.send_chunks([b"event: error\n" + replies.event(named)])
        else:
            await self.send_chunks([replies.event(error), replies.DONE])

    async def send_chunks(self, chunks: list[Chunk], is_last: bool = True) -> None:
        if chunks and isinstance(head := chunks[0], Head):
            self._head = head = Head(head.status, [*head.headers, *self._more_headers])
            if not head.is_stream:
                return await send_whole(self._send, head, self._body(chunks))
            start = {"status": head.status, "headers": head.headers}
            await self._send({"type": "http.response.start", **start})
        body = {"body": self._body(chunks), "more_body": not is_last}
        return await self._send({"type": "http.response.body", **body})

    def _body(self, chunks: list[Chunk]) -> bytes:
        body = b"".join(chunk for chunk in chunks if isinstance(chunk, bytes))
        return replies.with_id(body, self._own_id) if self._own_id else body
