"""The requests that `ucm warm` sends. Each asks for one token."""

import enum
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ucm._cli.documents import Document
from ucm._cli.terminal import CommandError

_CHAT, _COMPLETIONS = "/v1/chat/completions", "/v1/completions"
_RESPONSES, _MESSAGES = "/v1/responses", "/v1/messages"
# These shape only the answer, and could contradict a single token.
_OF_THE_ANSWER = (
    *("stream", "stream_options", "background", "n", "use_beam_search", "min_tokens"),
    *("max_tokens", "max_completion_tokens", "max_output_tokens"),
)
_SPACE = re.compile(r"\s*")


class Role(enum.StrEnum):
    PROMPT = "prompt"
    SYSTEM = "system"
    USER = "user"
    REQUEST = "request"


class WarmUp(NamedTuple):
    name: str
    route: str
    body: dict[str, Any]


def warm_ups(documents: Sequence[Document], role: Role) -> list[WarmUp]:
    if role is Role.REQUEST:
        return [_of_request(*each) for document in documents for each in _values(document)]
    return [_of_text(document, role) for document in documents]


def prompt_tokens(usage: Mapping[str, Any]) -> int:
    """Anthropic's `input_tokens` leaves out those that were read from a cache or written to it."""
    if "prompt_tokens" in usage:
        return int(usage["prompt_tokens"])
    cached = ("cache_read_input_tokens", "cache_creation_input_tokens")
    return int(usage["input_tokens"]) + sum(usage.get(name) or 0 for name in cached)


def _of_text(document: Document, role: Role) -> WarmUp:
    if role is Role.PROMPT:
        return WarmUp(document.name, _COMPLETIONS, {"prompt": document.text, "max_tokens": 1})
    # Many chat templates refuse a conversation that no user speaks in.
    rest = [{"role": "user", "content": "."}] if role is Role.SYSTEM else []
    messages = [{"role": role.value, "content": document.text}, *rest]
    return WarmUp(document.name, _CHAT, {"messages": messages, "max_tokens": 1})


def _values(document: Document) -> Iterator[tuple[str, object]]:
    """JSON values that follow one another, each named by its first line."""
    text, at, line = document.text, 0, 1
    while (space := _SPACE.match(text, at)) and space.end() < len(text):
        line += space[0].count("\n")
        try:
            value, at = json.JSONDecoder().raw_decode(text, space.end())
        except (ValueError, RecursionError) as error:
            raise CommandError(
                f"{document.name} is not JSON ({error}): give one request, or one on each line"
            ) from None
        yield f"{document.name}:{line}", value
        line += text.count("\n", space.end(), at)


def _route_of(value: dict[str, Any]) -> tuple[str, dict[str, Any]] | None:
    match value:
        case {"url": str(route), "body": dict(body)}:  # a line of OpenAI's batch files
            return (route, body) if route in (_CHAT, _COMPLETIONS, _RESPONSES, _MESSAGES) else None
        case {"messages": _, "system": _} | {"messages": _, "tools": [{"input_schema": _}, *_]}:
            return _MESSAGES, value
        case {"messages": _}:
            return _CHAT, value
        case {"input": _}:
            return _RESPONSES, value
        case {"prompt": _}:
            return _COMPLETIONS, value
    return None


def _of_request(name: str, value: object) -> WarmUp:
    if not (isinstance(value, dict) and (found := _route_of(value))):
        raise CommandError(
            f"{name} is no request: give a body with messages, input or prompt, or one as "
            f'{{"url": "{_MESSAGES}", "body": {{...}}}}'
        )
    route, body = found
    body = {key: item for key, item in body.items() if key not in _OF_THE_ANSWER}
    limit = "max_output_tokens" if route == _RESPONSES else "max_tokens"
    return WarmUp(name, route, body | {limit: 1})
