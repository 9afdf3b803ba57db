"""The bridges that a store's settings ask for, and the threads that serve their requests."""

import ctypes
import errno
import os
import threading
import uuid
import weakref
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace

from ucm import _native
from ucm._bridge.medium import Kind, Lane, Medium, Transfer
from ucm._bridge.mooncake import Mooncake
from ucm._bridge.own_store import PiecesInStore
from ucm._bridge.settings import (
    CHECK_ONLY_KEY,
    MOONCAKE_KEYS,
    OWN_STORE_KEY,
    MooncakeOptions,
    OwnStore,
)
from ucm._errors import BadInputError
from ucm._ids import namespace, split_ids
from ucm._native import BridgeRequest
from ucm._rate_limit import warn_limited
from ucm.logger import init_logger

logger = init_logger(__name__)


class LaneThread(threading.Thread):
    """Must never wait for a store, which may be waiting for it."""


def _keys(request: BridgeRequest) -> list[bytes]:
    return split_ids(ctypes.string_at(request.keys, request.key_count * _native.ID_BYTES))


def _transfer(request: BridgeRequest) -> Transfer:
    words = request.runs[: 2 * request.run_count]
    (key,) = _keys(request)
    return Transfer(key, words[::2], words[1::2], request.offset, bool(request.replace))


def _look_up(medium: Medium, requests: Sequence[BridgeRequest]) -> None:
    keys = [key for request in requests for key in _keys(request)]
    found = bytes(map(bool, medium.lookup(keys)))
    if len(found) != len(keys):
        raise ValueError(f"a lookup of {len(keys)} ids gave {len(found)} answers")
    for request in requests:
        ctypes.memmove(request.found, found, request.key_count)
        found = found[request.key_count :]


def _serve(medium: Medium, requests: Sequence[BridgeRequest]) -> None:
    kind, results = requests[0].kind, [0] * len(requests)
    if kind == Kind.CONNECT:
        medium.connect()
    elif kind == Kind.LOOKUP:
        _look_up(medium, requests)
    elif kind == Kind.REMOVE:
        results = medium.remove([_keys(request)[0] for request in requests])
    else:
        move = medium.read if kind == Kind.READ else medium.write
        results = move([_transfer(request) for request in requests])
    for request, result in zip(requests, results, strict=True):
        request.result, request.filled_bytes = min(result, 0), max(result, 0)


def _fail(medium: Medium, requests: Sequence[BridgeRequest], error: BaseException) -> None:
    at_start = requests[0].kind == Kind.CONNECT
    is_mistake = at_start and isinstance(error, BadInputError)
    for request in requests:
        request.result = -errno.EINVAL if is_mistake else -errno.EIO
    if at_start:
        reason = str(error).encode(errors="replace")
        requests[0].reason = reason[: BridgeRequest.reason.size - 1]
    else:
        warn_limited(logger, "%s failed, which counts as a miss: %r", medium.name, error)


class Bridge:
    """Serves the medium to the store that opens with this `bridge_id`, until `end`."""

    def __init__(self, bridge_id: str, medium: Medium) -> None:
        self._process = os.getpid()
        self._handle = ctypes.c_void_p()
        identity = namespace({"bridge": medium.identity.encode(errors="backslashreplace")})
        name = medium.name.encode()
        _native.check(_native.bridge_create(bridge_id.encode(), name, identity, self._handle))
        weakref.finalize(self, _native.bridge_free, self._handle).atexit = False
        try:
            for lane in medium.lanes:  # daemons, or a medium that hangs would hold up the exit
                LaneThread(None, self._run, "ucm-bridge", (medium, lane), daemon=True).start()
        except BaseException:
            self.end()
            raise

    def end(self) -> None:
        if os.getpid() == self._process:
            _native.bridge_end(self._handle)

    def _run(self, medium: Medium, lane: Lane) -> None:
        taken = (ctypes.POINTER(BridgeRequest) * lane.batch)()
        while count := _native.bridge_take(self._handle, lane.kinds, taken, lane.batch):
            requests = [pointer.contents for pointer in taken[:count]]
            try:
                _serve(medium, requests)
            except BaseException as error:  # even a user's sys.exit() must not end the lane
                _fail(medium, requests, error)
            finally:
                _native.bridge_answer(self._handle, taken, count)


def _media(settings: dict[str, str]) -> Iterable[Medium]:
    stages = [stage.strip().lower() for stage in settings.get("store_pipeline", "").split("|")]
    moves_kv = settings.get("device", "").strip().lower() != "none"
    connects = CHECK_ONLY_KEY not in settings
    if "mooncake" in stages:
        options = MooncakeOptions.read(settings)
        yield Mooncake(options if moves_kv else replace(options, global_segment_size=0), connects)
    own = settings.get(OWN_STORE_KEY)
    if isinstance(own, OwnStore) and own.lower() in stages:
        yield PiecesInStore(own, moves_kv, settings.get("device_id", "0"), connects)


def start_bridges(given: Iterable[tuple[str, str]], ends: ExitStack) -> list[tuple[str, str]]:
    """Returns the settings for the C library."""
    settings, bridge_id = list(given), uuid.uuid4().hex
    for medium in _media(dict(settings)):
        ends.callback(Bridge(bridge_id, medium).end)
    ours = {*MOONCAKE_KEYS, CHECK_ONLY_KEY}
    return [*(each for each in settings if each[0] not in ours), ("bridge_id", bridge_id)]
