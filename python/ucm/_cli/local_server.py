"""A vLLM on this machine: its flags, its process and what its log says."""

import contextlib
import errno
import functools
import json
import os
import re
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from ucm._cli.client import Client
from ucm._cli.terminal import CommandError, Exit

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_BESIDE_PYTHON = Path(sys.executable).with_name("vllm")  # which is sure to have UCM's plug-in
VLLM = _BESIDE_PYTHON if _BESIDE_PYTHON.exists() else Path(shutil.which("vllm") or _BESIDE_PYTHON)
_START_SECONDS = 900
_PORTS = range(10000, 30000)
_LOOKUP_LINE = r"request_id: (\S+), total_blocks_num: (\d+), hit hbm: (\d+), hit external: (\d+)"
LOAD_LINE = r"request_id: (\S+), loaded blocks in [\d.]+ ms: (.*)"
_EXCEPTION_LINE = r"(?m)^(?:\(.*?\) )?(?:ERROR .*?\] )?([\w.]*(?:Error|Exception): .*)"

ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    # vLLM's scheduler process spins while it waits, which would halve the speed of a shared core.
    "OMP_NUM_THREADS": str(max(1, len(os.sched_getaffinity(0)) - 1)),
}


def require_vllm() -> None:
    if not VLLM.exists():
        raise CommandError(
            f"vLLM is not installed: run `{sys.executable} -m pip install vllm`", Exit.UNREACHED
        )


@functools.cache
def has_gpu() -> bool:
    with contextlib.suppress(OSError):
        return subprocess.run(["nvidia-smi", "-L"], capture_output=True).returncode == 0
    return False


def quick_flags() -> list[str]:
    """For a quick start, and for room beside other servers. CPUs are far quicker in float32."""
    hardware = ["--gpu-memory-utilization", "0.2"] if has_gpu() else ["--dtype", "float32"]
    return ["--enforce-eager", *hardware]


def ucm_flags(settings: Mapping[str, Any] | None = None) -> list[str]:
    config: dict[str, Any] = {"kv_connector": "UCMConnector", "kv_role": "kv_both"}
    if settings is not None:
        config["kv_connector_extra_config"] = settings
    return ["--kv-transfer-config", json.dumps(config)]


class StartError(RuntimeError):
    """Holds the end of the server's log, and its first error."""


def _start_error(name: str, log: str) -> StartError:
    message = f"{name} did not start. Its log ends:\n{log[-6000:].rstrip()}"
    # Each of vLLM's processes adds a traceback, which pushes a worker's far from the end.
    if first := re.search(_EXCEPTION_LINE, log):
        message += f"\nIts first error: {first[1]}"
    return StartError(message)


@dataclass(frozen=True)
class Lookup:
    total: int
    local: int
    external: int


def served_by_tier(line: str) -> dict[str, int]:
    """The blocks that each tier served, leaving out those that served none."""
    return {tier: int(count) for tier, count in re.findall(r"(\w+) ([1-9]\d*)", line)}


def free_port() -> int:
    """Below Linux's ephemeral ports, which any socket may take before a slow server binds."""
    while True:
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", secrets.choice(_PORTS)))
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
            else:
                return int(probe.getsockname()[1])


class Service(Client):
    """An HTTP server on loopback. It starts at once, and leaving its `with` stops it."""

    def __init__(
        self, name: str, command: Sequence[str | Path], log: Path, environment: Mapping[str, str]
    ) -> None:
        self._name = name
        self.port = free_port()
        self._log = log
        super().__init__(f"http://127.0.0.1:{self.port}")
        with log.open("wb") as output:
            self._process = subprocess.Popen(
                [*command, "--host", "127.0.0.1", "--port", str(self.port)],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        self.pid = self._process.pid
        self._is_killed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stop(self) -> None:
        self._process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(30)
        self.kill()

    def kill(self) -> None:
        if not self._is_killed:
            self._is_killed = True  # once: the group's number may be another's later
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
        self._process.wait()

    def log(self) -> str:
        return self._log.read_text(errors="replace")

    def wait_until_serving(self) -> Self:
        deadline = time.monotonic() + _START_SECONDS
        while self._process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError, RuntimeError), self._request("GET", "/health", None):
                return self
            time.sleep(0.2)
        raise _start_error(self._name, self.log())


class LocalServer(Service):
    """`vllm serve`."""

    def __init__(
        self,
        model: str,
        flags: Sequence[str],
        log: Path,
        environment: Mapping[str, str] = {},
        vllm: Path | Sequence[str] = VLLM,
    ) -> None:
        environment = {**ENVIRONMENT, **os.environ, "UCM_LOG_LEVEL": "info", **environment}
        program: Sequence[str | Path] = [vllm] if isinstance(vllm, Path) else vllm
        super().__init__("vLLM", [*program, "serve", model, *flags], log, environment)

    def last_lookup(self) -> Lookup:
        _, *blocks = re.findall(_LOOKUP_LINE, self.log())[-1]
        return Lookup(*map(int, blocks))

    def last_load(self) -> dict[str, int]:
        _, tiers = re.findall(LOAD_LINE, self.log())[-1]
        return served_by_tier(tiers)
