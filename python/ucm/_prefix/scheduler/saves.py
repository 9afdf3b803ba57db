"""The saves that are planned or under way, and the blocks that they hold."""

import itertools
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from ucm._prefix.messages import TransferSpec


class BlockPool(Protocol):
    def hold(self, block_ids: Sequence[int]) -> None: ...

    def release(self, block_ids: Sequence[int]) -> None: ...


@dataclass
class _Save:
    block_ids: list[int]
    workers_left: int


class Saves:
    def __init__(self, pool: BlockPool | None, workers: int, max_held_blocks: int) -> None:
        """With no pool, nothing is held, and workers finish each save within its step."""
        self.hold_blocks = pool is not None
        self._room = max_held_blocks if pool else sys.maxsize
        self._pool = pool
        self._workers = workers
        self._numbers = itertools.count()
        self._planned: dict[int, TransferSpec] = {}
        self._holding: dict[int, _Save] = {}

    @property
    def room(self) -> int:
        """In blocks. Hand-offs may take more than there is."""
        return max(0, self._room)

    def plan(self, spec: TransferSpec) -> None:
        number = next(self._numbers)
        self._planned[number] = spec
        if self._pool:
            self._pool.hold(spec.block_ids)
            self._room -= len(spec.block_ids)
            self._holding[number] = _Save(spec.block_ids, self._workers)

    def take_planned(self) -> dict[int, TransferSpec]:
        planned, self._planned = self._planned, {}
        return planned

    def note_end(self, number: int) -> None:
        """One worker's."""
        save = self._holding[number]
        save.workers_left -= 1
        if save.workers_left == 0 and self._pool:
            del self._holding[number]
            self._room += len(save.block_ids)
            self._pool.release(save.block_ids)

    def mark(self) -> Callable[[], bool]:
        """Gives a test of whether all have ended that are planned by now."""
        numbers = set(self._holding)
        return lambda: self._holding.keys().isdisjoint(numbers)

    def are_under_way(self) -> bool:
        return bool(self._holding)
