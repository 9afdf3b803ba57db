"""What the GPU benchmarks share."""

import time
from collections import defaultdict
from collections.abc import Callable

import torch

from bench.sparse.decode_batch import Shape
from ucm._transfer.path import Path, Transfer

_READY_SECONDS = 30
TINY_ATTENTION = Shape("a tiny model at 2k tokens", 2048, 4, 2, 64, torch.float32, 2)


class Stopwatch:
    def __init__(self, device: str) -> None:
        self._synchronize = torch.get_device_module(device).synchronize
        self._seconds: dict[str, list[float]] = defaultdict(list)

    def time(self, name: str, work: Callable[[], object]) -> None:
        self._synchronize()
        started = time.perf_counter()
        work()
        self._synchronize()
        self._seconds[name].append(time.perf_counter() - started)

    def after_warm_up(self) -> dict[str, list[float]]:
        return {name: series[1:] for name, series in self._seconds.items()}


def succeed(transfer: Transfer) -> None:
    if (error := transfer.results().min()) < 0:
        raise RuntimeError(f"a transfer failed with error {error}")


def wait_for_cache(path: Path) -> str:
    """It is allocated and pinned in the background. Returns how far that came."""
    started = time.monotonic()
    while True:
        stats, waited = path.store.stats(), time.monotonic() - started
        if stats.cache_ready_bytes >= stats.cache_capacity_bytes or waited > _READY_SECONDS:
            return (
                f"The {path.name} path has {stats.cache_ready_bytes >> 20} of Cache's "
                f"{stats.cache_capacity_bytes >> 20} MiB ready, after a wait of {waited:.1f} s"
            )
        time.sleep(0.05)
