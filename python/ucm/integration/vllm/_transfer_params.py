"""A request's `kv_transfer_params`: its own choices, and what a router relays from a prefiller.

They come straight from HTTP clients, so whatever is not understood asks for nothing.
"""

import math
from typing import Any, NamedTuple

from ucm.integration.vllm._hand_off import Promise, Wish

_LOAD, _SAVE, _PIN = "ucm_load", "ucm_save", "ucm_pin"


class Choices(NamedTuple):
    loads: bool
    saves: bool
    pin_seconds: float | None  # 0 releases the prompt's pin


UNCACHED = Choices(loads=False, saves=False, pin_seconds=None)


def choices(params: object, *, hands_off: bool) -> Choices:
    """If another connector hands off, it brings a whole prompt, and a hit would displace that."""
    given = params if isinstance(params, dict) else {}
    pin = given.get(_PIN)
    seconds = None
    if isinstance(pin, int | float) and pin is not False and pin >= 0:
        seconds = math.inf if pin is True or pin > 2**31 else pin
    saves = _saves(params)
    loads = given.get(_LOAD) is not False and (hands_off or not given.get("do_remote_prefill"))
    return Choices(loads, saves, seconds if saves else None)


def wish(params: object, kv_role: str, prompt_tokens: int) -> Wish | None:
    """A role stands in for the params behind a proxy that sends none."""
    if kv_role == "kv_producer" or (kv_role == "kv_both" and _says(params, "do_remote_decode")):
        return Wish(prompt_tokens, hands_off=True) if _saves(params) else None
    if promise := _promise(params):
        return Wish(prompt_tokens, promise=promise)
    relayed = params.keys() - {_LOAD, _SAVE, _PIN} if isinstance(params, dict) else params
    return Wish(prompt_tokens) if kv_role == "kv_consumer" and not relayed else None


def answer(
    params: object, promise: Promise | None, pinned_tokens: int, *, hands_off: bool
) -> dict[str, Any] | None:
    asks_to_pin = isinstance(params, dict) and _PIN in params
    pinned = {"ucm_pinned_tokens": pinned_tokens} if asks_to_pin else {}
    if not (hands_off and _says(params, "do_remote_decode")):
        return pinned or None
    return {
        **pinned,
        "do_remote_decode": False,
        "do_remote_prefill": True,
        "ucm_hand_off": promise._asdict() if promise else None,
    }


def allows_blend(params: object) -> bool:
    """Not in a hand-off, whose KV must be exact."""
    declining = ("blend", _LOAD, _SAVE)
    is_declined = isinstance(params, dict) and any(params.get(each) is False for each in declining)
    return not (is_declined or _says(params, "do_remote_decode") or _promise(params))


def _saves(params: object) -> bool:
    return not isinstance(params, dict) or params.get(_SAVE) is not False


def _says(params: object, flag: str) -> bool:
    return isinstance(params, dict) and params.get(flag) is True


def _promise(params: object) -> Promise | None:
    match params:
        case {"ucm_hand_off": {"cache": str(cache), "last_id": str(last_id), "tokens": tokens}}:
            # A router that relays by gRPC turns every number into a float.
            if isinstance(tokens, int | float) and 0 <= tokens < 2**31:
                return Promise(cache, int(tokens), last_id)
    return None
