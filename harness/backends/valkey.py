"""Valkey on loopback, alone or as a cluster, with valkey-py as its own client."""

import os
import secrets
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import valkey
from numpy.typing import NDArray
from valkey.crc import key_slot

from harness.backends.base import Backend, Client, Networked
from ucm._cli.local_server import free_port

SERVER = Path(__file__).parents[2] / ".venv/valkey/bin/valkey-server"
PREFIX = "ucm:v1:"
SLOTS = 16384

_RECORDS = PREFIX + "?" * 32
_CLIENT_SETTINGS = ((1, 1), (1, 8), (4, 1), (4, 8), (16, 1))  # threads, and commands a pipeline


def _wait_until(condition: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + 30
    while not condition():
        if time.monotonic() > deadline:
            raise RuntimeError(f"Valkey did not {what}")
        time.sleep(0.01)


def make_certificate(file: Path, names: str = "DNS:localhost") -> Path:
    """A self-signed one, which the file has together with its key."""
    key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-keyout", "-"]
    subject = ["-subj", f"/CN={file.stem}", "-addext", f"subjectAltName={names}"]
    command = ["openssl", "req", "-x509", *key, *subject]
    file.write_bytes(subprocess.run(command, check=True, capture_output=True).stdout)
    return file


class Server:
    """One process. With a certificate it speaks only TLS, and wants the same one of its clients."""

    def __init__(
        self, root: Path, password: str, certificate: Path | None = None, **options: object
    ) -> None:
        if not SERVER.exists():
            raise RuntimeError("there is no Valkey to run: run make .venv/servers-installed")
        self.port = free_port()
        self._home = root / f"valkey-{self.port}"
        self._home.mkdir(parents=True)
        self._options: dict[str, object] = {
            "bind": "127.0.0.1",
            "port": self.port,
            "save": "",
            "maxmemory": "4gb",
            "maxmemory_policy": "volatile-lru",
            "requirepass": password,
            "masterauth": password,
            "repl_diskless_sync_delay": 0,
            **options,
        }
        tls: dict[str, Any] = {}
        if certificate:
            files = ("tls_cert_file", "tls_key_file", "tls_ca_cert_file")
            self._options |= dict.fromkeys(files, certificate) | {"port": 0, "tls_port": self.port}
            self._options |= {"tls_cluster": "yes", "tls_replication": "yes"}
            tls = dict.fromkeys(("ssl_certfile", "ssl_ca_certs"), str(certificate)) | {"ssl": True}
        self.client: Any = valkey.Valkey("localhost", self.port, password=password, **tls)
        self.start()

    def start(self) -> None:
        command = [str(SERVER)]
        for name, value in self._options.items():
            command += ["--" + name.replace("_", "-"), str(value)]
        with (self._home / "log").open("ab") as log:
            self._process = subprocess.Popen(command, cwd=self._home, stdout=log, stderr=log)
        _wait_until(self._answers, "start")

    def _answers(self) -> bool:
        if self._process.poll() is not None:
            raise RuntimeError(f"Valkey did not start:\n{(self._home / 'log').read_text()}")
        with suppress(valkey.ConnectionError):
            return bool(self.client.ping())
        return False

    def run(self, *words: object) -> Any:
        return self.client.execute_command(*words)

    def names(self) -> list[str]:
        return [key.decode().removeprefix(PREFIX) for key in self.client.keys(_RECORDS)]

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self._process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self.client.close()


class _Pipelines:
    def __init__(self, client: Any, threads: ThreadPoolExecutor, depth: int) -> None:
        self._client, self._threads, self._depth = client, threads, depth

    def _in_parts(self, count: int, work: Callable[[Any, range], None]) -> None:
        parts = (range(at, min(at + self._depth, count)) for at in range(0, count, self._depth))
        list(self._threads.map(lambda part: work(self._client.pipeline(False), part), parts))

    def read(self, names: Sequence[str], rows: NDArray[np.uint8]) -> None:
        def get(pipeline: Any, part: range) -> None:
            for at in part:
                pipeline.get(PREFIX + names[at])
            for at, value in zip(part, pipeline.execute(), strict=True):
                rows[at] = np.frombuffer(value, np.uint8)

        self._in_parts(len(names), get)

    def write(self, names: Sequence[str], rows: NDArray[np.uint8]) -> None:
        def put(pipeline: Any, part: range) -> None:
            for at in part:
                pipeline.set(PREFIX + names[at], rows[at].data)
            pipeline.execute()

        self._in_parts(len(names), put)


class _Servers(Backend):
    tier = "Valkey"

    def __init__(self, root: Path) -> None:
        super().__init__(root)
        self.password = secrets.token_urlsafe(30)
        self.password_file = root / "valkey-password"
        self.password_file.write_text(self.password + "\n")
        self.primaries: list[Server] = []

    def holder(self, name: str) -> Server:
        return self.primaries[0]

    def names(self) -> list[str]:
        return sorted(name for server in self.primaries for name in server.names())

    def get(self, name: str) -> bytes:
        return bytes(self.holder(name).client.get(PREFIX + name))

    def put(self, name: str, data: bytes) -> None:
        self.holder(name).client.set(PREFIX + name, data)

    def delete(self, name: str) -> None:
        self.holder(name).client.delete(PREFIX + name)

    def clear(self) -> None:
        for server in self.primaries:
            server.run("FLUSHALL", "SYNC")

    def close(self) -> None:
        for server in self.primaries:
            server.close()


class Valkey(_Servers, Networked):
    def __init__(self, root: Path) -> None:
        super().__init__(root)
        self.server = Server(root, self.password)
        self.primaries, self.port = [self.server], self.server.port

    def settings(self, host: int = 0) -> dict[str, Any]:
        return self.settings_via(self.port)

    def settings_via(self, port: int) -> dict[str, Any]:
        url = f"valkey://127.0.0.1:{port}"
        return {"valkey_url": url, "valkey_password_file": str(self.password_file)}

    @contextmanager
    def clients(self, rows: NDArray[np.uint8]) -> Iterator[dict[str, Client]]:
        with ExitStack() as stack:
            yield {
                f"valkey-py, {threads} threads, pipelines of {depth}": _Pipelines(
                    self.server.client, stack.enter_context(ThreadPoolExecutor(threads)), depth
                )
                for threads, depth in _CLIENT_SETTINGS
            }

    def paused(self) -> AbstractContextManager[None]:
        return self.server.paused()

    def kill(self) -> None:
        self.server.close()

    def restart(self) -> None:
        self.server.start()


def slot_of(name: str) -> int:
    return int(key_slot((PREFIX + name).encode()))


class ValkeyCluster(_Servers):
    """Three primaries over TLS. They announce addresses, which their certificate does not list."""

    def __init__(self, root: Path) -> None:
        super().__init__(root)
        self.certificate = make_certificate(root / "cluster.pem")
        self._buses: dict[Server, int] = {}
        try:
            for index in range(3):
                self.primaries.append(server := self._join())
                last = SLOTS * (index + 1) // 3 - 1
                server.run("CLUSTER", "ADDSLOTSRANGE", SLOTS * index // 3, last)
            self.wait_until_agreed()
        except BaseException:
            self.close()
            raise

    def _join(self) -> Server:
        bus = free_port()
        server = Server(
            self.root,
            self.password,
            self.certificate,
            cluster_enabled="yes",
            cluster_port=bus,
            cluster_ping_interval=100,
            cluster_require_full_coverage="no",
            cluster_allow_replica_migration="no",
        )
        self._buses[server] = bus
        # Each move of a slot raises an epoch, and a takeover fails if it only ties with one.
        server.run("CLUSTER", "SET-CONFIG-EPOCH", 1000 * len(self._buses))
        for other in self.primaries:
            server.run("CLUSTER", "MEET", "127.0.0.1", other.port, self._buses[other])
        return server

    @staticmethod
    def _owners(server: Server) -> list[tuple[int, int, int]]:
        ranges = server.run("CLUSTER", "SLOTS")
        return sorted((first, last, primary[1]) for first, last, primary, *_ in ranges)

    def wait_until_agreed(self) -> None:
        def has_agreed() -> bool:
            first, *others = map(self._owners, self.primaries)
            is_up = all(b"state:ok" in each.run("CLUSTER", "INFO") for each in self.primaries)
            return is_up and all(first == each for each in others)

        _wait_until(has_agreed, "agree on its slots")

    def settings(self, host: int = 0) -> dict[str, Any]:
        return {
            "valkey_url": f"valkeys://localhost:{self.primaries[0].port}",
            "valkey_password_file": str(self.password_file),
            "valkey_ca_file": str(self.certificate),
            "valkey_cert_file": str(self.certificate),
        }

    def holder(self, name: str) -> Server:
        slot, owners = slot_of(name), self._owners(self.primaries[0])
        (port,) = (port for first, last, port in owners if first <= slot <= last)
        return next(each for each in self.primaries if each.port == port)

    @contextmanager
    def moving(self, name: str) -> Iterator[None]:
        """The record is on another node, but its slot is not until this ends."""
        slot, source = slot_of(name), self.holder(name)
        target = next(each for each in self.primaries if each is not source)
        source_id, target_id = (each.run("CLUSTER", "MYID") for each in (source, target))
        target.run("CLUSTER", "SETSLOT", slot, "IMPORTING", source_id)
        source.run("CLUSTER", "SETSLOT", slot, "MIGRATING", target_id)
        keys = source.run("CLUSTER", "GETKEYSINSLOT", slot, 1000)
        source.client.migrate("127.0.0.1", target.port, keys, 0, 10_000, auth=self.password)
        try:
            yield
        finally:
            others = (each for each in self.primaries if each not in (source, target))
            for server in (target, source, *others):
                server.run("CLUSTER", "SETSLOT", slot, "NODE", target_id)
            self.wait_until_agreed()

    def add_replica(self, primary: Server) -> Server:
        replica, primary_id = self._join(), primary.run("CLUSTER", "MYID")
        _wait_until(lambda: primary_id in replica.run("CLUSTER", "NODES"), "meet")
        replica.run("CLUSTER", "REPLICATE", primary_id)
        _wait_until(lambda: replica.client.info().get("master_link_status") == "up", "replicate")
        for server in self.primaries:
            _wait_until(partial(server.run, "CLUSTER", "REPLICAS", primary_id), "tell of a replica")
        _wait_until(lambda: self._owners(replica) == self._owners(primary), "tell it the slots")
        return replica

    def promote(self, replica: Server, dead: Server) -> None:
        replica.run("CLUSTER", "FAILOVER", "TAKEOVER")
        self.primaries[self.primaries.index(dead)] = replica
        self.wait_until_agreed()

    def close(self) -> None:
        for server in self._buses:
            server.close()
