"""Records as objects in Mooncake Store.

They move by its ranged calls. Those end only when the transfer has, whereas `batch_get_into` gives
up after 60 s and leaves bytes to land later, in memory that may hold another record by then.
"""

import ctypes
import errno
import importlib.util
import itertools
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from ucm._bridge.backend import Backend, Kind, ThreadSpec, Transfer
from ucm._bridge.mooncake_client import INSTALL, client_for
from ucm._bridge.settings import MooncakeOptions
from ucm._errors import BadInputError

_FULL, _INVALID, _INVALID_REPLICA, _NOT_READY, _ABSENT, _EXISTS = -200, -600, -702, -703, -704, -705
_ERRORS = {
    _FULL: errno.ENOSPC,
    _NOT_READY: errno.ENOENT,
    _ABSENT: errno.ENOENT,
    _EXISTS: errno.EBUSY,
    -900: errno.ECOMM,
    -901: errno.ETIMEDOUT,
}
# TCP takes any memory, and would open what is registered to every peer. The other protocols need
# it registered, which pins its pages; but the store maps and unmaps its memory as it goes.
_DIRECT_PROTOCOLS = {"tcp"}
_MAX_RUNS = 256  # in one call: TCP refuses more than 2,048 at once for one peer
# Mooncake awaits a transfer in sleeps of 10 us, which take half a core unless they may run late.
_PR_SET_TIMERSLACK, _SLACK_NS = 29, ctypes.c_ulong(400_000)
_prctl = ctypes.PyDLL(None).prctl
_EVICTION_SECONDS = 0.2
_OTHER_WRITER_SECONDS = 2.0

_Call = Callable[[list[Transfer]], list[int]]


def _name(key: bytes) -> str:
    return f"ucm-v1/{key.hex()}"


def _names(transfers: list[Transfer]) -> list[str]:
    return [_name(each.key) for each in transfers]


def _result(code: int) -> int:
    return code if code >= 0 else -_ERRORS.get(code, errno.EIO)


def _ranges(transfers: list[Transfer]) -> tuple[list[Any], ...]:
    return (
        _names(transfers),
        [each.addresses for each in transfers],
        [each.sizes for each in transfers],
        [list(itertools.accumulate(each.sizes[:-1], initial=each.offset)) for each in transfers],
    )


def _in_calls(call: _Call, transfers: list[Transfer]) -> list[int]:
    """In as few as `_MAX_RUNS` allows."""
    _prctl(_PR_SET_TIMERSLACK, _SLACK_NS)
    groups: list[list[Transfer]] = []
    room = 0
    for transfer in transfers:
        if len(transfer.sizes) > room:
            groups.append([])
            room = _MAX_RUNS
        groups[-1].append(transfer)
        room -= len(transfer.sizes)
    return [code for group in groups for code in call(group)]


class _Batch:
    """Transfers, and Mooncake's latest code for each."""

    def __init__(self, transfers: list[Transfer]) -> None:
        self._transfers = transfers
        self.codes = [0] * len(transfers)

    def step(self, call: _Call, *codes: int) -> None:
        """Calls it once for those that have one of the codes."""
        if chosen := [index for index, code in enumerate(self.codes) if code in codes]:
            outcomes = call([self._transfers[index] for index in chosen])
            for index, code in zip(chosen, outcomes, strict=True):
                self.codes[index] = code

    def retry(self, call: _Call, code: int, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        self.step(call, code)
        while code in self.codes and time.monotonic() < deadline:
            time.sleep(0.01)
            self.step(call, code)


class Mooncake(Backend):
    name = "Mooncake"
    threads = (
        ThreadSpec(Kind.CONNECT | Kind.LOOKUP | Kind.REMOVE, 32),
        *[ThreadSpec(Kind.READ, 8)] * 2,
        *[ThreadSpec(Kind.WRITE, 8)] * 2,
    )

    def __init__(self, options: MooncakeOptions, connects: bool) -> None:
        if not importlib.util.find_spec("mooncake"):
            raise BadInputError(f"store_pipeline has Mooncake, which is missing: {INSTALL}")
        self.identity = f"Mooncake {options.master_server_address}"
        self._is_direct = options.protocol in _DIRECT_PROTOCOLS
        self._client = client_for(options)
        self._connects = connects

    def connect(self) -> None:
        if self._connects:
            self._client.connect()

    def lookup(self, keys: list[bytes]) -> list[bool]:
        with self._client.calling() as store:
            codes = store.batch_is_exist(list(map(_name, keys)))
        if min(codes) < 0:
            raise OSError(f"a lookup gave Mooncake's error {min(codes)}")
        return [code == 1 for code in codes]

    def read(self, transfers: list[Transfer]) -> list[int]:
        batch = _Batch(transfers)
        with self._client.calling() as store:
            try:
                batch.step(lambda some: store.batch_get_session_start(_names(some)), 0)
                batch.step(lambda some: self._get(store, some), 0)
            finally:
                store.batch_get_session_end(_names(transfers))
            # It is too short, or on a disk, or another thread has ended its session.
            batch.step(lambda some: _get_whole(store, some), _INVALID, _INVALID_REPLICA)
        return list(map(_result, batch.codes))

    def write(self, transfers: list[Transfer]) -> list[int]:
        batch = _Batch(transfers)
        if replaced := [each.key for each in transfers if each.replace]:
            self.remove(replaced)  # a put keeps the old value
        with self._client.calling() as store:
            batch.step(lambda some: self._put(store, some), 0)
            batch.retry(lambda some: self._put(store, some), _FULL, _EVICTION_SECONDS)
            # A key that is taken may yet come to nothing: its writer may have been killed.
            batch.retry(lambda some: _completions(store, some), _EXISTS, _OTHER_WRITER_SECONDS)
        return list(map(_result, batch.codes))

    def remove(self, keys: list[bytes]) -> list[int]:
        with self._client.calling() as store:
            # Every lookup leases its records. One who still reads them checks their sums.
            codes = store.batch_remove(list(map(_name, keys)), force=True)
        return [0 if code in (_ABSENT, _NOT_READY) else _result(code) for code in codes]

    @contextmanager
    def _reachable(self, transfers: list[Transfer]) -> Iterator[list[Transfer]]:
        """Each itself if Mooncake can reach its memory, or else a stand-in in the local buffer."""
        with ExitStack() as leases:

            def staged(transfer: Transfer) -> Transfer:
                try:
                    lease = self._client.buffers.acquire(transfer.size, block=False)
                except RuntimeError as error:
                    raise OSError(f"{error}: raise local_buffer_size") from None
                leases.callback(lease.release)
                return replace(transfer, addresses=[lease.ptr], sizes=[transfer.size])

            yield [
                each if self._is_direct and len(each.sizes) <= _MAX_RUNS else staged(each)
                for each in transfers
            ]

    def _get(self, store: Any, transfers: list[Transfer]) -> list[int]:
        with self._reachable(transfers) as targets:
            get = store.batch_get_into_multi_buffer_ranges
            codes = _in_calls(lambda some: get(*_ranges(some)), targets)
            for transfer, target, code in zip(transfers, targets, codes, strict=True):
                if target is not transfer:
                    transfer.scatter(target.addresses[0], code)
        return codes

    def _put(self, store: Any, transfers: list[Transfer]) -> list[int]:
        with self._reachable(transfers) as sources:
            for transfer, source in zip(transfers, sources, strict=True):
                if source is not transfer:
                    transfer.gather(source.addresses[0])
            batch = _Batch(sources)
            self._revoke(store, set(_names(sources)))
            batch.step(lambda some: _start_puts(store, some, self._client.placement), 0)
            begun = [code == 0 for code in batch.codes]
            put = store.batch_put_from_multi_buffer_ranges
            batch.step(lambda some: _in_calls(lambda few: _successes(put(*_ranges(few))), some), 0)
            batch.step(lambda some: store.batch_put_session_end(_names(some)), 0)
        outcomes = zip(_names(transfers), begun, batch.codes, strict=True)
        failed = {name for name, has_begun, code in outcomes if has_begun and code < 0}
        self._client.failed_puts.update(failed)
        self._revoke(store, failed)
        return batch.codes

    def _revoke(self, store: Any, names: set[str]) -> None:
        """Those that are failed puts. Until the master has heard, the client refuses their keys."""
        if not (chosen := self._client.claim_failed_puts(names)):
            return
        codes = store.batch_put_session_revoke(chosen)
        self._client.failed_puts.update(
            name for name, code in zip(chosen, codes, strict=True) if code not in (0, _INVALID)
        )


def _get_whole(store: Any, transfers: list[Transfer]) -> list[int]:
    def copy(transfer: Transfer) -> int:
        if (whole := store.get_buffer(_name(transfer.key))) is None:
            return _ABSENT if store.is_exist(_name(transfer.key)) == 0 else _INVALID
        return transfer.scatter(whole.ptr() + transfer.offset, whole.size() - transfer.offset)

    return list(map(copy, transfers))


def _start_puts(store: Any, transfers: list[Transfer], placement: Any) -> list[int]:
    sizes = [each.size for each in transfers]
    codes = store.batch_put_session_start(_names(transfers), sizes, placement)
    return [_EXISTS if code == _INVALID else code for code in codes]  # in this very client


def _successes(codes: list[int]) -> list[int]:
    return [min(code, 0) for code in codes]


def _completions(store: Any, transfers: list[Transfer]) -> list[int]:
    return [{1: 0, 0: _EXISTS}.get(code, code) for code in store.batch_is_exist(_names(transfers))]
