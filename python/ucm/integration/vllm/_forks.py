"""Finds where a request parts from earlier ones. It knows nothing of vLLM.

A record is found by its last block, so the store cannot tell that a prompt shares only the start
of one. This remembers every block, so that a record can be ended where two requests fork.
"""

import numpy as np
from numpy.typing import NDArray

from ucm._core import Blocks
from ucm.integration.vllm._groups import Geometry

_SLOTS = 1 << 20  # 8 MiB, and more blocks than a GPU holds


class SeenBlocks:
    """A hint of a fixed size, in which a block takes the slot of any older one."""

    def __init__(self, geometry: Geometry) -> None:
        self._step_tokens = geometry.step_tokens
        self._stride = geometry.step_tokens // geometry.id_tokens
        self._tags = np.zeros(_SLOTS, np.uint64)

    def add(self, chain: Blocks) -> None:
        slots, tags = self._split(chain)
        self._tags[slots] = tags

    def shared_tokens(self, chain: Blocks) -> int:
        """An id covers all before it, so the last that is known says how many."""
        slots, tags = self._split(chain)
        known = np.flatnonzero(self._tags[slots] == tags)
        return (int(known[-1]) + 1) * self._step_tokens if len(known) else 0

    def _split(self, chain: Blocks) -> tuple[NDArray[np.uint64], NDArray[np.uint64]]:
        halves = np.frombuffer(chain.ids, np.uint64).reshape(-1, 2)
        halves = halves[self._stride - 1 :: self._stride]
        return halves[:, 0] % np.uint64(_SLOTS), halves[:, 1]
