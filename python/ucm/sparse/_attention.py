"""Attention by true position, and keys at other positions. src/python_abi.h has the contracts."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from ucm import _native
from ucm._native import DTYPES, ROPE_TILE
from ucm.sparse._kernels import Packing, upload
from ucm.sparse._rotation import Rotation

NO_WINDOW = 2**30


class Caches(NamedTuple):
    layers: Sequence[torch.Tensor]  # each is [block][KV head][token][2 * channel]
    keys: Packing
    values: Packing
    query_heads: int


class Tokens(NamedTuple):
    """struct ucm_rope_batch, with tensors for its pointers."""

    starts: torch.Tensor
    positions: torch.Tensor
    scales: torch.Tensor
    table: torch.Tensor
    max_query_len: int


class Attention(ABC):
    def __init__(self, caches: Caches, rotation: Rotation, length: int, window: int) -> None:
        """No position or shift reaches `length`."""
        self.caches = caches
        self.device = caches.layers[0].device
        _, self.kv_heads, self.block_tokens, both = caches.layers[0].shape
        self.head_size = both // 2
        self._window = window
        self._order = upload(rotation.order, self.device)
        turns = rotation.turns([*range(ROPE_TILE), *range(0, length, ROPE_TILE)])
        self._turns = upload(turns, self.device)

    @abstractmethod
    def attend(
        self, layer: int, tokens: Tokens, queries: torch.Tensor, output: torch.Tensor
    ) -> None:
        """Both are [token][query head][channel], and may have rows to spare."""

    @abstractmethod
    def read(
        self, layer: int, slots: torch.Tensor, shifts: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Keys and values in float32. `slots` is int64, and `shifts` int32 and not negative."""


def _adjoin(offsets: Sequence[int]) -> bool:
    return bool((np.diff(offsets) == 1).all())


class HostAttention(Attention):
    def __init__(self, caches: Caches, rotation: Rotation, length: int, window: int) -> None:
        super().__init__(caches, rotation, length, window)
        first = caches.layers[0]
        self._addresses = np.array([cache.data_ptr() for cache in caches.layers], np.int64)
        self._offsets = [np.array(each, np.int32) for each in (*caches.keys, *caches.values)]
        self._columns = self._turns[:ROPE_TILE].T.contiguous()
        offsets = [each.ctypes.data for each in self._offsets]
        self.model = _native.RopeModel(
            caches=self._addresses.ctypes.data,
            keys=_native.Packing(*offsets[:3]),
            values=_native.Packing(*offsets[3:]),
            order=self._order.data_ptr(),
            turns=self._turns.data_ptr(),
            tile_columns=self._columns.data_ptr(),
            page_stride=first.stride(0) * first.element_size(),
            dtype=DTYPES.index(str(first.dtype)),
            block_tokens=self.block_tokens,
            head_size=self.head_size,
            kv_heads=self.kv_heads,
            query_heads=caches.query_heads,
            key_tokens_adjoin=_adjoin(caches.keys.tokens),
            value_channels_adjoin=_adjoin(caches.values.channels),
            window=window,
            max_lanes=16,
        )

    def attend(
        self, layer: int, tokens: Tokens, queries: torch.Tensor, output: torch.Tensor
    ) -> None:
        count = len(tokens.positions)
        queries, output = queries[:count].float().contiguous(), output[:count]
        is_direct = output.dtype == torch.float32 and output.is_contiguous()
        target = output if is_direct else torch.empty_like(queries)
        batch = _native.RopeBatch(
            *(each.data_ptr() for each in tokens[:4]),
            tokens.table.stride(0),
            len(tokens.starts) - 1,
        )
        _native.check(
            _native.rope_attend(self.model, batch, layer, queries.data_ptr(), target.data_ptr())
        )
        if not is_direct:
            output.copy_(target)

    def read(
        self, layer: int, slots: torch.Tensor, shifts: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        shape = (2, len(slots), self.kv_heads, self.head_size)
        keys, values = torch.empty(shape, dtype=torch.float32, device=self.device)
        _native.rope_read(
            self.model,
            layer,
            slots.data_ptr(),
            shifts.data_ptr(),
            len(slots),
            keys.data_ptr(),
            values.data_ptr(),
        )
        return keys, values
