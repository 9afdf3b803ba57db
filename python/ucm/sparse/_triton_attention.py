"""The twin of src/rope for a GPU. Its attention is Triton's work, for the tensor cores."""
# mypy: allow-untyped-decorators

from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from ucm._errors import BadInputError
from ucm._native import ROPE_TILE
from ucm.sparse._attention import NO_WINDOW, Attention, Caches, Tokens
from ucm.sparse._rotation import Rotation

_MIN_SIDE = 16  # of a product
_PREFILL_ROWS = 64
_LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _turn(
    x: tl.tensor,
    y: tl.tensor,
    turns: tl.tensor,
    row: tl.tensor,
    direction: tl.constexpr,
    pairs: tl.tensor,
    PAIRS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    at = turns + row * 2 * PAIRS + pairs
    cosine = tl.load(at, pairs < PAIRS, other=0.0)
    sine = direction * tl.load(at + PAIRS, pairs < PAIRS, other=0.0)
    return x * cosine - y * sine, y * cosine + x * sine


@triton.jit
def _logits(
    query_x: tl.tensor, query_y: tl.tensor, key_x: tl.tensor, key_y: tl.tensor, dtype: tl.constexpr
) -> tl.tensor:
    logits = tl.dot(query_x.to(dtype), tl.trans(key_x.to(dtype)), input_precision="ieee")
    return tl.dot(query_y.to(dtype), tl.trans(key_y.to(dtype)), logits, input_precision="ieee")


# A program takes some tokens of one request, with all the query heads of one KV head.
@triton.jit(do_not_specialize=["table_stride"])
def _attend(
    output: tl.tensor,
    queries: tl.tensor,
    cache: tl.tensor,
    starts: tl.tensor,
    positions: tl.tensor,
    scales: tl.tensor,
    table: tl.tensor,
    order: tl.tensor,
    turns: tl.tensor,
    table_stride: tl.tensor,
    OUTPUT_STRIDES: tl.constexpr,
    QUERY_STRIDES: tl.constexpr,
    CACHE_STRIDES: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    GROUP: tl.constexpr,
    PAIRS: tl.constexpr,
    PADDED_PAIRS: tl.constexpr,
    PAIRS_ARE_HALVES: tl.constexpr,
    WINDOW: tl.constexpr,
    HAS_WINDOW: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    request, head = tl.program_id(1), tl.program_id(2)
    first = tl.load(starts + request) + tl.program_id(0) * (ROWS // GROUP)
    end = tl.minimum(tl.load(starts + request + 1), first + ROWS // GROUP)
    if first >= end:
        return
    dtype: tl.constexpr = cache.dtype.element_ty
    rows = tl.arange(0, ROWS)[:, None]
    tokens = tl.minimum(first + rows // GROUP, end - 1).to(tl.int64)
    query_heads = head * GROUP + rows % GROUP
    own = tl.load(positions + tokens)
    lowest, highest = tl.min(own), tl.max(own)
    scale = tl.load(scales + tokens) * _LOG2_E

    pairs, channels = tl.arange(0, PADDED_PAIRS)[None, :], tl.arange(0, 2 * PADDED_PAIRS)[None, :]
    is_pair, is_channel = pairs < PAIRS, channels < 2 * PAIRS
    if PAIRS_ARE_HALVES:  # so that the compiler sees whole runs to load
        x_channels, y_channels = pairs, PAIRS + pairs
    else:
        x_channels = tl.load(order + pairs, is_pair, other=0)
        y_channels = tl.load(order + PAIRS + pairs, is_pair, other=0)
    query = queries + tokens * QUERY_STRIDES[0] + query_heads * QUERY_STRIDES[1]
    near_x = tl.load(query + x_channels, is_pair, other=0.0)
    near_y = tl.load(query + y_channels, is_pair, other=0.0)
    if HAS_WINDOW:
        back = tl.maximum(own - WINDOW, 0)
        far_x, far_y = _turn(near_x, near_y, turns, back % TILE, -1, pairs, PAIRS)
        far_x, far_y = _turn(far_x, far_y, turns, TILE + back // TILE, -1, pairs, PAIRS)

    peak = tl.full((ROWS, 1), -3e38, tl.float32)
    weight = tl.zeros((ROWS, 1), tl.float32)
    mixed = tl.zeros((ROWS, 2 * PADDED_PAIRS), tl.float32)
    within = tl.arange(0, TILE)[:, None]
    for start in range(0, highest + 1, TILE):
        keys = start + within
        is_key = keys <= highest
        blocks = tl.load(table + request * table_stride + keys // BLOCK_TOKENS, is_key, other=0)
        entries = cache + blocks.to(tl.int64) * CACHE_STRIDES[0]
        entries += head.to(tl.int64) * CACHE_STRIDES[1] + keys % BLOCK_TOKENS * CACHE_STRIDES[2]
        key_x = tl.load(entries + x_channels, is_key & is_pair, other=0.0)
        key_y = tl.load(entries + y_channels, is_key & is_pair, other=0.0)
        distances = own - (start + tl.arange(0, TILE)[None, :])
        logits = tl.zeros((ROWS, TILE), tl.float32)
        if start + TILE - 1 > lowest - WINDOW:
            logits = _logits(near_x, near_y, key_x, key_y, dtype)
        if HAS_WINDOW and start <= highest - WINDOW:
            back_x, back_y = _turn(key_x, key_y, turns, within, -1, pairs, PAIRS)
            on_x, on_y = _turn(far_x, far_y, turns, TILE + start // TILE, 1, pairs, PAIRS)
            far = _logits(on_x, on_y, back_x, back_y, dtype)
            logits = tl.where(distances >= WINDOW, far, logits)
        logits = tl.where(distances >= 0, logits * scale, -3e38)
        new_peak = tl.maximum(peak, tl.max(logits, 1, keep_dims=True))
        shares, factor = tl.exp2(logits - new_peak), tl.exp2(peak - new_peak)
        values = tl.load(entries + 2 * PAIRS + channels, is_key & is_channel, other=0.0)
        mixed = tl.dot(shares.to(dtype), values, mixed * factor, input_precision="ieee")
        weight = weight * factor + tl.sum(shares, 1, keep_dims=True)
        peak = new_peak
    place = tokens * OUTPUT_STRIDES[0] + query_heads * OUTPUT_STRIDES[1] + channels
    tl.store(output + place, (mixed / weight).to(dtype), (first + rows // GROUP < end) & is_channel)


class TritonAttention(Attention):
    def __init__(self, caches: Caches, rotation: Rotation, length: int, window: int) -> None:
        super().__init__(caches, rotation, length, window)
        cache, size = caches.layers[0], self.head_size
        heads = list(range(0, self.kv_heads * cache.stride(1), cache.stride(1)))
        tokens = list(range(0, self.block_tokens * cache.stride(2), cache.stride(2)))
        usual = (heads, tokens, list(range(size)))
        if caches.keys != usual or caches.values != ([at + size for at in heads], *usual[1:]):
            raise BadInputError(
                "UCM does not know how this attention back end packs its pages: use "
                "--attention-backend FLASH_ATTN or TRITON_ATTN"
            )
        self._group = caches.query_heads // self.kv_heads
        self._pairs_are_halves = bool((rotation.order == np.arange(size)).all())

    def constants(self, rows_needed: int) -> dict[str, Any]:
        rows = _MIN_SIDE if rows_needed <= _MIN_SIDE else _PREFILL_ROWS
        return {
            "CACHE_STRIDES": self.caches.layers[0].stride()[:3],
            "BLOCK_TOKENS": self.block_tokens,
            "GROUP": self._group,
            "PAIRS": self.head_size // 2,
            "PADDED_PAIRS": max(_MIN_SIDE, triton.next_power_of_2(self.head_size // 2)),
            "PAIRS_ARE_HALVES": self._pairs_are_halves,
            "WINDOW": self._window,
            "HAS_WINDOW": self._window != NO_WINDOW,
            "ROWS": max(rows, triton.next_power_of_2(self._group)),
            "TILE": ROPE_TILE,
        }

    def attend(
        self, layer: int, tokens: Tokens, queries: torch.Tensor, output: torch.Tensor
    ) -> None:
        constants = self.constants(tokens.max_query_len * self._group)
        runs = triton.cdiv(tokens.max_query_len, constants["ROWS"] // self._group)
        _attend[runs, len(tokens.starts) - 1, self.kv_heads](
            *(output, queries, self.caches.layers[layer], *tokens[:4], self._order, self._turns),
            tokens.table.stride(0),
            OUTPUT_STRIDES=output.stride()[:2],
            QUERY_STRIDES=queries.stride()[:2],
            **constants,
            num_stages=1,  # more would not fit some GPUs' shared memory with large heads
        )

    def read(
        self, layer: int, slots: torch.Tensor, shifts: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        cache = self.caches.layers[layer]
        entries = cache[slots // self.block_tokens, :, slots % self.block_tokens].float()
        keys, values = entries.chunk(2, -1)
        turned = torch.complex(*keys[..., self._order].chunk(2, -1))
        for rows in (shifts % ROPE_TILE, ROPE_TILE + shifts // ROPE_TILE):
            turned *= torch.complex(*self._turns[rows, None].chunk(2, -1))
        keys[..., self._order] = torch.cat((turned.real, turned.imag), -1)
        return keys.contiguous(), values.contiguous()
