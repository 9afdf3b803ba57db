"""A real `mooncake_master`, and a process that owns its segment, so that records cross TCP."""

import importlib.util
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness.backends.base import Client, Networked, require_loopback_only
from harness.server import free_port
from ucm._bridge.mooncake_client import close_idle_clients

_HOST = "127.0.0.1"
_BUFFER_BYTES = 64 << 20
_SEGMENT_OWNER = """
import sys
from mooncake.store import MooncakeDistributedStore
store = MooncakeDistributedStore()
assert store.setup("127.0.0.1", "P2PHANDSHAKE", int(sys.argv[1]), 0, "tcp", "", sys.argv[2]) == 0
sys.stdin.read()
"""


def _wait_for(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + 90
    while time.monotonic() < deadline:
        with suppress(OSError):
            if condition():
                return
        time.sleep(0.02)
    raise TimeoutError("Mooncake did not start: see mooncake.log")


@contextmanager
def _stopped(process: subprocess.Popen[bytes]) -> Iterator[None]:
    process.send_signal(signal.SIGSTOP)
    try:
        threads = list(Path(f"/proc/{process.pid}/task").glob("*/stat"))
        _wait_for(lambda: all(") T " in each.read_text() for each in threads if each.exists()))
        yield
    finally:
        process.send_signal(signal.SIGCONT)


def _end(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    process.communicate()


class _OwnClient:
    def __init__(self, store: Any, threads: int, batch: int) -> None:
        self._store, self._threads, self._batch = store, threads, batch

    def read(self, names: Sequence[str], rows: NDArray[np.uint8]) -> None:
        self._move(self._store.batch_get_into, names, rows)

    def write(self, names: Sequence[str], rows: NDArray[np.uint8]) -> None:
        self._move(self._store.batch_put_from, names, rows)

    def _move(self, call: Any, names: Sequence[str], rows: NDArray[np.uint8]) -> None:
        def move(first: int) -> None:
            part = slice(first, first + self._batch)
            addresses = [row.ctypes.data for row in rows[part]][: len(names[part])]
            codes = call(list(names[part]), addresses, [rows.shape[1]] * len(addresses))
            if min(codes) < 0:
                raise RuntimeError(f"Mooncake failed with {min(codes)}")

        with ThreadPoolExecutor(self._threads) as threads:
            list(threads.map(move, range(0, len(names), self._batch)))


class Mooncake(Networked):
    tier = "Mooncake"

    def __init__(self, root: Path, segment_bytes: int = 2 << 30) -> None:
        """Only as much of `segment_bytes` as is written takes memory."""
        require_loopback_only()
        super().__init__(root)
        self.port, self._http_port = free_port(), free_port()
        self._segment_bytes = segment_bytes
        self._start_master()
        self.start_segment_owner()
        self.own = self.connect()

    def settings(self, host: int = 0) -> dict[str, Any]:
        return self.settings_via(self.port)

    def settings_via(self, port: int) -> dict[str, Any]:
        return {
            "master_server_address": f"{_HOST}:{port}",
            "global_segment_size": 0,
            "local_buffer_size": _BUFFER_BYTES,
        }

    def connect(self) -> Any:
        from mooncake.store import MooncakeDistributedStore

        store, master = MooncakeDistributedStore(), f"{_HOST}:{self.port}"
        if code := store.setup(_HOST, "P2PHANDSHAKE", 0, _BUFFER_BYTES, "tcp", "", master):
            raise RuntimeError(f"Mooncake's client failed with {code}")
        return store

    def names(self) -> list[str]:
        return sorted(self._ask_master("get_all_keys"))

    def segments(self) -> list[str]:
        return self._ask_master("get_all_segments")

    def get(self, name: str) -> bytes:
        return bytes(self.own.get(name))

    def put(self, name: str, data: bytes) -> None:
        self.delete(name)
        if code := self.own.put(name, data):
            raise RuntimeError(f"Mooncake failed with {code}")

    def delete(self, name: str) -> None:
        self.own.remove(name, force=True)

    def clear(self) -> None:
        _wait_for(lambda: self.own.remove_all(force=True) >= 0)

    @contextmanager
    def clients(self, rows: NDArray[np.uint8]) -> Iterator[dict[str, Client]]:
        self.own.register_buffer(rows.ctypes.data, rows.nbytes)
        try:
            yield {
                f"{threads} x batches of {batch}": _OwnClient(self.own, threads, batch)
                for threads, batch in ((1, 8), (1, 64), (2, 16))
            }
        finally:
            self.own.unregister_buffer(rows.ctypes.data)

    def paused(self) -> AbstractContextManager[None]:
        return _stopped(self._master)

    def kill(self) -> None:
        _end(self._master)

    def restart(self) -> None:
        self._start_master()
        _wait_for(self.segments)

    def segment_owner_paused(self) -> AbstractContextManager[None]:
        return _stopped(self._segment_owner)

    def kill_segment_owner(self) -> None:
        _end(self._segment_owner)

    def start_segment_owner(self) -> None:
        known = set(self.segments())
        self._segment_owner = self._start(
            sys.executable, "-c", _SEGMENT_OWNER, str(self._segment_bytes), f"{_HOST}:{self.port}"
        )
        _wait_for(lambda: set(self.segments()) - known)

    def close(self) -> None:
        close_idle_clients()
        self.own.close()
        self.kill_segment_owner()
        self.kill()

    def _accepts(self) -> bool:
        with socket.create_connection((_HOST, self.port)):
            return True

    def _start(self, *command: str) -> subprocess.Popen[bytes]:
        with (self.root / "mooncake.log").open("ab") as log:
            return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=log, stderr=log)

    def _start_master(self) -> None:
        package = importlib.util.find_spec("mooncake")
        if not (package and package.origin):
            raise RuntimeError("install mooncake-transfer-engine-non-cuda")
        self._master = self._start(
            str(Path(package.origin).with_name("mooncake_master")),
            *(f"--rpc_address={_HOST}", f"--rpc_port={self.port}"),
            "--put_start_discard_timeout_sec=4",  # not 30, for which a killed writer keeps its key
            *(f"--metrics_host={_HOST}", f"--metrics_port={self._http_port}"),
        )
        _wait_for(lambda: self.segments() is not None)
        _wait_for(self._accepts)

    def _ask_master(self, path: str) -> list[str]:
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://{_HOST}:{self._http_port}/{path}", timeout=30) as reply:
            words: list[str] = reply.read().decode().split()
        return words
