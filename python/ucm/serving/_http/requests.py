"""What an OpenAI request asks, and so what its answer is stored under."""

import json
from typing import Any

from ucm.serving._question import Question

Body = dict[str, Any]

MAX_BODY_BYTES = 16 << 20
# Every other field is in the key, also one that is unknown today.
_NO_EFFECT = {"stream", "stream_options", "stream_interval", "request_id", "priority", "cache"}
# A mistake in one of these must fail only its own request, and not those that share its answer.
_KINDS: dict[str, type] = {
    **dict.fromkeys(("stream_options", "vllm_xargs"), dict),
    **dict.fromkeys(("model", "request_id"), str),
    **dict.fromkeys(("priority", "stream_interval"), int),
    "stream": bool,
}
_HAND_OFFS = ("kv_transfer_params", "ec_transfer_params", "mm_payload")
# With these a reply acts on the world, or tells of the prompt's very tokens.
_EXACT_ONLY = (
    *("tools", "functions", "echo", "logprobs", "prompt_logprobs", "logprob_token_ids"),
    *("return_token_ids", "return_token_offsets", "return_prompt_text", "truncate_prompt_tokens"),
    "continue_final_message",
)


def parse_body(raw: bytes, content_type: str) -> Body | None:
    """None for a body that is left to vLLM, which mostly refuses it."""
    is_json = content_type.partition(";")[0].strip().lower() == "application/json"
    if not is_json or len(raw) > MAX_BODY_BYTES:
        return None
    try:
        body = json.loads(raw)
    except (ValueError, RecursionError):
        return None
    if not isinstance(body, dict) or (body.get("stream_options") and not body.get("stream")):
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


def _take_last_turn(fields: Body) -> str | None:
    """Removes the text that a similar hit may differ in, if there is one."""
    match fields.get("messages"):
        case [*history, {"role": "user", "content": content} as last]:
            if any(turn.get("role") == "tool" or turn.get("tools") for turn in [*history, last]):
                return None
            match content:
                case str(text):
                    rest: object = None
                case [{"type": "text", "text": str(text), **more}]:
                    rest = [more]
                case _:
                    return None
            fields["messages"] = [*history, {**last, "content": rest}]
            return text
    return None


def question_of(body: Body, is_chat: bool, tenant: str, model: bytes) -> Question | None:
    """None if the answer cannot be cached."""
    messages = body.get("messages") if is_chat else []
    if not isinstance(messages, list) or not all(isinstance(turn, dict) for turn in messages):
        return None
    if any(name in level for level in (body, body.get("vllm_xargs") or {}) for name in _HAND_OFFS):
        return None
    # Only the top is sorted: the order of a schema's keys reaches the prompt and the answer.
    fields = {name: body[name] for name in sorted(body) if name not in _NO_EFFECT}
    if _is_set(fields.get("prompt_logprobs")) or fields.get("echo"):
        fields["stream"] = bool(body.get("stream"))  # only a whole reply has the prompt's logprobs
    text = None
    if not any(_is_set(fields.get(name)) for name in _EXACT_ONLY):
        if is_chat:
            text = _take_last_turn(fields)
        elif isinstance(fields.get("prompt"), str):
            text = fields.pop("prompt")
    try:
        if _names_outside_media([turn.get("content") for turn in messages]):
            return None
        context = json.dumps(["chat" if is_chat else "completion", fields]).encode()
        namespace = body["cache"].get("namespace") if isinstance(body.get("cache"), dict) else None
        salt = json.dumps([body.get("cache_salt"), namespace]).encode()
    except RecursionError:
        return None
    return Question(tenant, model + salt, context, text)
