"""The engine's blocks that are older than the last purge, and so must not be saved."""

from collections.abc import Iterable, Sequence

import numpy as np

from ucm._prefix.groups import Geometry
from ucm._prefix.messages import NULL_BLOCK


class PurgedBlocks:
    def __init__(self, geometry: Geometry, pool_blocks: int) -> None:
        self._groups = geometry.groups
        self._is_old = np.ones(pool_blocks, bool)
        self._is_old[NULL_BLOCK] = False

    def note_allocated(self, tables: Iterable[Sequence[int]]) -> None:
        for block_ids in tables:
            self._is_old[list(block_ids)] = False

    def admit(self, tables: Sequence[list[int]], local_tokens: int) -> int:
        """Gives the tokens up to the last old block in a hit of the engine's own cache."""
        old_tokens = 0
        for group in self._groups:
            table, reused = tables[group.table], local_tokens // group.block_tokens
            self.note_allocated([table[reused:]])
            if (old := np.flatnonzero(self._is_old[table[:reused]])).size:
                old_tokens = max(old_tokens, (int(old[-1]) + 1) * group.block_tokens)
        return old_tokens
