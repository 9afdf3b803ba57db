"""An answer is stored as a whole reply, whichever form it came in, and replayed in either."""

import json
import re
import time
from collections.abc import Iterable, Iterator
from typing import Any

from ucm.serving._http.asgi import compact

Reply = dict[str, Any]

DONE = b"data: [DONE]\n\n"
_DATA = b"data: "
_ID = re.compile(rb'^((?:data: )?\{"id":)"(?:[^"\\]|\\.)*"', re.MULTILINE)
_COMPLETE = {"stop", "length", "tool_calls"}
# Each event adds to these. Of any other, the last value counts.
_GROWING = {"text", "content", "reasoning", "reasoning_content", "arguments", "token_ids"}
_GROWING |= {"tokens", "token_logprobs", "top_logprobs", "text_offset"}
_OF_EVERY_EVENT = ("id", "object", "created", "model", "system_fingerprint")


def event(value: object) -> bytes:
    return _DATA + compact(value) + b"\n\n"


def with_id(chunk: bytes, reply_id: str) -> bytes:
    return _ID.sub(lambda found: found[1] + compact(reply_id), chunk)


def is_error(chunk: bytes) -> bool:
    return chunk.startswith(_DATA + b'{"error"')


def is_usage(chunk: bytes) -> bool:
    return b'"choices":[]' in chunk  # within a string, the quotes would be escaped


def ends_a_choice(chunk: bytes) -> bool:
    return b'"finish_reason":"' in chunk


def with_fingerprint(chunk: bytes, usage: bytes) -> bytes:
    """vLLM puts it in its last event, which is another once it is asked for usage."""
    fingerprint = json.loads(usage.removeprefix(_DATA)).get("system_fingerprint")
    if fingerprint is None:
        return chunk
    return event(json.loads(chunk.removeprefix(_DATA)) | {"system_fingerprint": fingerprint})


def error_code(chunk: bytes) -> int:
    return int(json.loads(chunk.removeprefix(_DATA))["error"]["code"])


def _add(whole: Reply, part: Reply) -> None:
    for name, value in part.items():
        if name in ("choices", "tool_calls") and value:
            numbered = whole[name] = whole.get(name) or {}
            for item in value:
                _add(numbered.setdefault(item["index"], {}), item)
        elif value is None or (name in ("choices", "tool_calls") and name in whole):
            whole.setdefault(name, None)
        elif isinstance(value, dict) and name in ("delta", "function", "logprobs"):
            whole[name] = whole.get(name) or {}
            _add(whole[name], value)
        elif name in _GROWING and whole.get(name):
            whole[name] += value
        else:
            whole[name] = value


def _in_order(numbered: dict[int, Reply] | None) -> list[Reply]:
    return [item for _, item in sorted((numbered or {}).items())]


def from_events(stream: bytes) -> Reply:
    reply: Reply = {}
    for line in stream.split(b"\n"):
        if line.startswith(_DATA + b"{"):
            _add(reply, json.loads(line.removeprefix(_DATA)))
    reply["object"] = reply["object"].removesuffix(".chunk")
    reply["choices"] = _in_order(reply["choices"])
    for choice in reply["choices"]:
        if (message := choice.pop("delta", None)) is not None:
            choice["message"] = message
            if calls := _in_order(message.pop("tool_calls", None)):
                message["content"] = message.get("content") or None
                message["tool_calls"] = [_without(call, "index") for call in calls]
    return reply


def _without(fields: Reply, *names: str) -> Reply:
    return {name: value for name, value in fields.items() if name not in names}


def get_answer(reply: Reply, wanted_choices: int) -> tuple[str, bytes] | None:
    """A stream says nothing of a choice that was aborted before its first token."""
    choices = reply["choices"]
    if sum(choice.get("finish_reason") in _COMPLETE for choice in choices) != wanted_choices:
        return None
    message = choices[0].get("message") or {}
    parts = (choices[0].get("text"), message.get("reasoning"), message.get("content"))
    return "".join(filter(None, parts)), compact(_without(reply, "id", "created", "metrics"))


def revive(stored: bytes) -> Reply:
    return {"id": "", "created": int(time.time()), **json.loads(stored)}


def _streamed(choice: Reply) -> Iterable[Reply]:
    if "message" not in choice:
        return [choice]
    delta = {name: value for name, value in choice["message"].items() if value}
    if calls := delta.get("tool_calls"):
        delta["tool_calls"] = [{"index": index, **call} for index, call in enumerate(calls)]
    opening = {"role": delta.pop("role", "assistant"), "content": ""}
    unfinished = {"index": choice["index"], "logprobs": None, "finish_reason": None}
    return [{**unfinished, "delta": opening}, {**_without(choice, "message"), "delta": delta}]


def to_events(reply: Reply, *, with_usage: bool, with_running_usage: bool) -> Iterator[bytes]:
    frame = {name: reply[name] for name in _OF_EVERY_EVENT if reply.get(name) is not None}
    if frame["object"] == "chat.completion":
        frame["object"] += ".chunk"
    usage = {"usage": reply.get("usage")}
    rest = _without(reply, *_OF_EVERY_EVENT, "choices", "usage")
    once = {name: value for name, value in rest.items() if value is not None}
    for choice in reply["choices"]:
        for part in _streamed(choice):
            yield event(
                {**frame, "choices": [part], **once, **(usage if with_running_usage else {})}
            )
            once = {}
    if with_usage:
        yield event({**frame, "choices": [], **usage})
    yield DONE
