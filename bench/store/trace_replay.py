"""Hits on a trace of requests through a real tier, against LRU and against the targets."""

import argparse
import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from bench.common.figures import Figure, markdown_table
from ucm._cli.simulation import distinct_blocks, replay
from ucm._cli.trace import TraceError, read_trace
from ucm._metrics import registry
from ucm._metrics.catalogue import Kind

_PERCENTS = (1, 2, 5, 10, 25, 50, 100)
_ESTIMATED_AT_PERCENT = 4
_FACTORS = ("0.5", "1", "2", "4")


def measure(
    trace: Path, percents: Sequence[int] = _PERCENTS, *, wall_clock: bool = False
) -> list[Figure]:
    requests = read_trace(trace)
    if wall_clock:
        requests = [replace(each, milliseconds=None) for each in requests]
    references = sum(len(request.blocks) for request in requests)
    distinct = distinct_blocks(requests)
    figures = []
    for percent in percents:
        point = replay(requests, max(distinct * percent // 100, 1))
        hits, lru = point.hits, point.lru_hits
        points = 100 * (hits - lru) / references
        name = f"Hits against LRU, {trace.stem} at {percent}% capacity"
        detail = f"{hits / references:.2%} / {lru / references:.2%}"
        figures.append(Figure(name, f"{points:+.2f} points", "", ">= -0.5", points >= -0.5, detail))
        if percent == 2 and lru:
            figures.append(
                Figure(name, f"{hits / lru:.2f}", "", ">= 1.7", hits >= 1.7 * lru, detail)
            )
    return figures


def measure_estimate(trace: Path) -> list[Figure]:
    """Cache's estimated hit ratio at the trace's end, minus the second half's actual one."""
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
        name = f"Estimated hits at {factor} times a capacity of {_ESTIMATED_AT_PERCENT}%, less true"
        error = f"{100 * (estimate - actual):+.1f} points"
        figures.append(Figure(name, error, detail=f"{estimate:.1%} - {actual:.1%}"))
    return figures


def _estimate(factor: str) -> float:
    gauge = registry.series(Kind.GAUGE, "estimated_hit_ratio", f"Cache,{factor}")
    assert gauge is not None
    return registry.read(gauge, takes=False).values[0]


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
    parser.add_argument(
        "--wall-clock", action="store_true", help="give the store no times, as the V1 API does"
    )
    arguments = parser.parse_args()
    os.environ.setdefault("UC_LOGGER_LEVEL", "warning")
    try:
        figures = measure(arguments.trace, arguments.percent, wall_clock=arguments.wall_clock)
    except TraceError as error:
        sys.exit(str(error))
    print(markdown_table(figures))


if __name__ == "__main__":
    main()
