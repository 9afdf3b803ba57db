"""Hits on a trace of requests through a real tier, against LRU at the same capacity.

A trace has a JSON object on each line: `hash_ids` names the request's blocks, head first, and
`timestamp`, if there is one, is in milliseconds. Mooncake's FAST'25 traces have this form.
"""

import argparse
import json
import math
import os
import sys
import time
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bench.figures import Figure, markdown_table
from harness.workspace import Workspace, temporary_workspace
from ucm._core import Blocks, Layout, Memory, Store, leading_successes

_PERCENTS = (1, 2, 5, 10, 25, 50, 100)
_BLOCK_BYTES = 64
_LEAST_BUDGET = 1 << 20


class TraceError(ValueError):
    pass


@dataclass(frozen=True)
class Request:
    blocks: list[int]  # numbered from 0, in the order in which the trace first names them
    milliseconds: float | None


def _parse(line: bytes, numbers: dict[int, int]) -> Request:
    try:
        entry = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise TraceError(f"it is not JSON ({error}): give one object a line, in UTF-8") from None
    ids = entry.get("hash_ids") if isinstance(entry, dict) else None
    if not isinstance(ids, list) or any(type(each) is not int for each in ids):
        raise TraceError("it needs hash_ids, a list of whole numbers")
    stamp = entry.get("timestamp")
    if stamp is not None and (type(stamp) not in (int, float) or not 0 <= stamp < 9e12):
        raise TraceError(f"its timestamp is {stamp!r:.40}: give milliseconds, from 0 on")
    return Request([numbers.setdefault(each, len(numbers)) for each in ids], stamp)


def read_trace(path: Path) -> list[Request]:
    try:
        lines = path.read_bytes().splitlines()
    except OSError as error:
        raise TraceError(f"cannot read {path} ({error.strerror}): give a trace's path") from None
    numbers: dict[int, int] = {}
    requests = []
    for number, line in enumerate(lines, 1):
        try:
            if line.removeprefix(b"\xef\xbb\xbf").strip():
                requests.append(_parse(line, numbers))
        except TraceError as error:
            raise TraceError(f"{path}, line {number}: {error}") from None
    if not numbers:
        raise TraceError(f"{path} names no block: give a trace with hash_ids")
    return [request for request in requests if request.blocks]


def lru_hits(requests: Sequence[Request], capacity: int) -> int:
    """Tails go before heads, which is LRU at its best."""
    held: OrderedDict[int, None] = OrderedDict()
    hits = 0
    for request in requests:
        hits += leading_successes(np.array([(block in held) - 1 for block in request.blocks]))
        for block in reversed(request.blocks):
            held[block] = None
            held.move_to_end(block)
        while len(held) > capacity:
            held.popitem(last=False)
    return hits


def _times(requests: Sequence[Request]) -> list[int]:
    """The trace's own, with those that it leaves equal set a millisecond apart; or else zeros."""
    stamps = [request.milliseconds for request in requests if request.milliseconds is not None]
    if len(stamps) < len(requests):
        return [0] * len(requests)
    times = [0]
    for stamp in stamps:
        times.append(max(round(stamp * 1e6), times[-1] + 1_000_000))
    start = max(time.time_ns() - times[-1], 0)
    return [start + each for each in times[1:]]


def _request(store: Store, layout: Layout, blocks: Sequence[int], used_at_ns: int) -> int:
    """As an engine does: looks the prompt up, loads the hit and dumps the rest."""
    ids = np.zeros((len(blocks), 2), np.uint64)
    ids[:, 0] = blocks
    chain = Blocks(ids.tobytes(), used_at_ns=used_at_ns)
    pages = np.zeros((len(blocks), _BLOCK_BYTES), np.uint8)
    addresses = pages.ctypes.data + np.arange(len(blocks), dtype=np.uint64) * _BLOCK_BYTES
    hits = leading_successes(store.lookup_prefix(layout, chain).results())
    hits = leading_successes(
        store.load(layout, chain.cut(0, hits), Memory(addresses[:hits])).results()
    )
    store.dump(layout, chain.cut(hits, len(blocks)), Memory(addresses[hits:])).finish()
    return hits


def _open_cache(workspace: Workspace, budget: int) -> Store:
    config = workspace.store_config(
        store_pipeline="Cache", cache_buffer_capacity_gb=f"{budget}B", cache_stream_number="1"
    )
    return Store(config.items())


def _fit_cache(workspace: Workspace, layout: Layout, records: int) -> tuple[int, int]:
    """A budget for about this many records, and how many it holds. The pool's tables take some."""
    budget, room = _LEAST_BUDGET, 0
    for _ in range(6):
        if room:
            budget = max(math.ceil(budget * records / room), _LEAST_BUDGET)
        with closing(_open_cache(workspace, budget)) as store:
            _request(store, layout, [0], 0)
            stats = store.stats()
            room = stats.cache_capacity_bytes // stats.cache_used_bytes
        if records <= room <= records * 1.002:
            break
    return budget, room


def replay(requests: Sequence[Request], records: int, *, wall_clock: bool) -> tuple[int, int]:
    """The hits of a Cache of about this many records, and of LRU with exactly as many as it has."""
    layout = Layout([[_BLOCK_BYTES]])
    times = [0] * len(requests) if wall_clock else _times(requests)
    with temporary_workspace() as workspace:
        budget, room = _fit_cache(workspace, layout, records)
        with closing(_open_cache(workspace, budget)) as store:
            hits = sum(
                _request(store, layout, request.blocks, used_at_ns)
                for request, used_at_ns in zip(requests, times, strict=True)
            )
    return hits, lru_hits(requests, room)


def measure(
    trace: Path, percents: Sequence[int] = _PERCENTS, *, wall_clock: bool = False
) -> list[Figure]:
    requests = read_trace(trace)
    references = sum(len(request.blocks) for request in requests)
    distinct = 1 + max(max(request.blocks) for request in requests)
    figures = []
    for percent in percents:
        hits, lru = replay(requests, max(distinct * percent // 100, 1), wall_clock=wall_clock)
        points = 100 * (hits - lru) / references
        name = f"Hits against LRU, {trace.stem} at {percent}% capacity"
        detail = f"{hits / references:.2%} / {lru / references:.2%}"
        figures.append(Figure(name, f"{points:+.2f} points", "", ">= -0.5", points >= -0.5, detail))
        if percent == 2 and lru:
            figures.append(
                Figure(name, f"{hits / lru:.2f}", "", ">= 1.7", hits >= 1.7 * lru, detail)
            )
    return figures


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
