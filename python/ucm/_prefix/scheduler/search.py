"""Finds the longest prefix that every group and rank has stored."""

import errno
import time
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field

import numpy as np

from ucm._core import Blocks, Layout, Results, Store, Task, leading_successes
from ucm._prefix.groups import Geometry, Group, Kind

# A local disk answers well within this, which spares the request a whole step of the engine.
_WAIT_SECONDS = 0.002
_UNANSWERED = (errno.ECANCELED, errno.ETIMEDOUT)


@dataclass
class Gap:
    """What is known of the tokens after a hit."""

    paged: int = 0  # how far every full-attention group is stored
    is_unanswered: bool = False  # a tier had not answered when the search was given up
    is_all_new: bool = False  # and so the hit's chain need not cover them


@dataclass(frozen=True)
class Hit:
    chain: Blocks
    tokens: int  # where a load ends
    matched: int  # of those, how many then count as computed
    saved: list[int]  # for each group, the leading blocks that need no saving
    tiers: list[Results]  # for each group, where each block lies that the load needs
    gap: Gap = field(default_factory=Gap)


class Search:
    """Goes in rounds, so that a miss of the full-attention groups asks for nothing else."""

    def __init__(
        self,
        store: Store,
        layouts: Sequence[Layout],
        geometry: Geometry,
        chain: Blocks,
        prompt_tokens: int,
        max_tokens: int,
        earlier: Hit | None = None,
    ) -> None:
        """After an `earlier` hit, it asks only for what that lacked, and never waits for a tier."""
        self._wait_seconds = 0 if earlier else _WAIT_SECONDS
        rounds = _Rounds(store, layouts, geometry, chain, prompt_tokens)
        # The rounds hold no reference to the search, so dropping it cancels their tasks at once.
        self._rounds = rounds.run(max_tokens, earlier)
        self._tasks: list[Task] = []

    def poll(self, *, give_up: bool) -> Hit | None:
        """With `give_up`, only what has been found so far, or is in Cache, counts."""
        is_new = False
        while True:
            if give_up:
                for task in self._tasks:
                    task.cancel()
            if not all(task.wait(self._wait_seconds if is_new else 0) for task in self._tasks):
                return None
            try:
                self._tasks, is_new = next(self._rounds), True
            except StopIteration as end:
                hit: Hit = end.value
                return hit

    def finish(self, timeout: float) -> Hit:
        deadline = time.monotonic() + timeout
        while not (hit := self.poll(give_up=time.monotonic() > deadline)):
            for task in self._tasks:
                task.wait(deadline - time.monotonic())
        return hit


@dataclass(frozen=True)
class _Rounds:
    store: Store
    layouts: Sequence[Layout]
    geometry: Geometry
    chain: Blocks
    prompt_tokens: int
    tiers: dict[Group, Results] = field(default_factory=dict)
    gap: Gap = field(default_factory=Gap)

    def run(self, max_tokens: int, earlier: Hit | None) -> Generator[list[Task], None, Hit]:
        geometry = self.geometry
        full = [group for group in geometry.groups if group.kind is Kind.FULL]
        local = [group for group in geometry.groups if group.kind is not Kind.FULL]
        end = min(geometry.reusable(self.prompt_tokens), geometry.covered(self.chain), max_tokens)

        def known(group: Group) -> int:
            blocks = earlier.saved[group.number] if earlier else 0
            return blocks - blocks % geometry.record_blocks[group.number]

        yield from self._ask(self.store.lookup_prefix, full, known, end)
        if earlier:
            for group in full:
                self.tiers[group][: known(group)] = earlier.tiers[group.number][: known(group)]
        stored = {group: leading_successes(self.tiers[group]) for group in full}
        ends = {blocks * group.block_tokens for group, blocks in stored.items()} or {end}
        end = geometry.align(min(ends))
        if ends != {end}:  # a short record of one group need not end one of another
            end -= end % geometry.record_tokens
        self.gap.paged = end if full else 0
        if local and end:
            end = yield from self._last_end_with(local, end)
        saved = [stored.get(group, end // group.block_tokens) for group in geometry.groups]
        tiers = [self.tiers.get(group, np.empty(0, np.int32)) for group in geometry.groups]
        matched = geometry.matched(end, self.prompt_tokens)
        return Hit(self.chain, end, matched, saved, tiers, self.gap)

    def _last_end_with(self, groups: list[Group], end: int) -> Generator[list[Task], None, int]:
        """The last end of a record, up to `end`, at which these groups have all that they need."""
        found = yield from self._ask(
            self.store.lookup_prefix, groups, lambda group: self._first_needed(group, end), end
        )
        if all((results >= 0).all() for results in found):
            return end
        geometry = self.geometry
        end -= geometry.step_tokens
        found = yield from self._ask(self.store.lookup, groups, lambda _: 0, end)
        misses_before = [np.concatenate(([0], np.cumsum(results < 0))) for results in found]
        # A short record ends where a run of stored blocks does.
        run_ends = np.flatnonzero(np.diff(found[0] >= 0, append=False) & (found[0] >= 0)) + 1
        ends: set[int] = {*range(0, end + 1, geometry.record_tokens)}
        ends.update(map(geometry.align, (run_ends * groups[0].block_tokens).tolist()))
        for end in sorted(ends - {0}, reverse=True):
            has_all = all(
                misses[end // group.block_tokens] == misses[self._first_needed(group, end)]
                for group, misses in zip(groups, misses_before, strict=True)
            )
            if has_all and (end % geometry.record_tokens == 0 or (yield from self._ends_at(end))):
                return end
        return 0

    def _ends_at(self, end: int) -> Generator[list[Task], None, bool]:
        """Whether every group has a record that ends there, as a load needs."""
        tasks = [
            self.store.lookup(
                self.layouts[group.number], self.geometry.cut(self.chain, group, last - 1, last)
            )
            for group in self.geometry.groups
            for last in [end // group.block_tokens]
        ]
        yield tasks
        return all(task.results()[0] >= 0 for task in tasks)

    def _first_needed(self, group: Group, end: int) -> int:
        return group.first_needed(self.geometry.matched(end, self.prompt_tokens))

    def _ask(
        self,
        lookup: Callable[[Layout, Blocks], Task],
        groups: list[Group],
        first: Callable[[Group], int],
        end: int,
    ) -> Generator[list[Task], None, list[Results]]:
        tasks = [
            lookup(
                self.layouts[group.number],
                self.geometry.cut(self.chain, group, first(group), end // group.block_tokens),
            )
            for group in groups
        ]
        yield tasks
        found = [task.results() for task in tasks]
        for group, results in zip(groups, found, strict=True):
            # A prefix's first error is also that of its last block.
            self.gap.is_unanswered |= len(results) > 0 and -results[-1] in _UNANSWERED
            self.tiers[group] = np.concatenate((np.zeros(first(group), np.int32), results))
        return found
