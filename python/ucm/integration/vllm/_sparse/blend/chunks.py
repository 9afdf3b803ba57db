"""A prompt's chunks, and which of them are stored.

A chunk is stored as the prompt that it would be alone, filled up to whole blocks. The filling comes
after it and so changes nothing in it. That KV is exact, and has the ids that any such prompt has.
"""

import itertools
import time
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ucm._core import Blocks, Layout, Store, Task
from ucm._ids import Extra, block_ids
from ucm._native import ID_BYTES

_FILLING = array("I", [0])
# A local disk answers well within this, which spares the request a whole step of the engine.
_WAIT_SECONDS = 0.002


class ChunkStore(NamedTuple):
    """The prefix cache, as the scheduler sees it."""

    store: Store
    layout: Layout
    block_tokens: int
    hash_name: str
    lookup_timeout: float
    namespace: Callable[[], bytes]
    mark_saves: Callable[[], Callable[[], bool]]  # gives a test of whether today's have ended


@dataclass
class Chunk:
    start: int
    end: int
    tokens: "array[int]"  # with the filling
    blocks: Blocks
    is_stored: bool = False

    @property
    def name(self) -> bytes:
        return self.blocks.ids[-ID_BYTES:]


class Prompt:
    def __init__(
        self,
        cache: ChunkStore,
        words: "array[int]",
        ends: Sequence[int],
        extras: Sequence[Extra],
        tenant: bytes,
    ) -> None:
        self.words = words
        self.namespace = cache.namespace()
        self._cache = cache
        self._extras, self._tenant = extras, tenant
        self._used_at_ns = time.time_ns()
        self._chain: Blocks | None = None
        self._lookups: list[Task] | None = None
        self._deadline = 0.0
        self.chunks = []
        for start, end in itertools.pairwise([0, *ends]):
            tokens = words[start:end] + _FILLING * ((start - end) % cache.block_tokens)
            self.chunks.append(Chunk(start, end, tokens, self._blocks_of(tokens)))

    @property
    def chain(self) -> Blocks:
        self._chain = self._chain or self._blocks_of(self.words)
        return self._chain

    def look_up(self) -> bool:
        """Whether the chunks know by now if they are stored."""
        cache, seconds = self._cache, 0.0
        if self._lookups is None:
            self._lookups = [cache.store.lookup(cache.layout, each.blocks) for each in self.chunks]
            self._deadline, seconds = time.monotonic() + cache.lookup_timeout, _WAIT_SECONDS
        now = time.monotonic()
        if now > self._deadline:
            for lookup in self._lookups:
                lookup.cancel()
        if not all(lookup.wait(now + seconds - time.monotonic()) for lookup in self._lookups):
            return False
        for chunk, lookup in zip(self.chunks, self._lookups, strict=False):
            chunk.is_stored = bool(lookup.results().min() >= 0)
        self._lookups = []
        return True

    def _blocks_of(self, tokens: "array[int]") -> Blocks:
        cache = self._cache
        ids = block_ids(
            self.namespace,
            tokens,
            cache.block_tokens,
            extras=self._extras,
            hash_name=cache.hash_name,
        )
        return Blocks(ids, 0, self._used_at_ns, self.namespace, tenant=self._tenant)
