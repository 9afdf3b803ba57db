"""Time to the first token on three servers side by side: one with UCM, and two without."""

import random
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack

import psutil

from bench.figures import Figure, ratio_figure
from harness.server import SMALL_MODEL, Server, quick_flags, ucm_flags
from harness.workspace import Workspace, temporary_workspace

PROMPT_TOKENS = 2064
_CACHE_BYTES = 2 << 30
_SETTLE_SECONDS = 1.2  # vLLM's processes spin for a second after their last message
_ENVIRONMENT = {"VLLM_CPU_KVCACHE_SPACE": "2", "VLLM_SERVER_DEV_MODE": "1"}
_MIB = 1 << 20

Series = dict[str, list[float]]


def _prompt(seed: int, tokens: int = PROMPT_TOKENS) -> list[int]:
    return random.Random(seed).choices(range(100, 49000), k=tokens)


def _ask(server: Server, prompt: Sequence[int]) -> tuple[float, str]:
    time.sleep(_SETTLE_SECONDS)
    return server.stream("/v1/completions", {"prompt": prompt, "max_tokens": 1, "temperature": 0})


def _private_memory(server: Server) -> dict[str, int]:
    """Each process's resident bytes and page tables, less shared memory: the pool is the budget."""
    root = psutil.Process(server.pid)
    memory = {}
    for process in (root, *root.children(recursive=True)):
        name = "API server" if process == root else process.name().removeprefix("VLLM::")
        if name.startswith(("API", "Engine", "Worker")):
            with open(f"/proc/{process.pid}/status") as status:
                fields = dict(line.split(":", 1) for line in status)
            memory[name] = sum(
                int(fields[key].split()[0]) << 10 for key in ("RssAnon", "RssFile", "VmPTE")
            )
    return memory


class _Run:
    def __init__(self, stack: ExitStack, prompts: int, say: Callable[[str], None]) -> None:
        self._stack = stack
        self._say = say
        self._workspace: Workspace = stack.enter_context(temporary_workspace())
        self._prompts = [_prompt(seed) for seed in range(prompts)]
        self._answers: dict[int, str] = {}
        self._order = random.Random(0)
        self._servers: dict[str, Server] = {}
        for name in ("plain", "control", "ucm"):
            self._start(name)

    def misses(self) -> Series:
        self._say(f"Computing {len(self._prompts)} prompts on each server")
        return self._each_prompt(None)

    def hits_from_cache(self) -> Series:
        self._say("Asking again, with UCM's server made to forget its own cache")
        self._servers["ucm"].forget_own_cache()
        return self._each_prompt("Cache")

    def hits_after_restart(self, *, from_page_cache: bool) -> Series:
        self._servers["ucm"].stop()
        self._workspace.remove_pool()
        self._start("ucm")
        self._say(
            f"Asking again, with the files {'in' if from_page_cache else 'out of'} the page cache"
        )
        # Before every prompt, since some kernels drop idle pages of their own accord.
        files = self._workspace
        prepare = files.read_into_page_cache if from_page_cache else files.drop_from_page_cache
        return self._each_prompt("Posix", prepare)

    def memory(self) -> list[Figure]:
        ucm, plain, control = (
            _private_memory(self._servers[name]) for name in ("ucm", "plain", "control")
        )
        figures = [
            Figure(
                f"Memory beyond the Cache budget: {name}",
                f"{(ucm[name] - plain[name]) / _MIB:+.0f} MiB",
                control=f"{(control[name] - plain[name]) / _MIB:+.0f} MiB",
                target="< 100 MiB",
                met=ucm[name] - plain[name] < 100 * _MIB,
                detail=f"{ucm[name] / _MIB:.0f} - {plain[name] / _MIB:.0f} MiB",
            )
            for name in plain
        ]
        pool = sum(file.stat().st_blocks * 512 for file in self._workspace.pools.iterdir())
        return [
            *figures,
            Figure(
                "The pool over its budget",
                f"{pool / _CACHE_BYTES:.3f}",
                target="<= 1",
                met=pool <= _CACHE_BYTES,
            ),
        ]

    def _start(self, name: str) -> None:
        self._say(f"Starting the {name} server")
        settings = self._workspace.settings(cache_buffer_capacity_gb=f"{_CACHE_BYTES}B")
        flags = [*quick_flags(), *(ucm_flags(settings) if name == "ucm" else [])]
        server = Server(SMALL_MODEL, flags, self._workspace.root / f"{name}.log", _ENVIRONMENT)
        self._servers[name] = self._stack.enter_context(server).wait_until_serving()
        for seed in range(3):  # an engine's first requests are slow; these fill no block
            _ask(server, _prompt(-1 - seed, 15))

    def _each_prompt(self, tier: str | None, prepare: Callable[[], None] = lambda: None) -> Series:
        series: Series = defaultdict(list)
        for number, prompt in enumerate(self._prompts):
            for name in self._order.sample(sorted(self._servers), len(self._servers)):
                prepare()
                seconds, answer = _ask(self._servers[name], prompt)
                if self._answers.setdefault(number, answer) != answer:
                    raise RuntimeError(f"the {name} server gave another answer to prompt {number}")
                series[name].append(seconds)
            ucm = self._servers["ucm"]
            lookup = ucm.last_lookup()
            served = ucm.last_load() if lookup.external else {}
            if lookup.local or served != ({tier: lookup.total} if tier else {}):
                raise RuntimeError(f"{tier} was to serve prompt {number}, but: {lookup}, {served}")
        return series


def _against_plain(name: str, series: Series, most: float | None) -> Figure:
    control = (series["control"], series["plain"])
    return ratio_figure(name, series["ucm"], series["plain"], control=control, most=most)


def measure(prompts: int, restarts: int, say: Callable[[str], None]) -> list[Figure]:
    with ExitStack() as stack:
        run = _Run(stack, prompts, say)
        cold = run.misses()
        from_cache = run.hits_from_cache()
        memory = run.memory()
        rounds = [run.hits_after_restart(from_page_cache=True) for _ in range(restarts)]
        dropped = run.hits_after_restart(from_page_cache=False)
    warm = {name: [time for series in rounds for time in series[name]] for name in cold}
    return [
        ratio_figure("Cold over warm", cold["plain"] * restarts, warm["ucm"], least=30),
        ratio_figure("  with the files out of the page cache", cold["plain"], dropped["ucm"]),
        _against_plain("Warm over vLLM's own prefix hit", warm, 1.1),
        _against_plain("  with the files out of the page cache", dropped, None),
        _against_plain("  from Cache, with no restart", from_cache, None),
        _against_plain("A miss with UCM over no UCM", cold, 1.02),
        *memory,
    ]
