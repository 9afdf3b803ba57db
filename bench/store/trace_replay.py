"""Hits on a trace of requests through a real tier, against LRU and against the targets."""

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from bench.common.figures import Figure, markdown_table
from ucm._cli.simulation import distinct_blocks, duration_days, max_hits, replay, replay_directory
from ucm._cli.trace import Request, TraceError, read_trace
from ucm._core import Layout, Store
from ucm._metrics import registry
from ucm._metrics.catalogue import Kind
from ucm.store._views.view import View
from ucm.store.pipeline.connector import UcmPipelineStore

_PERCENTS = (1, 2, 5, 10, 25, 50, 100)
_ESTIMATED_AT_PERCENT = 4
_FACTORS = ("0.5", "1", "2", "4")
_DIRECTORY_AT_PERCENT = 2
_SHARE_OF_WRITES = 0.25
_V1_BLOCKS, _V1_AT_PERCENT = 4, 2
# Percentages of hits for the two public traces, by the start of the file's name. All but the first
# three for agents are half a point under those of 0.2.0.
_LEAST_HITS = {
    "agent_trace": {1: 14, 2: 26, 5: 53, 10: 74.04, 25: 92.95, 50: 94.43, 100: 95.06},
    "conversation_trace": {
        1: 10.15,
        2: 13.79,
        5: 20.91,
        10: 28.47,
        25: 34.85,
        50: 35.81,
        100: 35.52,
    },
}
_LEAST_HITS_ON_BUDGET = {"conversation_trace": 21}


def _name(trace: Path) -> str:
    return trace.name.partition(".")[0]


def _hits_figure(name: str, percent: float, least: float | None, detail: str = "") -> Figure:
    if least is None:
        return Figure(name, f"{percent:.2f}%", detail=detail)
    return Figure(name, f"{percent:.2f}%", "", f">= {least}", percent >= least, detail)


def measure(trace: Path, percents: Sequence[int] = _PERCENTS) -> list[Figure]:
    requests = read_trace(trace)
    references = sum(len(request.blocks) for request in requests)
    distinct = distinct_blocks(requests)
    figures = []
    for percent in percents:
        point = replay(requests, max(distinct * percent // 100, 1))
        hits, lru = point.hits, point.lru_hits
        points = 100 * (hits - lru) / references
        name = f"Hits against LRU, {_name(trace)} at {percent}% capacity"
        detail = f"{hits / references:.2%} / {lru / references:.2%}"
        figures.append(Figure(name, f"{points:+.2f} points", "", ">= -0.5", points >= -0.5, detail))
        if percent == 2 and lru:
            figures.append(
                Figure(name, f"{hits / lru:.2f}", "", ">= 1.7", hits >= 1.7 * lru, detail)
            )
        if least := _LEAST_HITS.get(_name(trace), {}).get(percent):
            name = f"Hits, {_name(trace)} at {percent}% capacity"
            figures.append(_hits_figure(name, 100 * hits / references, least))
    return figures


def _hits_in_small_calls(store: Store, requests: Sequence[Request], _: Callable[[], None]) -> int:
    v1, hits = UcmPipelineStore._over(View(store, Layout([[64]]), "host"), {}), 0
    page = np.zeros(64, np.uint8)

    def calls(ids: list[bytes]) -> list[list[bytes]]:
        return [ids[at : at + _V1_BLOCKS] for at in range(0, len(ids), _V1_BLOCKS)]

    for request in requests:
        ids, found = [block.to_bytes(16, "little") for block in request.blocks], 0
        for call in calls(ids):
            found += (more := v1.lookup_on_prefix(call) + 1)
            if more < len(call):
                break
        for move, part in ((v1.load_data, ids[:found]), (v1.dump_data, ids[found:])):
            for call in calls(part):
                v1.wait(move(call, [0] * len(call), [[page.ctypes.data]] * len(call)))
        hits += found
    return hits


def measure_v1(trace: Path) -> list[Figure]:
    """V1 takes no times, so the trace passes as fast as it can."""
    requests = read_trace(trace)
    references = sum(len(request.blocks) for request in requests)
    records = max(distinct_blocks(requests) * _V1_AT_PERCENT // 100, 1)
    point = replay(requests, records, run=_hits_in_small_calls)
    name = f"Hits through V1, {_V1_BLOCKS} blocks a call, {_name(trace)} at {_V1_AT_PERCENT}%"
    lru = round(100 * point.lru_hits / references, 2)
    return [_hits_figure(name, 100 * point.hits / references, lru, "the target is LRU's")]


def measure_directory(trace: Path) -> list[Figure]:
    """A small directory, and then an unlimited one that gets a share of the writes."""
    requests = read_trace(trace)
    references = sum(len(request.blocks) for request in requests)
    distinct, days = distinct_blocks(requests), duration_days(requests)
    point = replay_directory(requests, max(distinct * _DIRECTORY_AT_PERCENT // 100, 1))
    name = f"Hits in a directory, {_name(trace)} at {_DIRECTORY_AT_PERCENT}% capacity"
    figures = [_hits_figure(name, 100 * point.hits / references, None)]
    if not days:
        return figures
    # A budget lends up to half an hour's writes, so it is lowered until the trace keeps to them.
    allowed = distinct * _SHARE_OF_WRITES
    daily = allowed / days
    while (writes := (point := replay_directory(requests, distinct, daily)).writes or 0) > allowed:
        daily *= 0.995 * allowed / writes
    name = f"Hits with {_SHARE_OF_WRITES:.0%} of the writes and no limit of size, {_name(trace)}"
    detail = f"{writes / distinct:.1%} written; {max_hits(requests) / references:.2%} with all"
    least = _LEAST_HITS_ON_BUDGET.get(_name(trace))
    return [*figures, _hits_figure(name, 100 * point.hits / references, least, detail)]


def measure_estimate(trace: Path) -> list[Figure]:
    """Cache's estimated hit ratio at the trace's end, minus the second half's actual one.

    The two can only agree for a trace whose load holds up until its end."""
    requests = read_trace(trace)
    first, second = requests[: len(requests) // 2], requests[len(requests) // 2 :]
    references = sum(len(request.blocks) for request in second)
    records = max(distinct_blocks(requests) * _ESTIMATED_AT_PERCENT // 100, 1)
    replay(requests, records)
    estimates = {factor: _estimate(factor) for factor in _FACTORS}
    figures = []
    for factor, estimate in estimates.items():
        capacity = round(records * float(factor))
        actual = (replay(requests, capacity).hits - replay(first, capacity).hits) / references
        name = f"Estimated less true hits, {_name(trace)} at {factor} x {_ESTIMATED_AT_PERCENT}%"
        error, detail = 100 * (estimate - actual), f"{estimate:.1%} - {actual:.1%}"
        figures.append(
            Figure(name, f"{error:+.1f} points", "", "within 2", abs(error) <= 2, detail)
        )
    return figures


def _estimate(factor: str) -> float:
    gauge = registry.series(Kind.GAUGE, "estimated_hit_ratio", f"Cache,{factor}")
    assert gauge is not None
    return registry.read(gauge, takes=False).values[0]


def measure_all(trace: Path) -> list[Figure]:
    return measure(trace) + measure_v1(trace) + measure_estimate(trace) + measure_directory(trace)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument(
        "--percent",
        type=int,
        nargs="+",
        choices=range(1, 101),
        default=_PERCENTS,
        metavar="N",
        help="capacities, as shares of the trace's distinct blocks",
    )
    arguments = parser.parse_args()
    os.environ.setdefault("UC_LOGGER_LEVEL", "warning")
    try:
        figures = measure(arguments.trace, arguments.percent)
    except TraceError as error:
        sys.exit(str(error))
    print(markdown_table(figures))


if __name__ == "__main__":
    main()
