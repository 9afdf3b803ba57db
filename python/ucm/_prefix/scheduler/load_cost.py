"""What a hit would cost to load, wherever it were cut."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ucm._prefix.groups import Geometry, Group, Kind
from ucm._prefix.scheduler.policy import LoadOptions
from ucm._prefix.scheduler.search import Hit


@dataclass(frozen=True)
class LoadCost:
    geometry: Geometry
    tiers: Sequence[str]
    block_bytes: Sequence[int]  # for each group, on one rank

    def runs(self, hit: Hit, start: int) -> Iterator[tuple[Group, range]]:
        """The blocks to load for an engine that has `start` tokens."""
        for group in self.geometry.groups:
            first = max(start // group.block_tokens, group.first_needed(hit.matched))
            yield group, range(first, hit.tokens // group.block_tokens)

    def is_in_cache(self, hit: Hit, start: int) -> bool:
        return "Cache" in self.tiers and not any(
            hit.tiers[group.number][run.start : run.stop].any()
            for group, run in self.runs(hit, start)
        )

    def options(self, hit: Hit, start: int) -> LoadOptions:
        """Windows and states were looked up only where the hit ends. At an earlier end they are
        taken to lie where the last full-attention block does."""
        step, numbers = self.geometry.record_tokens, np.arange(len(self.tiers))
        ends = np.append(np.arange(start - start % step + step, hit.tokens, step), hit.tokens)
        sizes, last_tiers = np.zeros((len(ends), len(numbers))), None
        for group, run in sorted(self.runs(hit, start), key=lambda each: each[0].kind != Kind.FULL):
            tiers = hit.tiers[group.number][run.start : run.stop]
            if group.kind is Kind.FULL:
                rows = ends // group.block_tokens - run.start - 1
                counts, last_tiers = np.cumsum(tiers[:, None] == numbers, axis=0)[rows], tiers[rows]
            else:
                counts = np.tile((tiers[:, None] == numbers).sum(axis=0), (len(ends), 1))
                if last_tiers is not None:
                    counts[:-1] = len(tiers) * (last_tiers[:-1, None] == numbers)
            sizes += counts * self.block_bytes[group.number]
        return LoadOptions(start, ends, sizes)
