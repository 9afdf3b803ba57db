"""Where a page of one of SGLang's host pools lies, and how the store is to cut it."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from sglang.srt.mem_cache.hicache_storage import l3_page_span
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost
from sglang.srt.mem_cache.pool_host.mla import MLATokenToKVPoolHost

from ucm._core import Element, Layout, Memory, Results, ShardShape, Task
from ucm._errors import BadInputError
from ucm._native import MAX_SEGMENTS, MAX_SHARDS

Start = Callable[[Layout, Memory], Task]

_ELEMENTS = {torch.bfloat16: Element.BF16, torch.float16: Element.FP16}


def _flat(values: Iterable[Any]) -> list[int]:
    """A pool with scales lists each run together with theirs."""
    return [each for value in values for each in (value if isinstance(value, list) else [value])]


def _cut(pool: Any, size: int) -> tuple[NDArray[np.int64], int, ShardShape]:
    """A run of a page as shards: their segments' offsets, a segment's size, and their shape.

    Compression does best on the tokens of one layer, which most layouts interleave with others'.
    """
    whole = np.zeros((1, 1), np.int64), size
    if not isinstance(pool, MHATokenToKVPoolHost | MLATokenToKVPoolHost):
        return *whole, ShardShape()
    tokens, heads = pool.page_size, pool.head_num if pool.layout == "page_head" else 1
    layers = 1 if pool.layout.startswith("layer_first") else pool.layer_num
    channels, rest = divmod(size, layers * heads * tokens * pool.dtype.itemsize)
    segments = tokens * heads if pool.layout in ("page_first", "page_head") else 1
    if rest or layers * segments > MAX_SEGMENTS // 4 or layers > MAX_SHARDS // 4:
        return *whole, ShardShape()
    step = size // (layers * segments)
    offsets = np.arange(0, size, step, np.int64).reshape(segments, layers).T
    element = _ELEMENTS.get(pool.dtype, Element.OTHER)
    return offsets, step, ShardShape.within_limits(element, heads, channels)


class Pages:
    """The store moves them in place."""

    def __init__(self, pool: Any, sizes: list[int]) -> None:
        self._pool, self._runs = pool, len(sizes)
        self.span = l3_page_span(pool)
        cuts = [_cut(pool, size) for size in sizes]
        self.layout = Layout(
            [[step] * len(shard) for offsets, step, _ in cuts for shard in offsets],
            shapes=[shape for offsets, _, shape in cuts for _ in offsets],
        )
        self._run_of = np.repeat(np.arange(len(cuts)), [each[0].size for each in cuts])
        self._offsets = np.concatenate([each[0].ravel() for each in cuts]).astype(np.uint64)
        self.format: object = sizes

    def _in_place(self, start: Start, indices: torch.Tensor) -> Results:
        runs = np.array(_flat(self._pool.get_page_buffer_meta(indices)[0]), np.uint64)
        addresses = runs.reshape(-1, self._runs).take(self._run_of, axis=1) + self._offsets
        return start(self.layout, Memory(addresses)).results()

    def load(self, start: Start, indices: torch.Tensor) -> Results:
        return self._in_place(start, indices)

    def save(self, start: Start, indices: torch.Tensor) -> Results:
        return self._in_place(start, indices)


class StagedPages(Pages):
    """For a pool that gives no addresses, and copies a page to and from a tensor instead."""

    def __init__(self, pool: Any) -> None:
        super().__init__(None, [pool.get_dummy_flat_data_page().nbytes])
        self._pool, self.span = pool, l3_page_span(pool)
        self.format = "staged", self.format

    def _move(self, start: Start, pages: list[torch.Tensor]) -> Results:
        if any(page.nbytes != self.layout.shards[0][0] for page in pages):
            raise BadInputError(f"the pages of {type(self._pool).__name__} differ in size")
        addresses = np.array([page.data_ptr() for page in pages], np.uint64)
        return start(self.layout, Memory(addresses, owner=pages)).results()

    def load(self, start: Start, indices: torch.Tensor) -> Results:
        firsts = indices[:: self.span].tolist()
        pages = [self._pool.get_dummy_flat_data_page() for _ in firsts]
        results = self._move(start, pages)
        for first, page, result in zip(firsts, pages, results, strict=True):
            if result >= 0:
                self._pool.set_from_flat_data_page(first, page)
        return results

    def save(self, start: Start, indices: torch.Tensor) -> Results:
        firsts = indices[:: self.span].tolist()
        return self._move(start, [self._pool.get_data_page(at).contiguous() for at in firsts])


def pages_of(pool: Any) -> Pages | None:
    """None for a pool that only numbers the pages of others."""
    if hasattr(pool, "owned_storage_pages"):
        raise BadInputError("UCM cannot store sharded KV: remove --enable-kv-cache-sharding")
    try:
        runs = pool.get_page_buffer_meta(torch.arange(l3_page_span(pool)))
    except (NotImplementedError, ValueError, AttributeError):
        return StagedPages(pool)
    return Pages(pool, _flat(runs[1])) if runs else None
