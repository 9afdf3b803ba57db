"""The engine's blocks that are older than their tenant's last purge, and so must not be saved."""

from collections.abc import Iterable, Sequence

import numpy as np

from ucm._prefix.groups import Geometry
from ucm._prefix.messages import NULL_BLOCK


class PurgedBlocks:
    def __init__(self, geometry: Geometry, pool_blocks: int) -> None:
        self._groups = geometry.groups
        self._purges = 0
        self._latest: dict[bytes | None, int] = {}  # the number of a tenant's purge, or of all's
        self._purges_before = np.zeros(pool_blocks, np.int64)  # when each block was allocated

    def note_purge(self, tenant: bytes | None) -> None:
        self._purges += 1
        self._latest[tenant] = self._purges_before[NULL_BLOCK] = self._purges

    def note_allocated(self, tables: Iterable[Sequence[int]]) -> None:
        for block_ids in tables:
            self._purges_before[list(block_ids)] = self._purges

    def admit(self, tables: Sequence[list[int]], local_tokens: int, tenant: bytes) -> int:
        """Gives the tokens up to the last old block in a hit of the engine's own cache."""
        old_tokens, latest = 0, max(self._latest.get(each, 0) for each in (None, tenant))
        for group in self._groups:
            table, reused = tables[group.table], local_tokens // group.block_tokens
            self.note_allocated([table[reused:]])
            if (old := np.flatnonzero(self._purges_before[table[:reused]] < latest)).size:
                old_tokens = max(old_tokens, (int(old[-1]) + 1) * group.block_tokens)
        return old_tokens
