"""Sparse attention on real vLLM: what it does to the answer, the memory and a step's time."""

import functools
import random
import statistics
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench.common.figures import Figure, lag_control, ratio_figure
from bench.common.options import Options
from bench.common.trials import interleave
from bench.sparse.engine import Method, decode_together, running, seconds_a_step
from bench.sparse.prompts import PROMPT_TOKENS, Case, load_tokenizer, make_cases, texts_of
from harness.workspace import Workspace, temporary_workspace

Rows = Sequence[NDArray[np.float32]]

_OFFLOAD = {"Sketch": {"sparse_ratio": 0.125, "offload": True}}
# Room for three dense requests. With vLLM's prefix cache off, equal prompts share no block.
_SMALL_POOL: dict[str, Any] = {"num_gpu_blocks_override": 400, "enable_prefix_caching": False}
_BATCH_REQUESTS, _BATCH_TOKENS = 14, 48
_STEP_LENGTHS = (512, 1024, 2048, 4096, 8000)
_TIMED_STEPS = 12
_PASSKEYS = 20  # of the questions that dense attention answers


@dataclass(frozen=True)
class _Trial:
    name: str
    method: Method
    most: Mapping[str, float] = field(default_factory=dict)
    least: Mapping[str, float] = field(default_factory=dict)
    arguments: Mapping[str, Any] = field(default_factory=dict)


_MEAN_KEYS = "Sketch with mean keys, 12.5%"
_TRIALS = (
    _Trial(
        "Sketch, 25%",
        {"Sketch": {}},
        {"text KL": 0.012, "copy KL": 0.05},
        {"top-1": 0.94, "passkeys": 0.95, "recall": 0.97},
    ),
    _Trial(_MEAN_KEYS, {"Sketch": {"sparse_ratio": 0.125, "summary": "mean"}}),
    _Trial(
        "Sketch, 12.5%",
        {"Sketch": {"sparse_ratio": 0.125}},
        {"text KL": 0.04, "copy KL": 0.15, "of mean keys' KL": 0.125},
        {"passkeys": 0.95, "peaks": 0.95},
    ),
    _Trial("Sketch, 12.5%, offloaded", _OFFLOAD, {}, {"passkeys": 0.95}, _SMALL_POOL),
    _Trial("Sketch, 12.5%, 4 bits", {"Sketch": {"sparse_ratio": 0.125, "bits": 4}}),
    _Trial(
        "Sketch, 25%, 2 to 6 steps old",
        {"Sketch": {"wait_for_selection": False, "retrieval_stride": 5}},
        {"copy KL": 0.45},
        {"passkeys": 0.85},
    ),
    _Trial(
        "Sketch, 25%, blocks of 128",
        {"Sketch": {}},
        {"copy KL": 0.25},
        {"passkeys": 0.9},
        {"block_size": 128},
    ),
    _Trial("ESA, 30%", {"ESA": {}}),
    _Trial("GSA, 30%", {"GSA": {"sparse_ratio": 0.3, "min_tokens": 0}}),
    _Trial("GSAOnDevice, 25%", {"GSAOnDevice": {"sparse_ratio": 0.25}}),
    _Trial("KVStarMultiStep, 25%", {"KVStarMultiStep": {}}),
    _Trial(
        "Sink and recent, 12.5%",
        {"examples.sink_and_recent:SinkAndRecent": {"recent_blocks": 15}},
        {"passkeys": 0.05},
        {"copy KL": 1},
    ),
)


def solves(case: Case, rows: NDArray[np.float32]) -> bool:
    return bool(rows.argmax(1).tolist() == case.fed[-case.scored :])


def divergence(dense: Rows, other: Rows) -> float:
    true, ours = np.vstack(dense), np.vstack(other)
    return float((np.exp(true) * (true - ours)).sum(1).mean())


def _scores(cases: Sequence[Case], dense: Rows, sparse: Rows) -> dict[str, float]:
    def of_kinds(rows: Rows, *kinds: str) -> Rows:
        return [each for case, each in zip(cases, rows, strict=True) if case.kind in kinds]

    solved = [
        solves(*pair) for pair in zip(cases, sparse, strict=True) if pair[0].kind == "passkey"
    ]
    best = (np.vstack(of_kinds(rows, "text", "copy")).argmax(1) for rows in (dense, sparse))
    return {
        "text KL": divergence(of_kinds(dense, "text"), of_kinds(sparse, "text")),
        "copy KL": divergence(of_kinds(dense, "copy"), of_kinds(sparse, "copy")),
        "top-1": float(np.equal(*best).mean()),
        "passkeys": statistics.fmean(solved),
    }


def _quality_figure(trial: _Trial, scores: Mapping[str, float]) -> Figure:
    limits = [(key, "<=", limit, scores[key] <= limit) for key, limit in trial.most.items()]
    limits += [(key, ">=", limit, scores[key] >= limit) for key, limit in trial.least.items()]
    return Figure(
        trial.name,
        ", ".join(f"{key} {value:.3f}" for key, value in scores.items()),
        target=", ".join(f"{key} {sign} {limit:g}" for key, sign, limit, _ in limits),
        met=all(met for *_, met in limits) if limits else None,
        samples={key: [value] for key, value in scores.items()},
    )


def _quality(workspace: Workspace, cases: Sequence[Case]) -> Iterator[Figure]:
    from bench.sparse.teacher_forcing import feed

    with running(workspace, None) as engine:
        dense, _ = engine.run(feed, cases, False)
    asked = [number for number, case in enumerate(cases) if case.kind == "passkey"]
    solved = [number for number in asked if solves(cases[number], dense[number])]
    chosen = random.Random(0).sample(solved, min(len(solved), _PASSKEYS))
    yield Figure("Dense", f"{len(solved)} of {len(asked)} passkeys", detail=f"{len(chosen)} count")
    kept = [number for number in range(len(cases)) if number in chosen or number not in asked]
    cases, dense = [cases[number] for number in kept], [dense[number] for number in kept]
    all_scores: dict[str, dict[str, float]] = {}
    for trial in _TRIALS:
        watches_recall = bool({"recall", "peaks"} & trial.least.keys())
        with running(workspace, trial.method, **trial.arguments) as engine:
            rows, recall = engine.run(feed, cases, watches_recall)
        scores = all_scores[trial.name] = _scores(cases, dense, rows)
        if watches_recall:
            scores.update(
                recall=statistics.fmean(recall.shares), peaks=statistics.fmean(recall.peaks)
            )
        if "of mean keys' KL" in trial.most:
            scores["of mean keys' KL"] = scores["copy KL"] / all_scores[_MEAN_KEYS]["copy KL"]
        yield _quality_figure(trial, scores)


def _memory(workspace: Workspace, prompt: Sequence[int]) -> Iterator[Figure]:
    blocks, concurrent = [], []
    for method in (None, _OFFLOAD):
        with running(workspace, method, **_SMALL_POOL) as engine:
            blocks.append(engine.run(decode_together, [prompt], _BATCH_TOKENS).last_blocks)
            concurrent.append(
                engine.run(decode_together, [prompt] * _BATCH_REQUESTS, _BATCH_TOKENS).most_decoding
            )
    saved, gain = 1 - blocks[1] / blocks[0], concurrent[1] / concurrent[0]
    yield Figure(
        "Device KV that offload frees, less summaries",
        f"{saved:.0%}",
        target=">= 70%",
        met=saved >= 0.7,
        detail=f"{blocks[1]} blocks, dense {blocks[0]}",
    )
    yield Figure(
        "Requests that decode at once in one pool, over dense",
        f"{gain:.1f}",
        target=">= 3",
        met=gain >= 3,
        detail=f"{concurrent[1]} / {concurrent[0]}",
    )


def _steps(workspace: Workspace, prompt: Sequence[int], rounds: int) -> Iterator[Figure]:
    methods: dict[str, Method | None] = {
        "dense": None,
        "Sketch": {"Sketch": {"min_tokens": 0}},
        "offload": {"Sketch": {"min_tokens": 0, "offload": True}},
    }
    with ExitStack() as stack:
        engines = {
            name: stack.enter_context(running(workspace, method, kv_cache_memory_bytes=512 << 20))
            for name, method in methods.items()
        }
        for length in _STEP_LENGTHS:
            is_longest = length == max(_STEP_LENGTHS)
            trials = {
                name: functools.partial(engine.run, seconds_a_step, prompt[:length], _TIMED_STEPS)
                for name, engine in engines.items()
                if is_longest or name != "offload"
            }
            samples = interleave(trials, rounds)
            dense = samples.pop("dense")
            for name, seconds in samples.items():
                yield ratio_figure(
                    f"A decode step at {length:,} tokens, dense over {name}",
                    dense,
                    seconds,
                    control=lag_control(dense),
                    least=1 if is_longest and name == "Sketch" else None,
                )


@contextmanager
def _prepared(options: Options) -> Iterator[tuple[Workspace, list[Case]]]:
    cases = make_cases(texts_of(options), load_tokenizer())
    with temporary_workspace() as workspace:
        yield workspace, cases


def measure_quality(options: Options) -> list[Figure]:
    with _prepared(options) as (workspace, cases):
        return list(_quality(workspace, cases))


def measure_gains(options: Options) -> list[Figure]:
    with _prepared(options) as (workspace, cases):
        prompt = cases[0].prompt + cases[-1].prompt
        return [
            *_steps(workspace, prompt, options.rounds),
            *_memory(workspace, prompt[:PROMPT_TOKENS]),
        ]
