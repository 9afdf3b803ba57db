"""LMCache's daemon on loopback, with memory over files, as Cache|Posix is."""

import json
import os
import socket
import subprocess
import time
from pathlib import Path

from bench.common.environments import NO_TELEMETRY, PEERS, program
from harness.server import Server, StartError, free_port

CHUNK_TOKENS = 256
_START_SECONDS = 300
_CONNECTOR = {
    "lmcache.mp.host": "tcp://127.0.0.1",
    "lmcache.mp.mp_transfer_mode": "lmcache_driven",
    # Each saves a request some engine steps.
    "lmcache.mp.eager_prefetch": True,
    "lmcache.mp.nonblocking_lookup_status": False,
}


class Daemon:
    def __init__(self, directory: Path, memory_bytes: int, log: Path) -> None:
        self._port = free_port()
        self._log = log
        threads = len(os.sched_getaffinity(0))
        files = {
            "type": "fs_native",
            "base_path": str(directory),
            "num_workers": threads,
            "num_read_workers": 4 * threads,
        }
        options = {
            "host": "127.0.0.1",
            "port": self._port,
            "http-host": "127.0.0.1",
            "http-port": free_port(),
            "chunk-size": CHUNK_TOKENS,
            "l1-size-gb": memory_bytes / (1 << 30),
            "eviction-policy": "LRU",
            "l2-adapter": json.dumps(files),
        }
        flags = [f"--{key}={value}" for key, value in options.items()]
        with log.open("wb") as output:
            self._process = subprocess.Popen(
                [program(PEERS, "lmcache"), "server", "--disable-observability", *flags],
                env={**os.environ, **NO_TELEMETRY},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
            )

    def close(self) -> None:
        self._process.kill()
        self._process.wait()

    def connector_flags(self) -> list[str]:
        """Waits until the daemon listens."""
        deadline = time.monotonic() + _START_SECONDS
        while not self._listens():
            if self._process.poll() is not None or time.monotonic() > deadline:
                log = self._log.read_text(errors="replace")
                raise StartError(f"LMCache did not start. Its log ends:\n{log[-6000:]}")
            time.sleep(0.2)
        config = {
            "kv_connector": "LMCacheMPConnector",
            "kv_role": "kv_both",
            "kv_connector_extra_config": {**_CONNECTOR, "lmcache.mp.port": self._port},
        }
        return ["--kv-transfer-config", json.dumps(config)]

    def _listens(self) -> bool:
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self._port)) == 0


def unlink_shared_pool(server: Server) -> None:
    """On a CPU, LMCache moves vLLM's pool to shared memory, where it would outlive the server."""
    for process in server.processes().values():
        for segment in Path("/dev/shm").glob(f"lmcache_kv_{process.pid}_*"):
            segment.unlink()
