"""A request as vLLM reads it: its fields once validated, and the prompt that its template makes."""

import asyncio
import copy
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.completion.protocol import CompletionRequest

from ucm._errors import BadInputError

_SCALAR = bool | int | float | str | None


@dataclass(frozen=True)
class ParsedRequest:
    fields: dict[str, Any]  # without those that are at their defaults
    prompt: str | None  # of a chat. A template may add anything to it, such as the date


def _fields_of(body: dict[str, Any], request: Any) -> dict[str, Any]:
    """What was given counts as well as its effect, since vLLM moves values between fields."""
    defaults = {name: field.default for name, field in type(request).model_fields.items()}
    effective = {name: value for name, value in request if isinstance(value, _SCALAR)}

    def is_chosen(name: str, value: object) -> bool:
        return name not in defaults or value != defaults[name]

    fields = {name: value for name, value in effective.items() if is_chosen(name, value)}
    for name, value in body.items():
        if is_chosen(name, value) and (name not in fields or fields[name] != value):
            fields[name] = value
    return fields


def _without_tokenizing(online_renderer: Any) -> Any:
    """A copy that stops after the template. Tokens and media features would only cost time."""
    renderer = online_renderer.renderer

    async def render(conversations: Any, params: Any, *_: Any, **__: Any) -> Any:
        conversation, prompt = await renderer.render_messages_async(conversations[0], params)
        return [conversation], [prompt]

    ours = copy.copy(online_renderer)
    ours.renderer = copy.copy(renderer)
    ours.renderer.render_chat_async = render
    return ours


async def parse_request(
    raw: bytes, is_chat: bool, online_renderer: Any, decode: Callable[[list[int]], str]
) -> ParsedRequest:
    """Raises if vLLM would refuse the request. It fetches any media that the request links to."""
    kind = ChatCompletionRequest if is_chat else CompletionRequest
    request = kind.model_validate(json.loads(raw))  # its validators change what they are given
    prompt = None
    if is_chat:
        renderer = _without_tokenizing(online_renderer)
        outcome = await renderer.render_chat(request, skip_mm_cache=True)
        if not isinstance(outcome, tuple):
            raise BadInputError("vLLM refuses the request")
        _, (rendered,) = outcome
        if (prompt := rendered.get("prompt")) is None:  # Harmony and Mistral make only tokens
            prompt = await asyncio.to_thread(decode, rendered["prompt_token_ids"])
    return ParsedRequest(_fields_of(json.loads(raw), request), prompt)
