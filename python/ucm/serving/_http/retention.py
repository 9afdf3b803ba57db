"""How long a body asks for its prompt to stay cached, in OpenAI's words or in Anthropic's."""

from collections.abc import Iterator

from ucm.serving._http.requests import Body

_OPENAI = {"24h": 86400}  # `in_memory` is its default, which any prompt gets
_ANTHROPIC = {"5m": 300, "1h": 3600}


def _blocks(value: object) -> list[Body]:
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []


def _places(body: Body) -> Iterator[Body]:
    """Not within a tool's schema or arguments, where the same name may mean anything."""
    yield body
    yield from _blocks(body.get("tools"))
    yield from _blocks(body.get("system"))
    for turn in _blocks(body.get("messages")):
        yield turn
        for block in _blocks(turn.get("content")):
            yield block
            yield from _blocks(block.get("content"))  # of a tool's result


def retention_seconds(body: Body) -> int:
    """The longest that it asks for. What is not understood asks for nothing."""
    seconds = _OPENAI.get(str(body.get("prompt_cache_retention")), 0)
    for place in _places(body):
        match place.get("cache_control"):
            case {"type": "ephemeral", **rest}:
                seconds = max(seconds, _ANTHROPIC.get(str(rest.get("ttl") or "5m"), 0))
    return seconds
