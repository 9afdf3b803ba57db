"""UCM under traffic. vLLM's own prefix cache is off, so whatever hits is UCM's."""

import functools
import itertools
import json
import os
import statistics
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from bench.common.environments import NO_TELEMETRY
from bench.common.figures import UCM, Figure, ratio_figure
from bench.common.options import Options
from bench.common.trials import interleave, say
from bench.engine.servers import (
    CACHE_BYTES,
    COMPLETIONS,
    PLAIN,
    Engines,
    Sources,
    ask,
    completion,
    engines,
    prompt,
    settle,
)
from harness.server import SMALL_MODEL, VLLM, Server

BATCH_PROMPTS, BATCH_TOKENS, BATCH_ANSWER_TOKENS = 3, 272, 4
CONCURRENT_PROMPTS, CONCURRENT_TOKENS = 12, 512
LONG_TOKENS = 2048
BATCH_ROUNDS, LOAD_ROUNDS = 6, 15
_QUIET_STEPS = 6
_CONTROL = "control"
_MIB = 1 << 20


def _batch_seconds(server: Server, numbers: Iterator[int], *, may_hit: bool = False) -> float:
    number = next(numbers)
    prompts = [prompt(f"batch {number} {each}", BATCH_TOKENS) for each in range(BATCH_PROMPTS)]
    before = Sources.so_far(server)
    settle()
    started = time.perf_counter()
    server.post(COMPLETIONS, completion(prompts, BATCH_ANSWER_TOKENS))
    seconds = time.perf_counter() - started
    sources = Sources.so_far(server).since(before)
    if not may_hit and sources.computed != BATCH_PROMPTS * BATCH_TOKENS:
        raise RuntimeError(f"nothing was to hit, but: {sources}")
    return seconds


def _throughput(side_by_side: Engines, rounds: int) -> Figure:
    say(f"Throughput when nothing hits: {rounds} rounds")
    trials = {
        name: functools.partial(_batch_seconds, server, itertools.count())
        for name, server in side_by_side.servers.items()
    }
    seconds = interleave(trials, rounds)
    control = (seconds[PLAIN], seconds[_CONTROL])
    name = "Throughput when nothing hits, UCM over none"
    figure = ratio_figure(name, seconds[PLAIN], seconds[UCM], control=control, least=0.98)
    return replace(figure, note=f"batches of {BATCH_PROMPTS} prompts of {BATCH_TOKENS} tokens")


def _private_memory(server: Server) -> dict[str, int]:
    """Each process's resident bytes and page tables, less shared memory: the pool is the budget."""
    memory = {}
    for name, process in server.processes().items():
        with open(f"/proc/{process.pid}/status") as status:
            fields = dict(line.split(":", 1) for line in status)
        keys = ("RssAnon", "RssFile", "VmPTE")
        memory[name] = sum(int(fields[key].split()[0]) << 10 for key in keys)
    return memory


def _memory(side_by_side: Engines) -> list[Figure]:
    servers = side_by_side.servers
    for server in servers.values():  # so that UCM has loaded as well as saved
        _batch_seconds(server, itertools.count(), may_hit=True)
    ucm, plain, control = (_private_memory(servers[name]) for name in (UCM, PLAIN, _CONTROL))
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
    pool = sum(file.stat().st_blocks * 512 for file in side_by_side.workspace.pools.iterdir())
    name, share = "The pool over its budget", pool / CACHE_BYTES
    return [*figures, Figure(name, f"{share:.3f}", target="<= 1", met=share <= 1)]


def _steps_around_a_load(server: Server, long: list[int], seed: str) -> tuple[float, float, float]:
    """A running request's seconds a token: in two quiet periods, and then from the long prompt's
    arrival until the step that computes its first token. That step is the engine's cost."""
    before = Sources.so_far(server)
    stream = server.events(COMPLETIONS, completion(prompt(seed, 15), 100))
    times = [came for came, _ in itertools.islice(stream, 2 * _QUIET_STEPS + 3)][2:]
    with ThreadPoolExecutor(1) as other:
        answered = other.submit(list, server.events(COMPLETIONS, completion(long, 1)))
        for came, _ in stream:
            times.append(came)
            if answered.done():
                break
    stream.close()
    first_token = answered.result()[0][0]
    joint_step = min(range(len(times)), key=lambda step: abs(times[step] - first_token))
    sources = Sources.so_far(server).since(before)
    if sources.connector < len(long) - 1 or joint_step <= 2 * _QUIET_STEPS + 1:
        raise RuntimeError(f"no step ran beside a load of the whole prompt: {sources}")
    gaps = [later - earlier for earlier, later in itertools.pairwise(times[:joint_step])]
    periods = (gaps[:_QUIET_STEPS], gaps[_QUIET_STEPS : 2 * _QUIET_STEPS], gaps[2 * _QUIET_STEPS :])
    earlier, quiet, loading = map(statistics.fmean, periods)
    return earlier, quiet, loading


def _interference(server: Server, rounds: int) -> Figure:
    say(f"Decoding beside a load: {rounds} rounds")
    long = prompt("long", LONG_TOKENS)
    ask(server, long)
    steps = [_steps_around_a_load(server, long, f"decoder {each}") for each in range(rounds)]
    earlier, quiet, loading = zip(*steps, strict=True)
    name = "Time per token while a prefix loads, over before"
    figure = ratio_figure(name, loading, quiet, control=(earlier, quiet), most=1.05)
    return replace(figure, note=f"{LONG_TOKENS:,} tokens from Cache")


def _mean_first_token(server: Server, seed: int, result: Path, *, hits: bool) -> float:
    options = {
        "backend": "vllm",
        "model": SMALL_MODEL,
        "host": "127.0.0.1",
        "port": server.port,
        "dataset-name": "random",
        "num-prompts": CONCURRENT_PROMPTS,
        "random-input-len": CONCURRENT_TOKENS,
        "random-output-len": 2,
        "request-rate": "inf",
        "seed": seed,
        "result-filename": result,
    }
    flags = [f"--{key}={value}" for key, value in options.items()]
    before = Sources.so_far(server)
    run = subprocess.run(
        [str(VLLM), "bench", "serve", "--ignore-eos", "--save-result", *flags],
        env={**os.environ, **NO_TELEMETRY},
        capture_output=True,
        text=True,
    )
    if run.returncode:
        raise RuntimeError(f"vllm bench serve failed:\n{run.stderr[-3000:]}")
    report = json.loads(result.read_text())
    sources = Sources.so_far(server).since(before)
    if report["completed"] != CONCURRENT_PROMPTS or bool(sources.connector) != hits:
        raise RuntimeError(f"{report['completed']} prompts were answered, from {sources}")
    return float(report["mean_ttft_ms"]) / 1000


def _run_twice(server: Server, result: Path, repeats: int) -> Figure:
    """A third run is the control."""
    say("vllm bench serve, three times")
    runs = [
        [_mean_first_token(server, 123456 + each, result, hits=run > 0) for run in range(3)]
        for each in range(repeats)
    ]
    first, second, third = zip(*runs, strict=True)
    name = "vllm bench serve: mean first token, first run over second"
    figure = ratio_figure(name, first, second, control=(third, second), least=8)
    return replace(
        figure, note=f"{CONCURRENT_PROMPTS} prompts of {CONCURRENT_TOKENS} tokens at once"
    )


def measure(options: Options) -> list[Figure]:
    with engines(["--no-enable-prefix-caching"]) as side_by_side:
        side_by_side.start(PLAIN)
        side_by_side.start(_CONTROL)
        side_by_side.start(UCM, side_by_side.ucm_flags())
        side_by_side.wait_until_ready()
        ucm = side_by_side.servers[UCM]
        throughput = _throughput(side_by_side, BATCH_ROUNDS * options.repeats)
        memory = _memory(side_by_side)
        interference = _interference(ucm, LOAD_ROUNDS * options.repeats)
        twice = _run_twice(ucm, side_by_side.workspace.root / "serve.json", options.repeats)
    return [twice, interference, throughput, *memory]
