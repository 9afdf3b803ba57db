"""vLLM servers side by side, and timed requests whose hits are checked."""

import random
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench.common.environments import NO_TELEMETRY
from bench.common.trials import say
from harness.server import SMALL_MODEL, VLLM, Server, quick_flags, ucm_flags
from harness.workspace import Workspace, temporary_workspace

PLAIN = "plain"
COMPLETIONS = "/v1/completions"
CACHE_BYTES = 2 << 30
_QUEUED = "request_queue_time_seconds_sum"
_SETTLE_SECONDS = 1.2  # vLLM's processes spin for a second after their last message


def prompt(seed: str, tokens: int) -> list[int]:
    return random.Random(seed).choices(range(100, 49000), k=tokens)


def completion(prompts: Sequence[int] | Sequence[Sequence[int]], tokens: int) -> dict[str, Any]:
    return {"prompt": prompts, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}


def settle() -> None:
    time.sleep(_SETTLE_SECONDS)


@dataclass(frozen=True)
class Sources:
    """Where prompt tokens came from, by vLLM's own count."""

    computed: int
    own_cache: int
    connector: int

    @classmethod
    def so_far(cls, server: Server) -> "Sources":
        counts = {
            source[1]: int(value)
            for name, value in server.metrics().items()
            if (source := re.match(r'vllm:prompt_tokens_by_source_total{.*source="(\w+)"', name))
        }
        names = ("local_compute", "local_cache_hit", "external_kv_transfer")
        return cls(*(counts[name] for name in names))

    def since(self, before: "Sources") -> "Sources":
        return Sources(
            self.computed - before.computed,
            self.own_cache - before.own_cache,
            self.connector - before.connector,
        )


@dataclass(frozen=True)
class Answer:
    seconds: float  # until the first token
    queued: float  # of those, from its arrival in the scheduler until its first step
    text: str
    sources: Sources


def ask(server: Server, tokens: Sequence[int], answer_tokens: int = 1) -> Answer:
    before, queued = Sources.so_far(server), server.metric(_QUEUED)
    settle()
    seconds, text = server.stream(COMPLETIONS, completion(tokens, answer_tokens))
    return Answer(
        seconds, server.metric(_QUEUED) - queued, text, Sources.so_far(server).since(before)
    )


class Engines:
    def __init__(self, stack: ExitStack, flags: Sequence[str], pool_gib: int) -> None:
        self.workspace: Workspace = stack.enter_context(temporary_workspace())
        self.servers: dict[str, Server] = {}
        self.stack = stack
        self._flags = [*quick_flags(), *flags]
        self._environment = {
            "VLLM_CPU_KVCACHE_SPACE": str(pool_gib),
            "VLLM_SERVER_DEV_MODE": "1",
            **NO_TELEMETRY,
        }
        self._starting: list[Server] = []

    def start(self, name: str, flags: Sequence[str] = (), vllm: Path = VLLM) -> None:
        say(f"Starting the {name} server")
        log = self.workspace.root / f"{name}.log"
        server = Server(SMALL_MODEL, [*self._flags, *flags], log, self._environment, vllm)
        self.servers[name] = self.stack.enter_context(server)
        self._starting.append(server)

    def ucm_flags(self, **more: Any) -> list[str]:
        return ucm_flags(self.workspace.settings(cache_buffer_capacity_gb=f"{CACHE_BYTES}B") | more)

    def wait_until_ready(self) -> None:
        while self._starting:
            server = self._starting.pop().wait_until_serving()
            for number in range(3):  # an engine's first requests are slow; these fill no block
                server.stream(COMPLETIONS, completion(prompt(f"first {number}", 15), 1))


@contextmanager
def engines(flags: Sequence[str] = (), pool_gib: int = 1) -> Iterator[Engines]:
    with ExitStack() as stack:
        yield Engines(stack, flags, pool_gib)
