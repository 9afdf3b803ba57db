"""A request's own options, and the `kv_transfer_params` that a router relays from a prefiller.

They come straight from HTTP clients. What is not understood asks for nothing, and stores nothing.
"""

import math
from typing import Any

from ucm._prefix.scheduler.hand_off import HandOffRole, HandOffTicket
from ucm._prefix.scheduler.pins import Pinned
from ucm._prefix.scheduler.request import RequestOptions
from ucm.integration.vllm._engine.kv_hints import hints_of

_LOAD, _SAVE, _PIN, _BLEND = "ucm_load", "ucm_save", "ucm_pin", "blend"
_RETENTION, _OPERATOR = "ucm_retention", "ucm_operator"  # these come from the API server
_CHOICES = (_LOAD, _SAVE, _PIN, _BLEND, _RETENTION, _OPERATOR)
_MARK = b"checked"  # neither JSON nor gRPC's Struct has bytes, so no client can send it
_RELAYED = ("do_remote_prefill", "ucm_hand_off")


UNCACHED = RequestOptions(loads=False, saves=False)


def of_request(request: Any) -> object:
    """Routers replace a client's `kv_transfer_params`, but pass `vllm_xargs` on to both engines.
    So its options may stand in either, and a no in one of them wins."""
    params, sampling = request.kv_transfer_params, request.sampling_params
    more = (sampling.extra_args if sampling else request.pooling_params.extra_kwargs) or {}
    if (hints := hints_of(request)) and hints.invalidates_request:
        more = {**more, _SAVE: False}
    if more.keys().isdisjoint(_CHOICES):
        return params
    merged = {key: more[key] for key in _CHOICES if key in more}
    if merged.get(_PIN) == 1:  # vLLM turns a true in `vllm_xargs` into 1
        merged[_PIN] = True
    merged |= params if isinstance(params, dict) else {}
    return merged | {key: False for key in (_LOAD, _SAVE, _BLEND) if not _allows(more, key)}


def forbids_saving(params: object) -> bool:
    return not _allows(params, _SAVE)


def add_options(
    request: Any, *, opts_out: bool, is_operator: bool, retention_seconds: float
) -> None:
    more: dict[str, object] = {_SAVE: False} if opts_out else {}
    more |= {_OPERATOR: _MARK} if is_operator else {}
    more |= {_RETENTION: retention_seconds} if retention_seconds else {}
    if more and (sampling := request.sampling_params):
        sampling.extra_args = {**(sampling.extra_args or {}), **more}
    elif more and (pooling := request.pooling_params):
        pooling.extra_kwargs = {**(pooling.extra_kwargs or {}), **more}


def request_options(params: object, *, hands_off: bool = True) -> RequestOptions:
    """If another connector hands off, it brings a whole prompt, and a hit would displace that."""
    given = params if isinstance(params, dict) else {}
    loads = _allows(params, _LOAD) and (hands_off or not given.get("do_remote_prefill"))
    return RequestOptions(loads, _allows(params, _SAVE))


def pin_seconds(params: object) -> tuple[float | None, float | None]:
    """Of `ucm_pin`, where 0 releases the prompt's pin, and of the request layer's retention."""
    given = params if isinstance(params, dict) else {}
    return _seconds(given.get(_PIN)), _seconds(given.get(_RETENTION))


def is_operators(params: object) -> bool:
    return isinstance(params, dict) and params.get(_OPERATOR) == _MARK


def hand_off_role(params: object, kv_role: str, prompt_tokens: int) -> HandOffRole | None:
    """A role stands in for the params behind a proxy that sends none."""
    if kv_role == "kv_producer" or (kv_role == "kv_both" and _says(params, "do_remote_decode")):
        return HandOffRole(prompt_tokens, hands_off=True) if _allows(params, _SAVE) else None
    if ticket := _ticket(params):
        return HandOffRole(prompt_tokens, ticket=ticket)
    is_relayed = isinstance(params, dict) and not params.keys().isdisjoint(_RELAYED)
    return HandOffRole(prompt_tokens) if kv_role == "kv_consumer" and not is_relayed else None


def answer(
    params: object, ticket: HandOffTicket | None, pinned: Pinned, *, hands_off: bool = True
) -> dict[str, Any] | None:
    asks_to_pin = isinstance(params, dict) and _PIN in params
    ours: dict[str, Any] = {"ucm_pinned_tokens": pinned.tokens} if asks_to_pin else {}
    if pinned.tokens and pinned.seconds < math.inf:
        ours["ucm_pinned_seconds"] = pinned.seconds
    if not _says(params, "do_remote_decode"):
        return ours or None
    ours |= {key: False for key in (_LOAD, _SAVE) if not _allows(params, key)}  # for the decoder
    if hands_off:
        ours |= {"do_remote_decode": False, "do_remote_prefill": True}
        ours["ucm_hand_off"] = ticket._asdict() if ticket else None
    return ours or None


def allows_blend(params: object) -> bool:
    """Not in a hand-off, whose KV must be exact."""
    is_allowed = all(_allows(params, key) for key in (_BLEND, _LOAD, _SAVE))
    return is_allowed and not (_says(params, "do_remote_decode") or _ticket(params))


def _seconds(value: object) -> float | None:
    if not isinstance(value, int | float) or value is False or not value >= 0:
        return None
    return math.inf if value is True or value > 2**31 else value


def _allows(params: object, choice: str) -> bool:
    """`vllm_xargs` has no booleans, and gRPC no integers."""
    value = params.get(choice) if isinstance(params, dict) else None
    return value is None or str(value).lower() in ("true", "1", "1.0")


def _says(params: object, flag: str) -> bool:
    return isinstance(params, dict) and params.get(flag) is True


def _ticket(params: object) -> HandOffTicket | None:
    match params:
        case {"ucm_hand_off": {"cache": str(cache), "last_id": str(last_id), "tokens": tokens}}:
            # A router that relays by gRPC turns every number into a float.
            if isinstance(tokens, int | float) and 0 <= tokens < 2**31:
                return HandOffTicket(cache, int(tokens), last_id)
    return None
