"""Stores side by side on one KV buffer and one disk, and the trials that they are timed in."""

import mmap
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from bench.common.environments import OURS, PEERS, UPSTREAM, Remote
from bench.common.figures import UCM, UCM_AGAIN
from bench.common.page_cache import drop_from_page_cache, read_into_page_cache
from bench.store import drivers, real_kv
from bench.store.drivers import Setup, data_files
from bench.store.kv_buffer import KvBuffer, Shape
from harness.workspace import Workspace, temporary_workspace

VLLM, LMCACHE, UPSTREAM_UCM, FIO = "vLLM", "LMCache", "upstream", "fio"
_DRIVERS = {
    UCM: (OURS, drivers.Ucm),
    UCM_AGAIN: (OURS, drivers.Ucm),
    VLLM: (PEERS, drivers.VllmFs),
    LMCACHE: (PEERS, drivers.LmcacheFs),
    UPSTREAM_UCM: (UPSTREAM, drivers.Upstream),
    FIO: (OURS, drivers.Fio),
}
_SWEEP_TRIALS = 3

Settings = Mapping[str, Any]


def _touch_free_memory(size: int) -> None:
    """A virtual machine may hand free pages back to its host, which makes their next use slow."""
    with mmap.mmap(-1, size, mmap.MAP_PRIVATE) as memory:
        memory.madvise(mmap.MADV_HUGEPAGE)
        memory[:: mmap.PAGESIZE] = bytes(len(range(0, size, mmap.PAGESIZE)))


class StoreRunner:
    def __init__(self, name: str, buffer: KvBuffer, workspace: Workspace) -> None:
        self.name = name
        self._buffer = buffer
        self._workspace = workspace
        self._start()

    def _start(self) -> None:
        self._remote = Remote(*_DRIVERS[self.name], [self._buffer.descriptor])

    def close(self) -> None:
        self._remote.close()

    @contextmanager
    def opened(self, shape: Shape, settings: Settings, *, direct: bool = False) -> Iterator[None]:
        self._directory = Path(tempfile.mkdtemp(dir=self._workspace.root))
        self._size = shape.size
        self._has_files = False
        setup = Setup(self._directory, self._workspace.pools, shape, direct, settings)
        self._remote.call("open", self._buffer.descriptor, setup)
        yield
        if self.name == UPSTREAM_UCM:  # it takes longer to close than to start again
            self.close()
            self._start()
        else:
            self._remote.call("close")
        shutil.rmtree(self._directory)

    def fastest(
        self, trial: "Trial", shape: Shape, candidates: Sequence[Settings], *, direct: bool
    ) -> Settings:
        def seconds(settings: Settings) -> float:
            with self.opened(shape, settings, direct=direct):
                return statistics.median_low(trial(self) for _ in range(1 + _SWEEP_TRIALS))

        return min(candidates, key=seconds) if len(candidates) > 1 else candidates[0]

    def fill(self, shape: Shape) -> None:
        """The buffer, which all runners share."""
        if shape.heads:
            self._buffer.fill(shape, real_kv.sample())

    def save(self) -> float:
        """The files are gone before their write-back could disturb the next store."""
        _touch_free_memory(self._size * 5 // 4)
        seconds = self._time("save")
        if sum(file.stat().st_size for file in data_files(self._directory)) < self._size // 4:
            raise RuntimeError(f"{self.name} did not write all its blocks")
        self._remote.call("clear")
        return seconds

    def load_from_page_cache(self) -> float:
        self._make_files()
        read_into_page_cache(data_files(self._directory))
        return self._checked_load()

    def load_from_disk(self) -> float:
        self._make_files()
        drop_from_page_cache(data_files(self._directory))
        return self._checked_load()

    def look_up(self) -> float:
        if not self._has_files:
            self._make_files()
        time.sleep(0.02)  # for what the last store does in the background
        return self._time("look_up")

    def look_up_again(self) -> float:
        """After a pause, most of a short call is the CPU's caches filling with its code."""
        self.look_up()
        return self._time("look_up")

    def _make_files(self) -> None:
        if not self._has_files:
            self._time("save")
            self._has_files = True
        self._remote.call("leave_only_files")

    def _checked_load(self) -> float:
        self._buffer.corrupt_target(self._size)
        seconds = self._time("load")
        if self.name != FIO and not self._buffer.target_matches(self._size):
            raise RuntimeError(f"{self.name} loaded wrong bytes")
        return seconds

    def _time(self, operation: str) -> float:
        return float(self._remote.call("time", operation))


Trial = Callable[[StoreRunner], float]


@contextmanager
def start_runners(peers: Sequence[str], size: int) -> Iterator[dict[str, StoreRunner]]:
    with ExitStack() as stack:
        workspace = stack.enter_context(temporary_workspace())
        buffer = KvBuffer.create(size)
        stack.callback(buffer.close)
        yield {
            name: stack.enter_context(closing(StoreRunner(name, buffer, workspace)))
            for name in (UCM, UCM_AGAIN, *peers)
        }
