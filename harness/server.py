import contextlib
import functools
import http.client
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import psutil

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VLLM = Path(sys.executable).with_name("vllm")
_START_SECONDS = 900
_LOOKUP_LINE = r"request_id: (\S+), total_blocks_num: (\d+), hit hbm: (\d+), hit external: (\d+)"
_LOAD_LINE = r"request_id: (\S+), loaded blocks in [\d.]+ ms: (.*)"

ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    # vLLM's scheduler process spins while it waits, which would halve the speed of a shared core.
    "OMP_NUM_THREADS": str(max(1, len(os.sched_getaffinity(0)) - 1)),
}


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
    """Holds the end of the server's log."""


@dataclass(frozen=True)
class Lookup:
    total: int
    local: int
    external: int


@dataclass(frozen=True)
class Load:
    """One rank's load."""

    request_id: str
    served: dict[str, int]  # blocks, by tier
    failed: bool


def _served(tiers: str) -> dict[str, int]:
    return {tier: int(count) for tier, count in re.findall(r"(\w+) ([1-9]\d*)", tiers)}


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


class Service:
    """An HTTP server on loopback. It starts at once, and leaving its `with` stops it."""

    def __init__(
        self, name: str, command: Sequence[str | Path], log: Path, environment: Mapping[str, str]
    ) -> None:
        self._name = name
        self._port = free_port()
        self._log = log
        with log.open("wb") as output:
            self._process = subprocess.Popen(
                [*command, "--host", "127.0.0.1", "--port", str(self._port)],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def port(self) -> int:
        return self._port

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self._port}"

    def stop(self) -> None:
        self._process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(30)
        self.kill()

    def kill(self) -> None:
        if self._port:
            self._port = 0  # once: the group's number may be another's later
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def log(self) -> str:
        return self._log.read_text(errors="replace")

    def post(self, route: str, body: Mapping[str, Any] = {}) -> Any:
        with self._request("POST", route, body) as response:
            return json.loads(response.read() or "null")

    def stream(self, route: str, body: Mapping[str, Any]) -> tuple[float, str]:
        """The seconds until the first token, and the whole text."""
        started = time.perf_counter()
        pieces = list(self.pieces(route, body))
        if not pieces:
            raise RuntimeError(f"{route} sent no token")
        return pieces[0][0] - started, "".join(text for _, text in pieces)

    def pieces(
        self, route: str, body: Mapping[str, Any]
    ) -> Generator[tuple[float, str], None, None]:
        """Each piece of a streamed answer, and the `time.perf_counter` at which it came."""
        with self._request("POST", route, {**body, "stream": True}) as response:
            for line in response:
                if line.startswith(b"data: {"):
                    came = time.perf_counter()
                    choice = json.loads(line.removeprefix(b"data: "))["choices"][0]
                    yield came, choice.get("text") or choice.get("delta", {}).get("content") or ""

    @contextlib.contextmanager
    def abandoning(self, route: str, body: Mapping[str, Any]) -> Iterator[None]:
        """Sends a request, and hangs up on leaving the `with`."""
        with contextlib.closing(self._send("POST", route, body)):
            yield

    def _send(
        self, method: str, route: str, body: Mapping[str, Any] | None
    ) -> http.client.HTTPConnection:
        connection = http.client.HTTPConnection("127.0.0.1", self._port, timeout=600)
        headers = {"Content-Type": "application/json", "Connection": "close"}
        connection.request(method, route, None if body is None else json.dumps(body), headers)
        return connection

    def _request(
        self, method: str, route: str, body: Mapping[str, Any] | None
    ) -> http.client.HTTPResponse:
        response = self._send(method, route, body).getresponse()
        if response.status != 200:
            raise RuntimeError(f"{route} answered {response.status}: {response.read()[:500]!r}")
        return response

    def wait_until_serving(self) -> Self:
        deadline = time.monotonic() + _START_SECONDS
        while self._process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError, RuntimeError), self._request("GET", "/health", None):
                return self
            time.sleep(0.2)
        raise StartError(f"{self._name} did not start. Its log ends:\n{self.log()[-6000:]}")


class Server(Service):
    """`vllm serve`."""

    def __init__(
        self,
        model: str,
        flags: Sequence[str],
        log: Path,
        environment: Mapping[str, str] = {},
        vllm: Path | Sequence[str] = VLLM,
    ) -> None:
        environment = {**ENVIRONMENT, **os.environ, "UC_LOGGER_LEVEL": "info", **environment}
        program: Sequence[str | Path] = [vllm] if isinstance(vllm, Path) else vllm
        super().__init__("vLLM", [*program, "serve", model, *flags], log, environment)

    def processes(self) -> dict[str, Any]:
        """The API server, the engine and the workers, as psutil's processes."""
        root = psutil.Process(self.pid)
        named = {child.name().removeprefix("VLLM::"): child for child in root.children(True)}
        ours = {name: each for name, each in named.items() if name.startswith(("Engine", "Worker"))}
        return {"API server": root, **ours}

    def lookups(self) -> list[Lookup]:
        return [Lookup(*map(int, line[1:])) for line in re.findall(_LOOKUP_LINE, self.log())]

    def last_lookup(self) -> Lookup:
        return self.lookups()[-1]

    def loads(self) -> list[Load]:
        lines = re.findall(_LOAD_LINE, self.log())
        return [Load(name, _served(tiers), "then failed" in tiers) for name, tiers in lines]

    def last_load(self) -> dict[str, int]:
        """The blocks that each tier served, leaving out those that served none."""
        return self.loads()[-1].served

    def metrics(self) -> dict[str, float]:
        """vLLM's samples, each under its name and labels."""
        with self._request("GET", "/metrics", None) as response:
            samples = re.findall(r"^(vllm:.*) (\S+)$", response.read().decode(), re.MULTILINE)
        return {name: float(value) for name, value in samples}

    def metric(self, name: str) -> float:
        """The sum over its labels."""
        samples = self.metrics().items()
        return sum(value for sample, value in samples if sample.startswith(f"vllm:{name}{{"))

    def forget_own_cache(self) -> None:
        """Empties vLLM's prefix cache but not UCM's. Needs VLLM_SERVER_DEV_MODE=1."""
        deadline = time.monotonic() + 60
        while not self.post("/reset_prefix_cache")["success"]:  # saves hold blocks for a moment
            if time.monotonic() > deadline:
                raise RuntimeError("vLLM's blocks were never all freed")
            time.sleep(0.02)
