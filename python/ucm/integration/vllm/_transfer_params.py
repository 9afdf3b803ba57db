"""A request's `kv_transfer_params`, which a router relays from a prefiller's answer to a decoder.

They come straight from HTTP clients, so whatever is not understood asks for nothing.
"""

from typing import Any

from ucm.integration.vllm._hand_off import Promise, Wish


def wish(params: object, kv_role: str, prompt_tokens: int) -> Wish | None:
    """A role stands in for the params behind a proxy that sends none."""
    if kv_role == "kv_producer" or (kv_role == "kv_both" and _says(params, "do_remote_decode")):
        return Wish(prompt_tokens, hands_off=True)
    if promise := _promise(params):
        return Wish(prompt_tokens, promise=promise)
    return Wish(prompt_tokens) if kv_role == "kv_consumer" and not params else None


def answer(params: object, promise: Promise | None) -> dict[str, Any] | None:
    if not _says(params, "do_remote_decode"):
        return None
    return {
        "do_remote_decode": False,
        "do_remote_prefill": True,
        "ucm_hand_off": promise._asdict() if promise else None,
    }


def allows_blend(params: object) -> bool:
    """Not in a hand-off, whose KV must be exact."""
    is_declined = isinstance(params, dict) and params.get("blend") is False
    return not (is_declined or _says(params, "do_remote_decode") or _promise(params))


def _says(params: object, flag: str) -> bool:
    return isinstance(params, dict) and params.get(flag) is True


def _promise(params: object) -> Promise | None:
    match params:
        case {"ucm_hand_off": {"cache": str(cache), "last_id": str(last_id), "tokens": tokens}}:
            # A router that relays by gRPC turns every number into a float.
            if isinstance(tokens, int | float) and 0 <= tokens < 2**31:
                return Promise(cache, int(tokens), last_id)
    return None
