"""Reads a request's `kv_hints`, by the rules of the `cpu.*` actions of vLLM's own offloading.

An action that is not understood asks for nothing.
"""

import math
from dataclasses import dataclass, field
from typing import Any

_DEFAULT_SECONDS = 300
_MAX_LEASE_CHARACTERS = 256
_MAX_ACTIONS = 64


@dataclass
class Hints:
    message_id: str
    retains: dict[str, float] = field(default_factory=dict)  # seconds, by lease
    releases: dict[str, bool] = field(default_factory=dict)  # whether it is invalidated too
    invalidates_request: bool = False


def hints_of(request: Any) -> Hints | None:
    envelope = request.kv_hints
    if envelope is None or envelope.protocol_version != "0.1":
        return None
    hints, seen = Hints(envelope.message_id), set()
    for action in envelope.actions[:_MAX_ACTIONS]:
        kind, payload = action.action_type, action.payload
        is_known = kind in ("cpu.retain", "cpu.release", "cpu.invalidate")
        if not is_known or action.action_version.split(".")[0] != "1" or action.action_id in seen:
            continue
        seen.add(action.action_id)
        lease, invalidates = payload.get("lease_id"), kind == "cpu.invalidate"
        if invalidates and "scope" in payload:
            hints.invalidates_request |= payload["scope"] == "request" and "lease_id" not in payload
            continue
        if lease is None and not invalidates:
            lease = request.session_id
        if not isinstance(lease, str) or not 0 < len(lease) <= _MAX_LEASE_CHARACTERS:
            continue
        if kind != "cpu.retain":
            hints.retains.pop(lease, None)
            hints.releases[lease] = invalidates or hints.releases.get(lease, False)
            continue
        seconds = _DEFAULT_SECONDS if payload.get("ttl_s") is None else payload["ttl_s"]
        if type(seconds) in (int, float) and 0 < seconds < math.inf:
            hints.retains[lease] = max(min(seconds, 2**31), hints.retains.get(lease, 0))
    return hints
