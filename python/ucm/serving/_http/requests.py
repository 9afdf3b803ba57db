"""What an OpenAI request asks, and so what its answer is stored under."""

import contextlib
import json
from typing import Any

from ucm._errors import BadInputError
from ucm.integration.vllm._serving.served_requests import ParsedRequest
from ucm.serving._question import Question

Body = dict[str, Any]

MAX_BODY_BYTES = 16 << 20
# Every other field is in the key, also one that is unknown today.
_NO_EFFECT = {"stream", "stream_options", "stream_interval", "request_id", "priority", "cache"}
_UNORDERED = ("logit_bias", "chat_template_kwargs", "mm_processor_kwargs", "vllm_xargs")
# A mistake in one of these must fail only its own request, and not those that share its answer.
_KINDS: dict[str, type] = {
    **dict.fromkeys(("stream_options", "vllm_xargs"), dict),
    **dict.fromkeys(("model", "request_id"), str),
    **dict.fromkeys(("priority", "stream_interval"), int),
    "stream": bool,
}
# These act on the engine, which a stored answer would not reach.
_FOR_THE_ENGINE = ("kv_transfer_params", "ec_transfer_params", "mm_payload", "ucm_pin")
# With these a reply acts on the world, or tells of the prompt's very tokens.
_EXACT_ONLY = (
    *("tools", "functions", "echo", "logprobs", "prompt_logprobs", "logprob_token_ids"),
    *("return_token_ids", "return_token_offsets", "return_prompt_text", "truncate_prompt_tokens"),
    "continue_final_message",
)


def _check_unicode(body: Body) -> None:
    """vLLM accepts half of a pair in some fields, and then fails with a 500."""
    for name, value in body.items():
        try:
            json.dumps([name, value], ensure_ascii=False).encode()
        except UnicodeEncodeError:
            raise BadInputError(
                f"the field {name!r:.60} has a lone surrogate: cut text only between characters"
            ) from None


def parse_body(raw: bytes, content_type: str) -> Body | None:
    """None for a body that is left to vLLM, which mostly refuses it."""
    is_json = content_type.partition(";")[0].strip().lower() == "application/json"
    if not is_json or len(raw) > MAX_BODY_BYTES:
        return None
    try:
        body = json.loads(raw)
    except (ValueError, RecursionError):
        return None
    if not isinstance(body, dict):
        return None
    with contextlib.suppress(RecursionError):
        _check_unicode(body)
    if body.get("stream_options") and not body.get("stream"):
        return None
    is_plain = all(isinstance(body.get(name), kind | None) for name, kind in _KINDS.items())
    return body if is_plain else None


def choices_of(body: Body) -> int:
    """Of a request that vLLM has accepted."""
    prompt, embeddings = body.get("prompt"), body.get("prompt_embeds")
    is_batch = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    prompts = len(prompt or ()) if is_batch else bool(prompt)
    prompts += len(embeddings) if isinstance(embeddings, list) else bool(embeddings)
    return int(body.get("n") or 1) * (1 if "messages" in body else prompts)


def _names_outside_media(value: object, name: str = "") -> bool:
    """What is behind a URL, or behind a client's own name for it, may change."""
    if isinstance(value, dict):
        return any(_names_outside_media(item, key) for key, item in value.items())
    if isinstance(value, list):
        return any(_names_outside_media(item, name) for item in value)
    is_link = isinstance(value, str) and name.endswith("url") and not value.startswith("data:")
    return is_link or (name == "uuid" and value is not None)


def _is_set(value: object) -> bool:
    return value is not None and value is not False and value != []  # logprobs may be 0


def _in_order(value: object) -> object:
    if isinstance(value, dict):
        return {
            name: item if name == "tools" else _in_order(item)
            for name, item in sorted(value.items())
            if item is not None
        }
    return list(map(_in_order, value)) if isinstance(value, list) else value


def _normalised(turn: Body) -> object:
    """Where a turn's spelling reaches the model, it is in the rendered prompt."""
    if isinstance(text := turn.get("content"), str):
        turn = {**turn, "content": [{"type": "text", "text": text}]}
    return _in_order(turn)


def _take_last_turn(fields: Body) -> str | None:
    """Removes the text that a similar hit may differ in, if there is one."""
    match fields["messages"]:
        case [*_, {"role": "user", "content": [{"type": "text", "text": str(text)} as part]}]:
            if any(turn.get("role") == "tool" or turn.get("tools") for turn in fields["messages"]):
                return None
            del part["text"]
            return text
    return None


def _around(prompt: str, text: str | None) -> list[str]:
    """The prompt without the question, or whole if the template has rewritten that."""
    question = text if text is None or text in prompt else text.strip()  # many templates trim it
    return prompt.rsplit(question, 1) if question else [prompt]


def namespace_of(body: Body) -> str | None:
    cache = body.get("cache")
    namespace = cache.get("namespace") if isinstance(cache, dict) else None
    if not isinstance(namespace, str | None):  # as numbers, 1.1 and 1.10 would be one
        raise BadInputError(f"cache.namespace is {namespace!r:.60}: give a string, in quotes")
    return namespace


def salt_of(body: Body) -> str | None:
    """vLLM refuses any other kind."""
    return salt if isinstance(salt := body.get("cache_salt"), str) else None


def is_cacheable(body: Body, is_chat: bool) -> bool:
    messages = body.get("messages") if is_chat else []
    if not isinstance(messages, list) or not all(isinstance(turn, dict) for turn in messages):
        return False
    if not {*body, *(body.get("vllm_xargs") or ())}.isdisjoint(_FOR_THE_ENGINE):
        return False
    try:
        return not _names_outside_media([turn.get("content") for turn in messages])
    except RecursionError:
        return False


def question_of(
    request: ParsedRequest, tenant: str, tag: bytes, model: bytes, namespace: str | None
) -> Question | None:
    """Of a request that `is_cacheable`. None if it is nested too deeply."""
    given, prompt = request.fields, request.prompt
    # Not sorted further down: the order of a schema's keys reaches the answer.
    fields = {name: given[name] for name in sorted(given) if name not in _NO_EFFECT}
    for name in _UNORDERED:
        if isinstance(fields.get(name), dict):
            fields[name] = dict(sorted(fields[name].items()))
    if _is_set(fields.get("prompt_logprobs")) or fields.get("echo"):
        fields["stream"] = bool(given.get("stream"))  # only a whole reply has the prompt's logprobs
    may_differ = not any(_is_set(fields.get(name)) for name in _EXACT_ONLY)
    text = None
    try:
        if prompt is not None:
            fields["messages"] = list(map(_normalised, fields["messages"]))
            text = _take_last_turn(fields) if may_differ else None
        elif may_differ and isinstance(fields.get("prompt"), str):
            text = fields.pop("prompt")
        rest = ["completion"] if prompt is None else ["chat", _around(prompt, text)]
        context = json.dumps([*rest, fields]).encode()
    except RecursionError:
        return None
    salt = json.dumps([given.get("cache_salt"), namespace]).encode()
    return Question(tenant, model + salt, context, text, tag=tag)
