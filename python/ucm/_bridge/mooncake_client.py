"""Mooncake's clients, which last as long as the process.

The records in a client's segment die with it. And its `setup` and `close`, unlike its other calls,
keep the GIL while they wait for the master: so each is made once, and only after the master has
just answered.
"""

import ctypes
import os
import socket
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from ucm._bridge.settings import MooncakeOptions, endpoints
from ucm._errors import BadInputError, StoreError

INSTALL = (
    "install mooncake-transfer-engine-cuda13, 0.3.13 or later, and the system's libibverbs, "
    "libnuma and libcurl. For CUDA 12 install mooncake-transfer-engine instead, and without CUDA "
    "mooncake-transfer-engine-non-cuda"
)
_TIMEOUT_SECONDS = 10
_CLOSING_TIMEOUT_SECONDS = 2
_REST_PER_SETUP_TIME = 20  # a setup that fails slowly has stopped all of Python meanwhile


def _reach(key: str, address: str, seconds: float = _TIMEOUT_SECONDS) -> str:
    """Returns this host's address on the way. The kernel accepts connections for a paused server,
    but only one that runs hangs up in turn."""
    failure = None
    for endpoint in endpoints(address):
        try:
            with socket.create_connection(endpoint, seconds) as connection:
                own: str = connection.getsockname()[0]
                connection.shutdown(socket.SHUT_WR)
                connection.recv(1)
                return own
        except (OSError, UnicodeError) as error:
            failure = f"{key} {endpoint[0]}:{endpoint[1]} does not answer ({error})"
    if failure:
        raise StoreError(failure)
    return socket.gethostname()


def _import_mooncake() -> Any:
    # By default a setup tries 20 times, for 30 s each.
    os.environ.setdefault("MC_STORE_CLIENT_SETUP_RETRIES", "2")
    try:
        import mooncake.store
    except ImportError as error:
        raise BadInputError(f"cannot import Mooncake ({error}): {INSTALL}") from None
    if not hasattr(mooncake.store.MooncakeDistributedStore, "batch_put_session_start"):
        raise BadInputError(f"this Mooncake is too old: {INSTALL}")
    return mooncake.store


class Client:
    def __init__(self, options: MooncakeOptions) -> None:
        self._options = options
        self._store: Any = None
        self.buffers: Any = None  # lends parts of the local buffer, which is registered
        self.placement: Any = None
        self.failed_puts: set[str] = set()
        self._setting_up = threading.Lock()
        self._refusal: StoreError | None = None
        self._refused_until = 0.0
        self._counting = threading.Lock()
        self._calls = 0

    def connect(self) -> None:
        with self._setting_up:
            if self._refusal and time.monotonic() < self._refused_until:
                raise self._refusal.with_traceback(None)
            if self._store is None:
                self._set_up(_import_mooncake())

    @contextmanager
    def calling(self) -> Iterator[Any]:
        with self._counting:
            if (store := self._store) is None:
                raise StoreError("Mooncake's client is closed")
            self._calls += 1
        try:
            yield store
        finally:
            with self._counting:
                self._calls -= 1

    def claim_failed_puts(self, names: set[str]) -> list[str]:
        with self._counting:
            claimed = names & self.failed_puts
            self.failed_puts.difference_update(claimed)
        return list(claimed)

    def close(self) -> bool:
        """False if that would hang, or pull the client from under a call."""
        if self._store is None:
            return True
        with suppress(StoreError):
            self._reach_servers(_CLOSING_TIMEOUT_SECONDS)
            with self._counting:
                if self._calls == 0:
                    store, self._store, self.buffers = self._store, None, None
                    store.close()
        return self._store is None

    def _reach_servers(self, seconds: float = _TIMEOUT_SECONDS) -> str:
        _reach("metadata_server", self._options.metadata_server, seconds)
        return _reach("master_server_address", self._options.master_server_address, seconds)

    def _set_up(self, mooncake: Any) -> None:
        options, own_address = self._options, self._reach_servers()
        store, started = mooncake.MooncakeDistributedStore(), time.monotonic()
        code = store.setup(
            options.local_hostname or own_address,
            options.metadata_server,
            options.global_segment_size,
            options.local_buffer_size,
            options.protocol,
            options.device_name,
            options.master_server_address,
        )
        if code == 0:
            # Or the interpreter's end would close it, whether or not the master answers.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(store))
            self.placement = mooncake.ReplicateConfig()
            self.placement.replica_num = options.replica_num
            self.buffers, self._store = mooncake.BufferPool(store), store
            return
        rest = max(_TIMEOUT_SECONDS, _REST_PER_SETUP_TIME * (time.monotonic() - started))
        self._reach_servers()
        # A URL names those who elect the master, who may answer while it does not.
        kind = StoreError if "://" in options.master_server_address else BadInputError
        self._refusal = kind(
            f"Mooncake's client did not start (error {code}; its own log says more): check "
            "protocol, device_name, local_hostname, metadata_server, and that the master has "
            "the client's version"
        )
        self._refused_until = time.monotonic() + rest
        raise self._refusal


_clients: dict[tuple[int, MooncakeOptions], Client] = {}


def client_for(options: MooncakeOptions) -> Client:
    return _clients.setdefault((os.getpid(), options), Client(options))


def close_idle_clients() -> bool:
    """Whether none is left open."""
    clients = list(_clients.items())
    closed = [process == os.getpid() and client.close() for (process, _), client in clients]
    return all(closed)


def _leave() -> None:
    """Mooncake's own exit handler closes the clients that are left, which may take minutes or
    crash. Ours is newer, so it runs first: after Python has finished, and with its status."""
    if not close_idle_clients():
        libc = ctypes.CDLL(None)
        libc.on_exit(libc._exit, None)


# At exit the newest finalizer runs first, so every store that uses a client closes before this.
weakref.finalize(Client, _leave)
