"""Time to the first token of prompts that only a slow disk has, on three servers side by side:
UCM with its defaults, UCM that always loads, and no cache."""

import random
import statistics
import time
from collections import defaultdict
from contextlib import ExitStack

from bench.common.figures import Figure, ratio_figure
from bench.common.trials import say
from bench.engine.servers import COMPLETIONS, prompt, settle
from harness.faults import Faults
from harness.server import SMALL_MODEL, Server, quick_flags, ucm_flags
from harness.workspace import temporary_workspace

PROMPT_TOKENS = 528
_SLOWDOWN = 3  # the throttled disk reads a prompt in this many times its prefill
_RECOVERY_PROMPTS = 2
_MAY_RECOMPUTE = {"choosing": True, "loading": False}


class _Run:
    def __init__(self, stack: ExitStack) -> None:
        self._workspace = stack.enter_context(temporary_workspace())
        self.disk = Faults(self._workspace)
        self._answers: dict[str, str] = {}
        self.servers = {
            name: stack.enter_context(self._start(name)) for name in (*_MAY_RECOMPUTE, "plain")
        }
        for server in self.servers.values():
            server.wait_until_serving()
        for name in self.servers:  # an engine's first request is slow; this one fills no block
            self.servers[name].stream(COMPLETIONS, {"prompt": prompt(name, 15), "max_tokens": 2})

    def ask(self, name: str, seed: str) -> float:
        settle()
        while self.disk.seconds_since_a_throttled_read() < 0.3:  # a probe would slow the next
            time.sleep(0.1)
        body = {"prompt": prompt(seed, PROMPT_TOKENS), "max_tokens": 1, "temperature": 0}
        seconds, answer = self.servers[name].stream(COMPLETIONS, body)
        if self._answers.setdefault(seed, answer) != answer:
            raise RuntimeError(f"the {name} server gave another answer to prompt {seed}")
        return seconds

    def prompt_bytes(self) -> float:
        settle()
        return sum(file.stat().st_size for file in self._workspace.records()) / len(self._answers)

    def _start(self, name: str) -> Server:
        flags = quick_flags()
        if name in _MAY_RECOMPUTE:  # one disk, and a Cache for each
            settings = self._workspace.settings(cache_buffer_capacity_gb="1GiB", unique_id=name)
            flags += ucm_flags(settings | {"recompute_if_faster": _MAY_RECOMPUTE[name]})
        log = self._workspace.root / f"{name}.log"
        return Server(SMALL_MODEL, flags, log, self.disk.environment)


def measure(rounds: int = 4) -> list[Figure]:
    """Before the rounds comes one more, in which the disk's speed is not yet known."""
    series: dict[str, list[float]] = defaultdict(list)
    with ExitStack() as stack:
        say("Starting three servers")
        run = _Run(stack)
        say("Each server with UCM stores prompts for the other")
        for number in range(1 + rounds):
            series["cold"].append(run.ask("choosing", f"loading {number}"))
        for number in range(1 + rounds + _RECOVERY_PROMPTS):
            run.ask("loading", f"choosing {number}")
        rate = run.prompt_bytes() / max(1, _SLOWDOWN * statistics.median(series["cold"]))

        say(f"Asking with the disk throttled to {rate / 1e6:.1f} MB/s")
        run.disk.throttle_reads(int(rate))
        for number in range(1 + rounds):
            turns = {
                "choosing": ("choosing", f"choosing {number}"),
                "loading": ("loading", f"loading {number}"),
                "plain": ("plain", f"choosing {number}"),
                "control": ("plain", f"loading {number}"),
            }
            for name in random.Random(number).sample(sorted(turns), len(turns)):
                series[name].append(run.ask(*turns[name]))
            if not run.servers["loading"].last_load().get("Posix"):
                raise RuntimeError("the throttled disk was to serve the server that always loads")

        say("Asking with the throttle lifted")
        run.disk.throttle_reads(0)
        for number in range(_RECOVERY_PROMPTS):
            series["recovered"].append(run.ask("choosing", f"choosing {1 + rounds + number}"))

    first, *choosing = series["choosing"]
    _, *loading = series["loading"]
    _, *plain = series["plain"]
    _, *control = series["control"]
    no_cache = statistics.median(plain)

    def single(name: str, seconds: float) -> Figure:
        detail = f"{seconds * 1000:.1f} / {no_cache * 1000:.1f} ms, n=1"
        return Figure(name, f"{seconds / no_cache:.2f}", detail=detail)

    name = f"A hit on a disk of {rate / 1e6:.1f} MB/s over no cache"
    return [
        ratio_figure(name, choosing, plain, control=(control, plain), most=1),
        ratio_figure("  with recompute_if_faster off", loading, plain),
        single("  the first, before the disk's speed is known", first),
        single("  the second after the throttle is lifted", series["recovered"][-1]),
    ]
