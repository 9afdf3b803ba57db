"""An engine's memory, shared by the compared stores. They save one half and load the other."""

import ctypes
import hashlib
import mmap
import os
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

CHANNELS = 128  # 64 of keys, and then 64 of values
_WORDS_IN_PAGE = mmap.PAGESIZE // 8
_WORDS_IN_PIECE = 1 << 16
_HUGE_PAGE = 2 << 20
_MAP_FIXED, _MADV_COLLAPSE = 0x10, 25


@dataclass(frozen=True)
class Shape:
    layers: int
    page_bytes: int
    record_blocks: int
    blocks: int
    heads: int = 0  # of bf16 KV with CHANNELS channels; 0 for random bytes

    def __str__(self) -> str:
        return f"{self.layers} x {self.page_bytes >> 10} KiB"

    @property
    def block_bytes(self) -> int:
        return self.layers * self.page_bytes

    @property
    def size(self) -> int:
        return self.blocks * self.block_bytes

    def with_size(self, size: int) -> "Shape":
        records = max(2, size // (self.block_bytes * self.record_blocks))
        return replace(self, blocks=records * self.record_blocks)

    def layout(self) -> Any:
        from ucm._core import Element, Layout, ShardShape

        shape = ShardShape(Element.BF16, self.heads, CHANNELS, CHANNELS // 2)
        return Layout(
            [[self.page_bytes]] * self.layers,
            record_blocks=self.record_blocks,
            shapes=[shape] * self.layers if self.heads else (),
        )

    def pages(self) -> NDArray[np.uint64]:
        """Offsets by block and layer: a pool for each layer, and the blocks anywhere in it."""
        pools = np.arange(self.layers, dtype=np.uint64) * np.uint64(self.blocks)
        return (_shuffled(self.blocks)[:, None] + pools) * np.uint64(self.page_bytes)

    def runs(self, run_blocks: int) -> NDArray[np.uint64]:
        """Offsets of contiguous runs of blocks, for a store that takes nothing else."""
        return _shuffled(self.blocks // run_blocks) * np.uint64(run_blocks * self.block_bytes)


# Blocks of 16 tokens go eight to a record, as the connector stores them.
SHAPES = {"small": Shape(30, 24 << 10, 8, 0, 6), "large": Shape(48, 512 << 10, 1, 0, 8)}


def _shuffled(count: int) -> NDArray[np.uint64]:
    return np.random.default_rng(0).permutation(count).astype(np.uint64)


def keys(count: int, key_bytes: int) -> list[bytes]:
    return [hashlib.sha256(b"%d" % number).digest()[:key_bytes] for number in range(count)]


def _use_huge_pages(descriptor: int, size: int) -> None:
    """Where the kernel can. A direct read into them may be several times quicker, and the peers
    read straight into the buffer. A collapse needs an aligned mapping, which Python cannot make."""
    libc = ctypes.CDLL(None)
    with mmap.mmap(-1, size + _HUGE_PAGE) as room:
        start = ctypes.addressof(ctypes.c_char.from_buffer(room))
        place = (ctypes.c_void_p(start + -start % _HUGE_PAGE), ctypes.c_size_t(size))
        access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED
        libc.mmap(*place, access, flags, descriptor, ctypes.c_long(0))
        libc.madvise(*place, _MADV_COLLAPSE)


class KvBuffer:
    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        memory = mmap.mmap(descriptor, 0, mmap.MAP_SHARED | mmap.MAP_POPULATE)
        self.source, self.target = np.frombuffer(memory, np.uint8).reshape(2, -1)

    @classmethod
    def create(cls, size: int) -> "KvBuffer":
        descriptor = os.memfd_create("kv_buffer")
        os.posix_fallocate(descriptor, 0, 2 * size)
        _use_huge_pages(descriptor, 2 * size)
        buffer = cls(descriptor)
        words = buffer.source.view(np.uint64)
        generator = np.random.SFC64(0)
        for at in range(0, len(words), _WORDS_IN_PIECE):
            piece = words[at : at + _WORDS_IN_PIECE]
            piece[:] = generator.random_raw(len(piece))
        return buffer

    def fill(self, shape: Shape, kv: NDArray[np.uint16]) -> None:
        """Puts KV, by head, token and channel, into the source's pages, as often as it takes."""
        tokens = shape.page_bytes // (2 * shape.heads * CHANNELS)
        by_block = kv.reshape(len(kv), -1, tokens, CHANNELS)
        for layer, offsets in enumerate(shape.pages().T):
            heads = by_block[(layer * shape.heads + np.arange(shape.heads)) % len(kv)]
            for block, offset in enumerate(offsets.tolist()):
                page = self.source[offset : offset + shape.page_bytes].view(np.uint16)
                page[:] = heads[:, block % heads.shape[1]].ravel()

    def close(self) -> None:
        os.close(self.descriptor)

    def corrupt_target(self, size: int) -> None:
        self.target[:size].view(np.uint64)[::_WORDS_IN_PAGE] = 0

    def target_matches(self, size: int) -> bool:
        source, target = (half[:size].view(np.uint64) for half in (self.source, self.target))
        return all(
            np.array_equal(source[at : at + _WORDS_IN_PIECE], target[at : at + _WORDS_IN_PIECE])
            for at in range(0, len(source), _WORDS_IN_PIECE)
        )
