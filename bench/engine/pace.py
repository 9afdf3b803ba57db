"""What UCM costs an engine whose steps are as short as a GPU's. The worker is a stand-in."""

import itertools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from bench.common.environments import NEWEST_VLLM, Remote
from bench.common.figures import UCM, Figure, Samples, ratio_figure
from bench.common.options import Options
from bench.common.trials import interleave
from harness.workspace import temporary_workspace

if TYPE_CHECKING:
    from harness.paced_engine import PacedEngine

_STEP_SECONDS = 0.008
_DECODING, _WAITING, _LONG_TOKENS = 256, 1000, 128 << 10
_BLOCKS = 60_000
_STEPS_A_SAMPLE = 128  # in which each request fills a record
_NULL, _NULL_AGAIN = "null", "null again"


def _prompt(tokens: int) -> list[int]:
    from harness.paced_engine import prompt

    return prompt(time.time_ns(), tokens)


@contextmanager
def _busy_engines(names: Sequence[str], places: int) -> Iterator[dict[str, "PacedEngine"]]:
    """Each is decoding, and has that many more places in its batch."""
    from harness.paced_engine import PacedEngine

    with ExitStack() as stack:
        workspace = stack.enter_context(temporary_workspace())
        engines = {}
        for name in names:
            engine = PacedEngine(
                workspace.root / "model",
                workspace.settings(cache_buffer_capacity_gb=1) if name == UCM else None,
                step_seconds=_STEP_SECONDS,
                blocks=_BLOCKS,
                max_num_seqs=_DECODING + places,
            )
            engines[name] = stack.enter_context(closing(engine))
            engine.step(*(engine.request(_prompt(900 + 3 * n), 9999) for n in range(_DECODING)))
            engine.run(60)
        yield engines


def _steps(engines: Mapping[str, "PacedEngine"]) -> Samples:
    """A mean over many steps, as a median of them would hide all that happens only in some."""
    steps = interleave({name: each.step for name, each in engines.items()}, 4 * _STEPS_A_SAMPLE)
    starts = range(0, 4 * _STEPS_A_SAMPLE, _STEPS_A_SAMPLE)
    return {
        name: [sum(series[at : at + _STEPS_A_SAMPLE]) / _STEPS_A_SAMPLE for at in starts]
        for name, series in steps.items()
    }


def _long_prefill(engine: "PacedEngine") -> list[float]:
    """The seconds of each step, from the one that admits the prompt."""
    request = engine.request(_prompt(_LONG_TOKENS), 1)
    seconds = [engine.step(request)]
    is_admitted = request.request_id in engine.worker.first_steps
    while not request.is_finished():
        seconds.append(engine.step())
    engine.run(4)
    # On a busy machine a lookup can outlast its step, which then does less.
    return seconds if is_admitted else _long_prefill(engine)


class Runs:
    """Each starts its own engines, since vLLM's steps grow dearer as their requests grow."""

    def decoding(self, waiting: int) -> Samples:
        with _busy_engines((UCM, _NULL, _NULL_AGAIN), 0) as engines:
            for engine in engines.values():
                engine.step(*(engine.request(_prompt(1000), 1) for _ in range(waiting)))
                engine.run(waiting // 10)  # in which UCM looks them up
            return _steps(engines)

    def prefills(self, rounds: int) -> dict[str, Any]:
        with _busy_engines((UCM, _NULL, _NULL_AGAIN), 1) as engines:
            trials: dict[str, Callable[[], Any]]
            trials = {name: partial(_long_prefill, each) for name, each in engines.items()}
            return interleave(trials, rounds)

    def steps_to_start(self) -> dict[str, int]:
        with _busy_engines([UCM], 1) as engines:
            engine, tokens, steps = engines[UCM], _prompt(16 << 10), {}
            for outcome in ("miss", "hit"):
                steps[outcome], hit = engine.start(tokens)
                if bool(hit) != (outcome == "hit"):
                    raise RuntimeError(f"a {outcome} found {hit} tokens")
                engine.run(8)
                engine.empty_own_cache()
            return steps


def _over_null(name: str, samples: Samples, most: float | None = None) -> Figure:
    control = (samples[_NULL_AGAIN], samples[_NULL])
    return ratio_figure(name, samples[UCM], samples[_NULL], control=control, most=most)


def _call(method: str, *arguments: Any) -> Any:
    with closing(Remote(NEWEST_VLLM, Runs)) as runs:
        return runs.call(method, *arguments)


def _decoding(waiting: int, repeats: int) -> Samples:
    runs = [_call("decoding", waiting) for _ in range(repeats)]
    return {name: [*itertools.chain(*(run[name] for run in runs))] for name in runs[0]}


def measure(options: Options) -> list[Figure]:
    prefills, steps = _call("prefills", 2 * options.rounds), _call("steps_to_start")
    first = {name: [each[0] for each in runs] for name, runs in prefills.items()}
    whole = {name: [sum(each) for each in runs] for name, runs in prefills.items()}
    later = steps["hit"] - steps["miss"]
    repeats = 2 * options.repeats
    return [
        _over_null(f"CPU time of a step, {_DECODING} decoding", _decoding(0, repeats), 1.05),
        _over_null(f"  with {_WAITING:,} waiting", _decoding(_WAITING, repeats), 1.05),
        _over_null("  that admits 128k new tokens", first, 1.15),
        _over_null("  all steps of that prefill", whole),
        Figure("Steps that a Cache hit starts after a miss", str(later), "", "<= 2", later <= 2),
    ]
