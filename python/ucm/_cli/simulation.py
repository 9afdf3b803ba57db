"""A trace's hits through a real tier of tiny records, and through LRU at the same capacity."""

import math
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np

from ucm._cli.trace import Request
from ucm._cli.workspace import POOLS, Workspace, temporary_workspace
from ucm._core import Blocks, Layout, Memory, Store, leading_successes
from ucm._metrics import registry
from ucm._metrics.catalogue import Kind
from ucm._shared_memory import room_for_a_pool

_BLOCK_BYTES = 64
_MIN_BUDGET = 1 << 20
_POOL_BYTES_PER_RECORD = 17 << 10
_MAX_RECORDS = 1 << 16  # 1 GiB of pool
_MAX_FILES = 1 << 18  # 2 GiB
_FILE_BYTES = 8192
_BUCKETS, _BUCKET_BYTES = 4096, 4096
MIN_DAILY_WRITES = _MIN_BUDGET // _FILE_BYTES
_GOLDEN = 0x9E3779B97F4A7C15


@dataclass(frozen=True)
class Point:
    capacity: int  # in blocks, as the pool had it
    hits: int
    lru_hits: int
    sampling: int = 1  # one block in this many was replayed
    writes: int | None = None  # of blocks, to a directory


def distinct_blocks(requests: Sequence[Request]) -> int:
    return len({block for request in requests for block in request.blocks})


def duration_days(requests: Sequence[Request]) -> float:
    """0 unless every request has a time."""
    stamps = [request.milliseconds for request in requests if request.milliseconds is not None]
    return (max(stamps) - min(stamps)) / 86_400_000 if len(stamps) == len(requests) else 0


def max_hits(requests: Sequence[Request]) -> int:
    """With no eviction."""
    return lru_hits(requests, distinct_blocks(requests))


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


def _request(store: Store, layout: Layout, request: Request, used_at_ns: int) -> int:
    """As an engine does: looks the prompt up, loads the hit and dumps the rest."""
    blocks = request.blocks
    ids = np.zeros((len(blocks), 2), np.uint64)
    ids[:, 0] = blocks
    chain = Blocks(ids.tobytes(), used_at_ns=used_at_ns, tenant=request.tenant)
    pages = np.zeros((len(blocks), _BLOCK_BYTES), np.uint8)
    addresses = pages.ctypes.data + np.arange(len(blocks), dtype=np.uint64) * _BLOCK_BYTES
    hits = leading_successes(store.lookup_prefix(layout, chain).results())
    hits = leading_successes(
        store.load(layout, chain.cut(0, hits), Memory(addresses[:hits])).results()
    )
    store.dump(layout, chain.cut(hits, len(blocks)), Memory(addresses[hits:])).finish()
    return hits


def _open_cache(workspace: Workspace, budget: int, quota: float = 1) -> Store:
    config = workspace.store_config(
        store_pipeline="Cache",
        cache_buffer_capacity_gb=f"{budget}B",
        cache_stream_number="1",
        tenant_quota=str(quota),
    )
    return Store(config.items())


def _fit_cache(workspace: Workspace, layout: Layout, records: int) -> tuple[int, int]:
    """A budget for about this many records, and how many it holds. The pool's tables take some."""
    budget, capacity = _MIN_BUDGET, 0
    for _ in range(6):
        if capacity:
            budget = max(math.ceil(budget * records / capacity), _MIN_BUDGET)
        with closing(_open_cache(workspace, budget)) as store:
            _request(store, layout, Request([0]), 0)
            stats = store.stats()
            capacity = stats.cache_capacity_bytes // stats.cache_used_bytes
        if records <= capacity <= records * 1.002:
            break
    return budget, capacity


def _hits(store: Store, requests: Sequence[Request], advance: Callable[[], None]) -> int:
    layout, hits = Layout([[_BLOCK_BYTES]]), 0
    for request, used_at_ns in zip(requests, _times(requests), strict=True):
        hits += _request(store, layout, request, used_at_ns) if request.blocks else 0
        advance()
    return hits


def replay(
    requests: Sequence[Request],
    records: int,
    advance: Callable[[], None] = lambda: None,
    quota: float = 1,
    run: Callable[[Store, Sequence[Request], Callable[[], None]], int] = _hits,
) -> Point:
    """Through a Cache of about this many records. LRU gets exactly as many as that has."""
    with temporary_workspace() as workspace:
        budget, capacity = _fit_cache(workspace, Layout([[_BLOCK_BYTES]]), records)
        with closing(_open_cache(workspace, budget, quota)) as store:
            hits = run(store, requests, advance)
    return Point(capacity, hits, lru_hits(requests, capacity))


def _saved_files() -> int:
    counter = registry.series(Kind.COUNTER, "saved_bytes", "Posix")
    assert counter is not None
    return round(registry.read(counter, takes=False).values[0] / _FILE_BYTES)


def replay_directory(
    requests: Sequence[Request],
    records: int,
    daily_writes: float = 0,
    advance: Callable[[], None] = lambda: None,
    quota: float = 1,
) -> Point:
    """Through a directory of about this many records, which may write `daily_writes` a day."""
    buckets = _BUCKETS * -math.expm1(-records / _BUCKETS)  # that have a record
    budget = max(round(records * _FILE_BYTES + buckets * _BUCKET_BYTES), _MIN_BUDGET)
    holds_all = records >= distinct_blocks(requests)
    with temporary_workspace() as workspace:
        config = workspace.store_config(
            store_pipeline="Posix",
            storage_backends=str(workspace.pools),  # a disk would take ten times as long
            posix_capacity_gb="0" if holds_all else f"{budget}B",
            posix_daily_write_gb=f"{math.ceil(daily_writes * _FILE_BYTES)}B",
            posix_data_trans_concurrency="1",
            tenant_quota=str(quota),
        )
        with closing(Store(config.items())) as store:
            before = _saved_files()
            hits = _hits(store, requests, advance)
            writes = _saved_files() - before
    return Point(records, hits, lru_hits(requests, records), writes=writes)


def estimate_directory(
    requests: Sequence[Request], records: int, daily_writes: float, advance: Callable[[], None]
) -> Point:
    """As `estimate` does for Cache."""
    affordable = room_for_a_pool(POOLS) // 4 // (_FILE_BYTES + _BUCKET_BYTES)
    sampling = math.ceil(records / max(min(affordable, _MAX_FILES), MIN_DAILY_WRITES))
    writes = max(daily_writes / sampling, MIN_DAILY_WRITES) if daily_writes else 0
    return _sampled(
        requests,
        sampling,
        lambda sample: replay_directory(sample, math.ceil(records / sampling), writes, advance),
    )


def max_records() -> int:
    """That a replay may hold, leaving most of shared memory to the servers beside it."""
    affordable = room_for_a_pool(POOLS) // 4 // _POOL_BYTES_PER_RECORD
    return max(min(affordable, _MAX_RECORDS), _MIN_BUDGET // _POOL_BYTES_PER_RECORD)


def estimate(
    requests: Sequence[Request], records: int, cap: int, advance: Callable[[], None] = lambda: None
) -> Point:
    """Past `cap` records, replays a share of the blocks through that share of the capacity."""
    sampling = math.ceil(records / cap)
    return _sampled(
        requests, sampling, lambda sample: replay(sample, records // sampling, advance=advance)
    )


def _sampled(
    requests: Sequence[Request], sampling: int, run: Callable[[Sequence[Request]], Point]
) -> Point:
    """Only the hits that eviction loses are scaled up: a block that all requests have is never
    lost, so it cannot skew the result by falling in or out of the sample."""
    if sampling == 1:
        return run(requests)
    share = 2**64 // sampling
    sample = [
        replace(each, blocks=[block for block in each.blocks if block * _GOLDEN % 2**64 < share])
        for each in requests
    ]
    point = run(sample)
    ceiling, sampled_ceiling = max_hits(requests), max_hits(sample)
    hits, lru = (
        max(ceiling - (sampled_ceiling - found) * sampling, 0)
        for found in (point.hits, point.lru_hits)
    )
    return Point(
        point.capacity * sampling, hits, lru, sampling, point.writes and point.writes * sampling
    )
