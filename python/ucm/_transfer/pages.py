"""Where each block's bytes lie in an engine's KV tensors. What they mean does not matter."""

import itertools
import math
import re
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from ucm._errors import BadInputError
from ucm._native import MAX_SEGMENTS

KVCaches = Mapping[str, torch.Tensor | Sequence[torch.Tensor]]


def _layer_order(name: str) -> list[str]:
    return [part.zfill(12) if part.isdigit() else part for part in re.split(r"(\d+)", name)]


def _blocks_first(name: str, tensor: torch.Tensor, num_blocks: int) -> torch.Tensor:
    if tensor.ndim == 5 and tensor.shape[0] == 2 and tensor.shape[1] % num_blocks == 0:
        tensor = tensor.transpose(0, 1)  # all keys, then all values
    if tensor.ndim == 0 or tensor.numel() == 0 or tensor.shape[0] % num_blocks:
        raise BadInputError(
            f"UCM does not understand the KV cache of {name}: its shape {tuple(tensor.shape)} "
            f"does not start with a multiple of the {num_blocks} blocks"
        )
    # An attention kernel may split each of the engine's blocks into several of its own.
    return tensor.view(num_blocks, -1, *tensor.shape[1:])


def _segments(name: str, tensor: torch.Tensor, num_blocks: int) -> list[torch.Tensor]:
    """A [blocks, bytes] view for each contiguous run of a block, in the order of memory."""
    tensor = _blocks_first(name, tensor, num_blocks)
    width = tensor.element_size()
    axes = sorted(
        (stride * width, size)
        for stride, size in zip(tensor.stride()[1:], tensor.shape[1:], strict=True)
        if size > 1
    )
    run = width
    while axes and axes[0][0] == run:
        run *= axes.pop(0)[1]
    block_stride = tensor.stride(0) * width
    overlaps = block_stride < run or (axes and axes[0][0] < run)
    if overlaps or math.prod(size for _, size in axes) > MAX_SEGMENTS:
        raise BadInputError(
            f"UCM does not understand the KV cache of {name}: with strides {tensor.stride()} "
            "its blocks overlap or are scattered too finely"
        )
    start = int(tensor.storage_offset()) * width
    storage = tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
    steps = [range(0, stride * size, stride) for stride, size in reversed(axes)]
    return [
        storage.as_strided((num_blocks, run), (block_stride, 1), start + sum(offsets))
        for offsets in itertools.product(*steps)
    ]


class Pages:
    """Every registered tensor, as one shard for each layer that has memory of its own."""

    def __init__(self, kv_caches: KVCaches, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self.segments: list[torch.Tensor] = []
        self.shards: list[list[int]] = []
        self.shard_of: dict[str, int] = {}  # by layer
        seen = set()
        for name in sorted(kv_caches, key=_layer_order):
            shard = []
            for tensor in tensors_of(name, kv_caches[name]):
                place = (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype)
                if place not in seen:  # some layers read another's cache
                    seen.add(place)
                    shard += _segments(name, tensor, num_blocks)
            if shard:
                self.shard_of[name] = len(self.shards)
                self.segments += shard
                self.shards.append([segment.shape[1] for segment in shard])
        devices = {segment.device for segment in self.segments}
        if len(devices) != 1:
            raise BadInputError(f"UCM needs the KV cache on one device, not on {len(devices)}")
        (self.device,) = devices
        self.block_bytes = sum(map(sum, self.shards))
        self._first_segments = [0, *itertools.accumulate(map(len, self.shards))]
        self._bases = np.array([segment.data_ptr() for segment in self.segments], np.uint64)
        self._strides = np.array([segment.stride(0) for segment in self.segments], np.uint64)

    def checked(self, block_ids: Sequence[int]) -> NDArray[np.int64]:
        if len(block_ids) and not 0 <= min(block_ids) <= max(block_ids) < self.num_blocks:
            raise BadInputError(
                f"a block number lies outside the engine's {self.num_blocks} blocks"
            )
        return np.asarray(block_ids, np.int64)

    def segments_of(self, shard: int | None) -> slice:
        """None stands for all shards."""
        return slice(None) if shard is None else slice(*self._first_segments[shard : shard + 2])

    def addresses(self, block_ids: Sequence[int], shard: int | None = None) -> NDArray[np.uint64]:
        ids, span = self.checked(block_ids).view(np.uint64), self.segments_of(shard)
        return self._bases[span] + ids[:, None] * self._strides[span]


def tensors_of(name: str, cache: torch.Tensor | Sequence[torch.Tensor]) -> list[torch.Tensor]:
    tensors = list(cache) if isinstance(cache, list | tuple) else [cache]
    understood = [tensor for tensor in tensors if isinstance(tensor, torch.Tensor)]
    if len(understood) != len(tensors):
        raise BadInputError(f"UCM does not understand the KV cache of {name}: it is not tensors")
    return understood
