"""The little of ASGI that the middleware needs."""

import json
from collections.abc import Awaitable, Callable, MutableMapping
from dataclasses import dataclass
from typing import Any

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Message, Receive, Send], Awaitable[None]]
Headers = list[tuple[bytes, bytes]]

JSON, EVENTS = b"application/json", b"text/event-stream"


@dataclass(frozen=True)
class Head:
    status: int
    headers: Headers

    @property
    def is_stream(self) -> bool:
        return dict(self.headers).get(b"content-type", b"").startswith(EVENTS)


Chunk = Head | bytes  # one head, and then a whole body or single events


def path_of(scope: Message) -> str:
    return str(scope["path"]).removeprefix(scope.get("root_path", ""))


def header_values(scope: Message, name: str) -> list[str]:
    wanted = name.lower().encode()
    return [value.decode("latin-1") for key, value in scope["headers"] if key == wanted]


def header(scope: Message, name: str) -> str:
    """The first, which is the one that vLLM reads."""
    return next(iter(header_values(scope, name)), "")


def with_length(headers: Headers, body: bytes) -> Headers:
    others = [pair for pair in headers if pair[0] != b"content-length"]
    return [*others, (b"content-length", b"%d" % len(body))]


def compact(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


async def read_body(receive: Receive) -> bytes | None:
    """None if the client has gone."""
    parts = []
    while (message := await receive())["type"] == "http.request":
        parts.append(message.get("body", b""))
        if not message.get("more_body"):
            return b"".join(parts)
    return None


async def send_whole(send: Send, head: Head, body: bytes) -> None:
    headers = with_length(head.headers, body)
    await send({"type": "http.response.start", "status": head.status, "headers": headers})
    await send({"type": "http.response.body", "body": body})
