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
from ucm._bridge.backend import Backend, Kind, ThreadSpec, Transfer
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

_KEY_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")


class BridgeThread(threading.Thread):
    """Must never wait for a store, which may be waiting for it."""


def _keys(request: BridgeRequest) -> list[bytes]:
    return split_ids(ctypes.string_at(request.keys, request.key_count * _native.ID_BYTES))


def _transfer(request: BridgeRequest) -> Transfer:
    words = request.runs[: 2 * request.run_count]
    (key,) = _keys(request)
    return Transfer(key, words[::2], words[1::2], request.offset, bool(request.replace))


def _look_up(backend: Backend, requests: Sequence[BridgeRequest]) -> None:
    keys = [key for request in requests for key in _keys(request)]
    found = bytes(map(bool, backend.lookup(keys)))
    if len(found) != len(keys):
        raise ValueError(f"a lookup of {len(keys)} ids gave {len(found)} answers")
    for request in requests:
        ctypes.memmove(request.found, found, request.key_count)
        found = found[request.key_count :]


def _serve(backend: Backend, requests: Sequence[BridgeRequest]) -> None:
    kind, results = requests[0].kind, [0] * len(requests)
    if kind == Kind.CONNECT:
        backend.connect()
    elif kind == Kind.LOOKUP:
        _look_up(backend, requests)
    elif kind == Kind.REMOVE:
        results = backend.remove([_keys(request)[0] for request in requests])
    else:
        move = backend.read if kind == Kind.READ else backend.write
        results = move([_transfer(request) for request in requests])
    for request, result in zip(requests, results, strict=True):
        request.result, request.filled_bytes = min(result, 0), max(result, 0)


def _fail(backend: Backend, requests: Sequence[BridgeRequest], error: BaseException) -> None:
    at_start = requests[0].kind == Kind.CONNECT
    is_mistake = at_start and isinstance(error, BadInputError)
    for request in requests:
        request.result = -errno.EINVAL if is_mistake else -errno.EIO
    if at_start:
        reason = str(error).encode(errors="replace")
        requests[0].reason = reason[: BridgeRequest.reason.size - 1]
    else:
        warn_limited(logger, "%s failed, which counts as a miss: %r", backend.name, error)


class Bridge:
    """Serves the backend to the store that opens with this `bridge_id`, until `end`."""

    def __init__(self, bridge_id: str, backend: Backend) -> None:
        self._process = os.getpid()
        self._handle = ctypes.c_void_p()
        identity = namespace({"bridge": backend.identity.encode(errors="backslashreplace")})
        name = backend.name.encode()
        _native.check(_native.bridge_create(bridge_id.encode(), name, identity, self._handle))
        weakref.finalize(self, _native.bridge_free, self._handle).atexit = False
        try:
            for spec in backend.threads:  # daemons, or a backend that hangs would hold up the exit
                BridgeThread(None, self._run, "ucm-bridge", (backend, spec), daemon=True).start()
        except BaseException:
            self.end()
            raise

    def end(self) -> None:
        if os.getpid() == self._process:
            _native.bridge_end(self._handle)

    def _run(self, backend: Backend, spec: ThreadSpec) -> None:
        taken = (ctypes.POINTER(BridgeRequest) * spec.batch)()
        while count := _native.bridge_take(self._handle, spec.kinds, taken, spec.batch):
            requests = [pointer.contents for pointer in taken[:count]]
            try:
                _serve(backend, requests)
            except BaseException as error:  # even a user's sys.exit() must not end the thread
                _fail(backend, requests, error)
            finally:
                _native.bridge_answer(self._handle, taken, count)


def _stages(settings: dict[str, str]) -> list[str]:
    return [stage.strip().lower() for stage in settings.get("store_pipeline", "").split("|")]


def _needs_aws_chain(settings: Sequence[tuple[str, str]]) -> bool:
    """Keys in variables come first in the chain, and the C library reads those."""
    if any(os.environ.get(name, "").strip() for name in _KEY_VARIABLES):
        return False
    stages = _stages(dict(settings))
    names_bucket = any("s3://" in value.lower() for _, value in settings)
    return names_bucket and ("s3" in stages or "ds3fs" in stages)


def _backends(settings: dict[str, str]) -> Iterable[Backend]:
    stages = _stages(settings)
    moves_kv = settings.get("device", "").strip().lower() != "none"
    connects = CHECK_ONLY_KEY not in settings
    if "mooncake" in stages:
        options = MooncakeOptions.read(settings)
        yield Mooncake(options if moves_kv else replace(options, global_segment_size=0), connects)
    own = settings.get(OWN_STORE_KEY)
    if isinstance(own, OwnStore) and own.lower() in stages:
        yield PiecesInStore(own, moves_kv, settings.get("device_id", "0"), connects)


def start_bridges(given: Iterable[tuple[str, str]], cleanup: ExitStack) -> list[tuple[str, str]]:
    """Returns the settings for the C library."""
    settings, bridge_id = list(given), uuid.uuid4().hex
    for backend in _backends(dict(settings)):
        cleanup.callback(Bridge(bridge_id, backend).end)
    if _needs_aws_chain(settings):
        from ucm._bridge import s3_credentials  # botocore is slow to import

        s3_credentials.supply(bridge_id.encode(), cleanup)
    ours = {*MOONCAKE_KEYS, CHECK_ONLY_KEY}
    return [*(each for each in settings if each[0] not in ours), ("bridge_id", bridge_id)]
