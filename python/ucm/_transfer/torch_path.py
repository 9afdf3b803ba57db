"""The path for any accelerator that torch drives: a gather on the device, one copy through pinned
memory, and the store's host device from there. Its records are byte for byte the native path's."""

import errno
import inspect
import itertools
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from ucm._core import Blocks, Layout, Memory, Results, Settings, Store, Task
from ucm._errors import BadInputError
from ucm._transfer.path import Path, Share, Transfer, shard_range
from ucm.logger import init_logger

logger = init_logger(__name__)

_ROUND_BYTES = 16 << 20  # or one record, if that is larger
_WORD = torch.int64


def _in_words(view: torch.Tensor) -> torch.Tensor:
    """Indexing kernels move one element a thread, so wider elements are faster."""
    sizes = (view.shape[1], view.stride(0), int(view.storage_offset()))
    return view if any(size % _WORD.itemsize for size in sizes) else view.view(_WORD)


def _one_behind(rounds: Iterator[Any]) -> Iterator[Any]:
    """Gives each only once the next has started, so that the two overlap."""
    return (earlier for earlier, _ in itertools.pairwise(itertools.chain(rounds, [None])))


class _Packing:
    """How a round of a share's blocks lies in a buffer: by segment, a row for each block."""

    def __init__(self, share: Share, shard: int | None) -> None:
        self.layout = share.layout
        self.shards = shard_range(shard)
        segments = share.pages.segments[share.pages.segments_of(shard)]
        self.sizes = np.array([segment.shape[1] for segment in segments], np.uint64)
        record_bytes = int(self.sizes.sum()) * self.layout.record_blocks
        self.round_blocks = max(1, _ROUND_BYTES // record_bytes) * self.layout.record_blocks
        self.round_bytes = int(self.offsets(self.round_blocks)[-1])
        self._words = [_in_words(segment) for segment in segments]

    def offsets(self, blocks: int) -> np.ndarray[Any, Any]:
        """Where each segment's rows start in a buffer, and where the last ends."""
        words = -(-self.sizes.astype(np.int64) * blocks // _WORD.itemsize)
        return np.concatenate(([0], np.cumsum(words * _WORD.itemsize))).astype(np.uint64)

    def pairs(
        self, buffer: torch.Tensor, blocks: int
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Each segment's pages, and its rows in the buffer."""
        starts = self.offsets(blocks)[:-1].tolist()
        for pages, start, size in zip(self._words, starts, self.sizes.tolist(), strict=True):
            yield pages, buffer[start : start + blocks * size].view(pages.dtype).view(blocks, -1)


class _Job:
    def __init__(
        self, packing: _Packing, blocks: Blocks, block_ids: np.ndarray[Any, Any], fence: Any
    ) -> None:
        self.packing = packing
        self.blocks = blocks
        self.block_ids = block_ids
        self.fence = fence
        self.outcome: Results = np.full(len(blocks), -errno.ECANCELED, np.int32)
        self.submitted = time.monotonic()
        self.cancelled = False
        self.tasks: list[Task] = []  # the latest two, one for each host buffer
        self.ended = threading.Event()

    def wait(self, seconds: float | None = None) -> bool:
        return self.ended.wait(seconds)

    def cancel(self) -> None:
        self.cancelled = True
        for task in self.tasks:
            task.cancel()

    def start(
        self, operation: Callable[[Layout, Blocks, Memory], Task], blocks: Blocks, memory: Memory
    ) -> Task:
        task = operation(self.packing.layout, blocks, memory)
        self.tasks = [*self.tasks[-1:], task]
        if self.cancelled:  # too soon to reach this one
            task.cancel()
        return task

    def results(self) -> Results:
        self.ended.wait()
        return self.outcome


class _Copier:
    """A thread, a stream and buffers for one direction. While the store works on one host buffer,
    the device works on the other."""

    def __init__(self, shares: Sequence[Share], name: str) -> None:
        self._packings = {
            (share, shard): _Packing(share, shard)
            for share in shares
            for shard in (None, *range(len(share.pages.shards)))
        }
        size = max(packing.round_bytes for packing in self._packings.values())
        self._device = shares[0].pages.device
        self._module = torch.get_device_module(self._device)
        self._stream = self._module.Stream()
        can_sleep = "blocking" in inspect.signature(self._module.Event).parameters
        self._drained = self._module.Event(blocking=True) if can_sleep else self._module.Event()
        self._staging = torch.empty(size, dtype=torch.uint8, device=self._device)
        pinned = self._device.type != "cpu"
        self._hosts = [
            torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=pinned) for _ in range(2)
        ]
        self._thread = ThreadPoolExecutor(1, name)
        self._closing = False
        self._hand_off_timed_out = 0.0  # when the latest did

    def submit(
        self,
        work: Callable[[Store, _Job], None],
        store: Store,
        share: Share,
        blocks: Blocks,
        block_ids: Sequence[int],
        shard: int | None = None,
    ) -> _Job:
        if len(blocks) != len(block_ids):
            raise BadInputError(f"{len(blocks)} ids need as many blocks, not {len(block_ids)}")
        fence = self._module.Event()
        fence.record()
        job = _Job(self._packings[share, shard], blocks, share.pages.checked(block_ids), fence)
        self._thread.submit(self._run, work, store, job)
        return job

    def close(self) -> None:
        self._closing = True
        self._thread.shutdown()

    def load(self, store: Store, job: _Job) -> None:
        started = (
            (job.start(store.load, blocks, memory), span, host)
            for span, blocks, host, memory in self._rounds(job)
        )
        for task, span, host in _one_behind(started):
            results = task.results()
            loaded = np.flatnonzero(results >= 0)
            index = self._index(job.block_ids[span][loaded])
            rows = slice(None) if len(loaded) == len(results) else self._index(loaded)
            self._staging[: len(host)].copy_(host, non_blocking=True)
            for pages, staged in job.packing.pairs(self._staging, len(results)):
                pages.index_copy_(0, index, staged[rows])
            self._drain()
            job.outcome[span] = results

    def dump(self, store: Store, job: _Job) -> None:
        for span, task in _one_behind(self._start_dumps(store, job)):
            job.outcome[span] = task.results()
            if job.blocks.hand_off and -errno.ETIMEDOUT in job.outcome[span]:
                self._hand_off_timed_out = time.monotonic()

    def _start_dumps(self, store: Store, job: _Job) -> Iterator[tuple[slice, Task]]:
        for span, blocks, host, memory in self._rounds(job):
            if job.submitted < self._hand_off_timed_out:
                break  # or each round in the queue would hold its blocks for a deadline of its own
            index = self._index(job.block_ids[span])
            for pages, staged in job.packing.pairs(self._staging, len(blocks)):
                torch.index_select(pages, 0, index, out=staged)
            host.copy_(self._staging[: len(host)], non_blocking=True)
            self._drain()
            yield span, job.start(store.dump, blocks, memory)

    def _run(self, work: Callable[[Store, _Job], None], store: Store, job: _Job) -> None:
        try:
            if self._device.index is not None:
                self._module.set_device(self._device)
            # The engine may have made its tensors in inference mode, which is per thread.
            with torch.inference_mode(), self._module.stream(self._stream):
                job.fence.wait(self._stream)
                try:
                    work(store, job)
                finally:
                    self._drain()
        except Exception:
            logger.exception("a copy through torch failed")
            job.outcome[job.outcome == -errno.ECANCELED] = -errno.EIO
        finally:
            job.cancel()  # after an exception, a task may still be using a buffer
            for task in job.tasks:
                task.wait()
            job.ended.set()

    def _rounds(self, job: _Job) -> Iterator[tuple[slice, Blocks, torch.Tensor, Memory]]:
        """Cuts the job where records end."""
        first, packing = 0, job.packing
        for host in itertools.cycle(self._hosts):
            if first == len(job.blocks) or job.cancelled or self._closing:
                return
            skipped = (job.blocks.position + first) % packing.layout.record_blocks
            end = min(first + packing.round_blocks - skipped, len(job.blocks))
            offsets = packing.offsets(end - first)
            rows = np.arange(end - first, dtype=np.uint64)[:, None]
            addresses = np.uint64(host.data_ptr()) + offsets[:-1] + rows * packing.sizes
            memory = Memory(addresses, *packing.shards)
            yield slice(first, end), job.blocks.cut(first, end), host[: int(offsets[-1])], memory
            first = end

    def _index(self, numbers: np.ndarray[Any, Any]) -> torch.Tensor:
        return torch.from_numpy(numbers).to(self._device)

    def _drain(self) -> None:
        self._drained.record(self._stream)
        self._drained.synchronize()


class TorchPath(Path):
    name = "torch"
    loads_take_turns = True

    def __init__(self, shares: Sequence[Share], settings: Settings) -> None:
        self._loads = _Copier(shares, "ucm-torch-load")
        self._dumps = _Copier(shares, "ucm-torch-dump")
        self._hand_offs = _Copier(shares, "ucm-torch-hand-off")  # these wait for the last tier
        super().__init__(shares, settings, "host")

    def load(
        self, share: Share, blocks: Blocks, block_ids: Sequence[int], shard: int | None = None
    ) -> Transfer:
        return self._loads.submit(self._loads.load, self.store, share, blocks, block_ids, shard)

    def dump(self, share: Share, blocks: Blocks, block_ids: Sequence[int]) -> Transfer:
        copier = self._hand_offs if blocks.hand_off else self._dumps
        return copier.submit(copier.dump, self.store, share, blocks, block_ids)

    def close(self) -> None:
        for copier in (self._loads, self._dumps, self._hand_offs):
            copier.close()
        super().close()
