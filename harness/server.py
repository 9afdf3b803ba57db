"""The package's own local server, with what only tests and benchmarks ask of it."""

import contextlib
import http.client
import json
import re
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from ucm._cli.local_server import ENVIRONMENT as ENVIRONMENT
from ucm._cli.local_server import LOAD_LINE, LocalServer, served_by_tier
from ucm._cli.local_server import SMALL_MODEL as SMALL_MODEL
from ucm._cli.local_server import VLLM as VLLM
from ucm._cli.local_server import Lookup as Lookup
from ucm._cli.local_server import Service as Service
from ucm._cli.local_server import StartError as StartError
from ucm._cli.local_server import free_port as free_port
from ucm._cli.local_server import has_gpu as has_gpu
from ucm._cli.local_server import quick_flags as quick_flags
from ucm._cli.local_server import ucm_flags as ucm_flags


@dataclass(frozen=True)
class Load:
    """One rank's load."""

    request_id: str
    served: dict[str, int]  # blocks, by tier
    failed: bool


class Server(LocalServer):
    def loads(self) -> list[Load]:
        lines = re.findall(LOAD_LINE, self.log())
        return [Load(name, served_by_tier(tiers), "then failed" in tiers) for name, tiers in lines]

    def last_load_seconds(self) -> float:
        return float(re.findall(r"loaded blocks in ([\d.]+) ms", self.log())[-1]) / 1000

    @contextlib.contextmanager
    def abandoning(self, route: str, body: Mapping[str, Any]) -> Iterator[None]:
        """Sends a request, and hangs up on leaving the `with`."""
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request("POST", route, json.dumps(body), self._headers)
            yield

    def processes(self) -> dict[str, Any]:
        """The API server, the engine and the workers, as psutil's processes."""
        root = psutil.Process(self.pid)
        named = {child.name().removeprefix("VLLM::"): child for child in root.children(True)}
        ours = {name: each for name, each in named.items() if name.startswith(("Engine", "Worker"))}
        return {"API server": root, **ours}

    def libraries(self) -> set[Path]:
        """UCM loads the one beside its Python files, so this also tells which those are."""
        processes = [each for name, each in self.processes().items() if name != "API server"]
        mapped = {Path(each.path) for process in processes for each in process.memory_maps()}
        return {path for path in mapped if path.name.startswith("libucmkv")}

    def remove_pools(self) -> None:
        for pool in re.findall(r"Cache: .* for this host in (\S+)", self.log()):
            Path(pool).unlink(missing_ok=True)

    def metrics(self) -> dict[str, float]:
        """vLLM's samples, each under its name and labels."""
        with self._request("GET", "/metrics", None) as response:
            samples = re.findall(r"^(vllm:.*) (\S+)$", response.read().decode(), re.MULTILINE)
        return {name: float(value) for name, value in samples}

    def metric(self, name: str) -> float:
        """The sum over its labels."""
        samples = self.metrics().items()
        return sum(value for sample, value in samples if sample.startswith(f"vllm:{name}{{"))

    def reset_prefix_cache(self) -> None:
        """Empties vLLM's prefix cache but not UCM's. Needs VLLM_SERVER_DEV_MODE=1."""
        deadline = time.monotonic() + 60
        while not self.post("/reset_prefix_cache")["success"]:  # saves hold blocks for a moment
            if time.monotonic() > deadline:
                raise RuntimeError("vLLM's blocks were never all freed")
            time.sleep(0.02)
