"""What SGLang's page keys do not tell of a chain: its tenant, and the request that it is for."""

import threading
import time
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

_MAX_KEYS = 1 << 17
_SECOND = 10**9
_REQUEST_NS = 60 * _SECOND  # from a request's lookup, through the queue, to its last save


class _Root(NamedTuple):
    tenant: bytes
    since_ns: int


def _trim(table: OrderedDict[str, Any]) -> None:
    while len(table) > _MAX_KEYS:
        table.popitem(last=False)


class Tenants:
    """By a chain's first key, which covers its salt."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._roots: OrderedDict[str, _Root] = OrderedDict()
        self._erased: dict[bytes, int] = {}

    def note(self, first_key: str, tenant: bytes) -> None:
        with self._lock:
            self._roots.setdefault(first_key, _Root(tenant, time.time_ns()))
            self._roots.move_to_end(first_key)
            _trim(self._roots)

    def note_erasures(self, erasures: Mapping[bytes, int]) -> None:
        with self._lock:
            self._erased |= erasures

    def clear(self) -> None:
        with self._lock:
            self._roots.clear()

    def of(self, first_key: str) -> bytes | None:
        """None if it is unknown, or if SGLang may still hold KV from before its erasure."""
        with self._lock:
            root = self._roots.get(first_key)
            return (
                root.tenant if root and root.since_ns > self._erased.get(root.tenant, 0) else None
            )


class UseTimes:
    """Gives all calls for one request the same time, so that its chain is evicted tail first."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._times: OrderedDict[str, int] = OrderedDict()

    def find(self, *keys: str) -> int | None:
        with self._lock:
            times = [self._times.get(key, 0) for key in keys]
        return next((at for at in times if 0 <= time.time_ns() - at < _REQUEST_NS), None)

    def note(self, keys: Sequence[str], used_at_ns: int | None) -> int:
        """A new time is a whole second, so that ranks which share records count one use."""
        used_at_ns = used_at_ns or time.time_ns() // _SECOND * _SECOND
        with self._lock:
            for key in keys:
                self._times[key] = used_at_ns
                self._times.move_to_end(key)
            _trim(self._times)
        return used_at_ns
