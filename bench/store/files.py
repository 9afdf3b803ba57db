"""Saves, loads and lookups of files, against the peers' file stores."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

from bench.common.environments import RemoteError
from bench.common.figures import UCM, UCM_AGAIN, Figure, speed_figure
from bench.common.options import Options
from bench.common.trials import interleave, say
from bench.store.kv_buffer import SHAPES, Shape
from bench.store.runner import (
    FIO,
    LMCACHE,
    UPSTREAM_UCM,
    VLLM,
    Settings,
    StoreRunner,
    Trial,
    start_runners,
)

_PEERS = (VLLM, LMCACHE, UPSTREAM_UCM)
_CORES = len(os.sched_getaffinity(0))
_SWEEP_BYTES = 192 << 20
_LOOKUP_BLOCKS = 1000
_LOOKUPS = {"after a pause": StoreRunner.look_up, "twice running": StoreRunner.look_up_again}


def _thread_settings(peer: str, threads: int) -> Settings:
    keys = {
        VLLM: ["threads"],
        LMCACHE: ["num_workers", "num_read_workers"],
        UPSTREAM_UCM: ["posix_data_trans_concurrency"],
    }
    return dict.fromkeys(keys[peer], threads)


def _transfer_candidates(peer: str, shape: Shape, direct: bool) -> list[Settings]:
    if peer == FIO:
        depths = (("256k", 8), ("1M", 4), ("1M", 32), ("4M", 4), ("4M", 32))
        return [{"ioengine": "libaio", "bs": size, "iodepth": depth} for size, depth in depths]
    counts = (_CORES, 4 * _CORES, 16 * _CORES)
    threads = [_thread_settings(peer, count) for count in counts]
    if peer == UPSTREAM_UCM and direct:
        threads.append({"posix_io_engine": "aio"})
    file_blocks = sorted({1, shape.record_blocks})
    return [{**each, "blocks_per_file": blocks} for blocks in file_blocks for each in threads]


def _lookup_candidates(peer: str, shape: Shape, _direct: bool) -> list[Settings]:
    key = {LMCACHE: "num_workers", UPSTREAM_UCM: "posix_lookup_concurrency"}.get(peer)
    threads = [{key: count} for count in (1, _CORES, 4 * _CORES)] if key else [{}]
    return [{**each, "blocks_per_file": shape.record_blocks} for each in threads]


@dataclass(frozen=True)
class _Row:
    name: str
    trial: Trial
    least: float | None
    direct: bool = False
    through_cache: bool = False
    candidates: Callable[[str, Shape, bool], list[Settings]] = _transfer_candidates


def _describe(settings: Settings) -> str:
    return " ".join(f"{key}={value}" for key, value in settings.items())


def _compare(
    row: _Row, shape: Shape, runners: Mapping[str, StoreRunner], options: Options, rounds: int
) -> Figure:
    runners[UCM].fill(shape)
    say(f"{row.name}: finding each peer's best settings")
    small = shape.with_size(min(shape.size, _SWEEP_BYTES))
    best = {
        name: each.fastest(
            row.trial, small, row.candidates(name, shape, row.direct), direct=row.direct
        )
        for name, each in runners.items()
        if name not in (UCM, UCM_AGAIN)
    }
    ours = dict(options.settings)
    if row.through_cache:
        capacity = f"{shape.size * 5 // 4 + (64 << 20)}B"
        ours = {"store_pipeline": "Cache|Posix", "cache_buffer_capacity_gb": capacity, **ours}
    say(f"{row.name}: {rounds} rounds")
    os.sync()
    with ExitStack() as stack:
        for name, each in runners.items():
            stack.enter_context(each.opened(shape, best.get(name, ours), direct=row.direct))
        trials = {name: functools.partial(row.trial, each) for name, each in runners.items()}
        samples = interleave(trials, rounds)
    note = "; ".join(f"{name} {_describe(settings)}" for name, settings in best.items())
    size = 0 if row.trial in _LOOKUPS.values() else shape.size
    return speed_figure(row.name, samples, least=row.least, size=size, note=note)


def _shapes(options: Options) -> list[Shape]:
    return [SHAPES[name].with_size(options.size) for name in options.shapes]


def _transfers(rows: Sequence[_Row], peers: Sequence[str], options: Options) -> list[Figure]:
    shapes = _shapes(options)
    with start_runners(peers, max(shape.size for shape in shapes)) as runners:
        return [
            _compare(
                replace(row, name=f"{row.name}, {shape}"), shape, runners, options, options.rounds
            )
            for row in rows
            for shape in shapes
        ]


def measure_saves(options: Options) -> list[Figure]:
    return _transfers([_Row("Save to the page cache", StoreRunner.save, 0.95)], _PEERS, options)


def measure_loads(options: Options) -> list[Figure]:
    row = _Row("Load from the page cache", StoreRunner.load_from_page_cache, 0.95)
    return _transfers([row], _PEERS, options)


def measure_direct_loads(options: Options) -> list[Figure]:
    row = _Row("Direct load", StoreRunner.load_from_disk, 1.1, direct=True)
    return _transfers([row], (*_PEERS, FIO), options)


def _upstream_cache() -> Figure:
    shape = Shape(1, 4096, 1, 1)
    settings = {
        "store_pipeline": "Cache|Posix",
        "share_buffer_enable": False,
        "unique_id": "bench",
        "cache_buffer_capacity_gb": 1,
    }
    try:
        with (
            start_runners([UPSTREAM_UCM], shape.size) as runners,
            runners[UPSTREAM_UCM].opened(shape, settings),
        ):
            reason = "its Cache copies to a GPU's memory, and these blocks are in the host's"
    except RemoteError as error:
        reason = f"its Cache does not start ({error})"
    return Figure("Cache|Posix against upstream's", "not measurable", target=">= 2", detail=reason)


def measure_pipeline(options: Options) -> list[Figure]:
    trials = {"save": StoreRunner.save, "load of files": StoreRunner.load_from_page_cache}
    rows = [
        _Row(f"Cache|Posix {name} against Posix alone", trial, None, through_cache=True)
        for name, trial in trials.items()
    ]
    return [_upstream_cache(), *_transfers(rows, [UPSTREAM_UCM], options)]


def measure_lookups(options: Options) -> list[Figure]:
    shapes = [Shape(1, 4096, record_blocks, _LOOKUP_BLOCKS) for record_blocks in (8, 1)]
    row = functools.partial(_Row, least=10, through_cache=True, candidates=_lookup_candidates)
    with start_runners(_PEERS, shapes[0].size) as runners:
        return [
            _compare(
                row(f"Look up 1,000 blocks, {shape.record_blocks} to a file, {when}", trial),
                shape,
                runners,
                options,
                5 * options.rounds,
            )
            for shape in shapes
            for when, trial in _LOOKUPS.items()
        ]
