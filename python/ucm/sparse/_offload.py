"""Candidates that wait in Cache, a record each, and their loads into slots."""

import errno
import os
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from ucm._core import Blocks, Layout, Memory, Store, Task
from ucm._errors import StoreError
from ucm._native import ID_BYTES
from ucm._rate_limit import warn_limited
from ucm._transfer.pages import Pages
from ucm.logger import init_logger
from ucm.sparse._decoding import Decoding
from ucm.sparse._kernels import upload
from ucm.sparse._messages import OffloadReport

logger = init_logger(__name__)

# Nothing can ask for a record once its request has ended, so it is the first to be evicted.
_LONG_AGO_NS = 10**9


@dataclass
class _Copy:
    ids: NDArray[np.uint8]
    task: Task  # holds the pins


@dataclass(frozen=True)
class Load:
    task: Task | None  # None if it could not start
    owners: Sequence[tuple[Decoding, int]]  # each with its number of blocks
    pages: torch.Tensor  # the layer's
    block_ids: Sequence[int]

    def has_ended(self) -> bool:
        return not self.task or self.task.wait(0)

    def finish(self) -> list[Decoding]:
        """Waits, and gives those whose slots hold no meaning now."""
        results = self.task.results() if self.task else None
        if results is not None and results.min() >= 0:
            return []
        cause = os.strerror(errno.EIO if results is None else -results.min())
        warn_limited(logger, "an offloaded block failed to load (%s): computing it again", cause)
        failed = np.ones(len(self.block_ids), np.bool_) if results is None else results < 0
        with torch.inference_mode():  # damaged bytes may read as NaN in a block's next use
            index = upload(np.array(self.block_ids)[failed], self.pages.device)
            self.pages.index_fill_(0, index, 0)
        ends = np.cumsum([count for _, count in self.owners])
        return [
            owner
            for (owner, count), end in zip(self.owners, ends, strict=True)
            if failed[end - count : end].any()
        ]


class Offload:
    def __init__(self, store: Store, pages: Pages) -> None:
        self._store = store
        self._pages = pages
        self._layout = Layout(pages.shards)
        self._copies: dict[int, _Copy] = {}
        self._unreported: list[int] = []

    def start_copy(self, sequence: int, block_ids: Sequence[int], tenant: bytes) -> None:
        ids = os.urandom(ID_BYTES * len(block_ids))
        copying = sum(
            len(self._copies[each].ids) for each in self._unreported if each in self._copies
        )
        self._unreported.append(sequence)
        try:
            if self._has_room(copying + len(block_ids)):
                blocks = Blocks(ids, used_at_ns=_LONG_AGO_NS, tenant=tenant)
                task = self._store.offload(self._layout, blocks, self._memory(block_ids))
                self._copies[sequence] = _Copy(
                    np.frombuffer(ids, np.uint8).reshape(-1, ID_BYTES), task
                )
        except StoreError as error:
            warn_limited(logger, "a request stays on the device: %s", error)

    def release(self, sequence: int) -> None:
        self._copies.pop(sequence, None)

    def take_reports(self) -> list[OffloadReport]:
        ended = [
            sequence
            for sequence in self._unreported
            if sequence not in self._copies or self._copies[sequence].task.wait(0)
        ]
        self._unreported = [sequence for sequence in self._unreported if sequence not in ended]
        return [OffloadReport(sequence, self._conclude(sequence)) for sequence in ended]

    def load(self, layer: int, needs: Sequence[tuple[Decoding, NDArray[np.int32]]]) -> Load | None:
        """Each request comes with its slots to fill."""
        owners, ids, block_ids = [], [], []
        for owner, numbers in needs:
            if (slots := owner.slots) and slots.block_ids is not None and len(numbers):
                candidates = slots.holders[layer, numbers] - slots.budget.first
                owners.append((owner, len(numbers)))
                ids.append(self._copies[owner.token.sequence].ids[candidates].tobytes())
                block_ids += slots.block_ids[numbers].tolist()
        if not owners:
            return None
        blocks = Blocks(b"".join(ids), used_at_ns=_LONG_AGO_NS)
        try:
            task = self._store.load(self._layout, blocks, self._memory(block_ids, layer))
        except StoreError:
            task = None
        return Load(task, owners, self._pages.segments[layer], block_ids)

    def wait_for_copies(self) -> None:
        for copy in self._copies.values():
            copy.task.wait()

    def _conclude(self, sequence: int) -> bool:
        """Other processes may have pinned at the same time, so the room is checked again."""
        try:
            if sequence in self._copies:
                self._copies[sequence].task.finish()
                if self._has_room(0):
                    return True
        except StoreError as error:
            warn_limited(logger, "a request stays on the device: %s", error)
        self.release(sequence)
        return False

    def _has_room(self, blocks: int) -> bool:
        stats = self._store.stats()
        pinned = stats.cache_pinned_bytes + blocks * self._pages.block_bytes
        if pinned > stats.cache_capacity_bytes // 2:
            warn_limited(
                logger,
                "a request stays on the device, because offloaded blocks take half of Cache at "
                "most: raise cache_buffer_capacity_gb",
            )
            return False
        return True

    def _memory(self, block_ids: Sequence[int], layer: int | None = None) -> Memory:
        device = self._pages.device
        stream = 0 if device.type == "cpu" else torch.cuda.current_stream(device).cuda_stream
        shards = (0, 0) if layer is None else (layer, 1)
        return Memory(self._pages.addresses(block_ids, layer), *shards, stream, owner=self._pages)
