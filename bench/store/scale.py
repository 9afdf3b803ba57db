"""A directory of 1,000,000 tiny records against one of 100,000, with no Cache in front.

A second directory of the smaller size is the control. Together they take 10 GB and 1.2M inodes.
"""

import argparse
import ctypes
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial

import numpy as np

from bench.common.figures import Figure, markdown_table, ratio_figure
from harness.workspace import Workspace, temporary_workspace
from ucm._core import Blocks, Layout, Memory, Store

_CHAIN_BLOCKS = 1000
_SAVED_BLOCKS = 100
_SERVED_BLOCKS = 16
_BLOCK_BYTES = 64
_ROUNDS = 11
_LOOKUPS_A_ROUND = 5


class _MallInfo(ctypes.Structure):
    _fields_ = (("figures", ctypes.c_size_t * 10),)


def _heap_bytes() -> int:
    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = _MallInfo
    mapped, in_use = 4, 7
    figures = mallinfo2().figures
    return int(figures[mapped] + figures[in_use])


def _wait_until_idle() -> None:
    """For scans, listings and touches, which would fall into the next store's timing."""
    busy = True
    while busy:
        before = time.process_time()
        time.sleep(0.3)
        busy = time.process_time() - before > 0.005


def _chain(number: int, blocks: int) -> Blocks:
    return Blocks(np.array([(number, block) for block in range(blocks)], np.uint64).tobytes())


class _Directory:
    def __init__(self, workspace: Workspace, records: int) -> None:
        self._workspace = workspace
        self._layout = Layout([[_BLOCK_BYTES]])
        self._pages = np.zeros((_CHAIN_BLOCKS, _BLOCK_BYTES), np.uint8)
        self._chains = self._new_chain = records // _CHAIN_BLOCKS
        self._asked = 0
        with closing(self.open("host")) as store:
            for number in range(self._chains):
                chain = _chain(number, _CHAIN_BLOCKS)
                store.dump(self._layout, chain, self._memory(chain)).finish()

    def open(self, device: str) -> Store:
        config = self._workspace.store_config(
            store_pipeline="Posix", posix_capacity_gb="1TB", device=device
        )
        return Store(config.items())

    def _memory(self, chain: Blocks) -> Memory:
        offsets = np.arange(len(chain), dtype=np.uint64) * _BLOCK_BYTES
        return Memory(self._pages.ctypes.data + offsets)

    def _stored_chain(self, blocks: int) -> Blocks:
        """Another each time, so that no lookup finds what the one before it left in a cache."""
        self._asked += 1
        return _chain(self._asked % self._chains, blocks)

    def _find(self, scheduler: Store, chain: Blocks) -> None:
        if (scheduler.lookup_prefix(self._layout, chain).results() < 0).any():
            raise RuntimeError("a record that was stored is missing: is the disk full?")

    def time_lookup(self, scheduler: Store) -> float:
        chains = [self._stored_chain(_CHAIN_BLOCKS) for _ in range(_LOOKUPS_A_ROUND)]
        started = time.perf_counter()
        for chain in chains:
            self._find(scheduler, chain)
        return (time.perf_counter() - started) / len(chains)

    def time_save(self, worker: Store) -> float:
        self._new_chain += 1
        chain = _chain(self._new_chain, _SAVED_BLOCKS)
        started = time.perf_counter()
        worker.dump(self._layout, chain, self._memory(chain)).finish()
        return time.perf_counter() - started

    def time_start(self) -> float:
        chain = self._stored_chain(_SERVED_BLOCKS)
        started = time.perf_counter()
        with closing(self.open("host")) as worker, closing(self.open("none")) as scheduler:
            self._find(scheduler, chain)
            worker.load(self._layout, chain, self._memory(chain)).finish()
            return time.perf_counter() - started


def _ratio(name: str, timers: Sequence[Callable[[], float]], rounds: int) -> Figure:
    """The timers are for the large directory, the small one and the control."""
    seconds: list[list[float]] = [[] for _ in timers]
    for turn in range(rounds + 1):
        for step in range(len(timers)):
            place = (turn + step) % len(timers)
            _wait_until_idle()
            seconds[place].append(timers[place]())
    large, small, control = (series[1:] for series in seconds)
    return ratio_figure(name, large, small, control=(control, small), most=1.5)


@contextmanager
def _opened(
    directories: Sequence[_Directory], device: str
) -> Iterator[list[tuple[_Directory, Store]]]:
    with ExitStack() as stack:
        yield [(each, stack.enter_context(closing(each.open(device)))) for each in directories]


def _index_figure(directory: _Directory, records: int) -> Figure:
    before = _heap_bytes()
    with closing(directory.open("none")):
        _wait_until_idle()
        each = (_heap_bytes() - before) / records
    name = f"Bytes of index a record, at {records:,}"
    return Figure(name, f"{each:.0f}", target="< 100", met=each < 100, detail="a handle's heap")


def measure(records: int = 1_000_000, rounds: int = _ROUNDS) -> list[Figure]:
    sizes = (records, records // 10, records // 10)
    against = f"at {sizes[0]:,} records over {sizes[1]:,}"
    with ExitStack() as stack:
        directories = [_Directory(stack.enter_context(temporary_workspace()), n) for n in sizes]
        os.sync()
        figures = [_index_figure(directories[0], records)]
        with _opened(directories, "none") as stores:
            timers = [partial(each.time_lookup, store) for each, store in stores]
            figures.append(_ratio(f"Lookup of {_CHAIN_BLOCKS:,} blocks, {against}", timers, rounds))
        with _opened(directories, "host") as stores:
            timers = [partial(each.time_save, store) for each, store in stores]
            figures.append(_ratio(f"Save of {_SAVED_BLOCKS} blocks, {against}", timers, rounds))
        starts = [each.time_start for each in directories]
        figures.append(_ratio(f"From opening to the first load, {against}", starts, rounds))
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=1_000_000, help="in the larger directory")
    parser.add_argument("--rounds", type=int, default=_ROUNDS)
    arguments = parser.parse_args()
    if arguments.records < 1 or arguments.records % (10 * _CHAIN_BLOCKS) or arguments.rounds < 2:
        parser.error(f"give a multiple of {10 * _CHAIN_BLOCKS} records, and 2 rounds or more")
    os.environ.setdefault("UC_LOGGER_LEVEL", "warning")
    print(markdown_table(measure(arguments.records, arguments.rounds)))


if __name__ == "__main__":
    main()
