"""What the benchmarks of sparse attention share: requests that decode with Sketch's defaults."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from ucm import _native
from ucm.sparse._kernels import Batch, Kernels, Packing, Row

BLOCK_TOKENS = 32
_RATIO, _FIRST_BLOCKS, _LAST_BLOCKS = 0.25, 1, 2


class Shape(NamedTuple):
    name: str
    tokens: int
    query_heads: int
    kv_heads: int
    head_size: int
    dtype: torch.dtype
    layers: int  # enough that even their summaries leave the processor's caches


EIGHT_B = Shape("an 8B model at 32k tokens", 32768, 32, 8, 128, torch.bfloat16, 8)
SMOL_LM2 = Shape("SmolLM2 at 8k tokens", 8192, 9, 3, 64, torch.float32, 30)


def head_major(shape: Shape) -> Packing:
    """Of keys, as a GPU's back ends have them."""
    token = 2 * shape.head_size
    return Packing(
        heads=[head * BLOCK_TOKENS * token for head in range(shape.kv_heads)],
        tokens=list(range(0, BLOCK_TOKENS * token, token)),
        channels=list(range(shape.head_size)),
    )


class DecodeBatch:
    """Blocks lie in random order. The keys are random, so the choice is scattered too."""

    def __init__(
        self,
        shape: Shape,
        kind: Callable[[_native.SparseModel, Sequence[torch.Tensor], Packing], Kernels],
        layout: Packing,
        device: str,
        requests: int = 1,
    ) -> None:
        model = _native.SparseModel(
            dtype=(torch.float32, torch.float16, torch.bfloat16).index(shape.dtype),
            block_tokens=BLOCK_TOKENS,
            head_size=shape.head_size,
            kv_heads=shape.kv_heads,
            query_heads=shape.query_heads,
            scale=shape.head_size**-0.5,
            bits=2,
            votes=1,
        )
        _native.check(_native.sparse_measure(model))
        blocks = shape.tokens // BLOCK_TOKENS
        kept = round(blocks * _RATIO)
        self.kept_tokens = kept * BLOCK_TOKENS
        pages = requests * (blocks + blocks // model.page_summaries + 1)
        pool = (pages, shape.kv_heads, BLOCK_TOKENS, 2 * shape.head_size)
        first_layer = torch.randn(pool, dtype=shape.dtype, device=device)
        self.caches = [first_layer.roll(layer, 0) for layer in range(shape.layers)]
        self.kernels = kind(model, self.caches, layout)

        order = torch.randperm(pages, dtype=torch.int32, device=device).view(requests, -1)
        self.table = order[:, :blocks].contiguous()
        self.short_table = torch.zeros_like(self.table)
        query = (shape.query_heads, shape.head_size)
        self.queries = torch.randn((requests, *query), dtype=shape.dtype, device=device)
        end, keep = blocks - _LAST_BLOCKS, kept - _FIRST_BLOCKS - _LAST_BLOCKS
        rows = [
            Row(
                pages=order[request, blocks:],
                queries=torch.zeros((shape.layers, *query), device=device),
                scores=torch.zeros((shape.layers, end), device=device),
                chosen=torch.zeros((shape.layers, keep), dtype=torch.int32, device=device),
                input=request,
                length=shape.tokens,
                first=_FIRST_BLOCKS,
                end=end,
                keep=keep,
                summarised=0,
                step=0,
                picks=True,
            )
            for request in range(requests)
        ]
        inputs = torch.tensor([[n, n] for n in range(requests)], dtype=torch.int32, device=device)
        self._batch = Batch(rows, inputs, self.table)
        for layer in range(shape.layers):
            self.choose(layer)
        for short, whole in zip(self.short_table.tolist(), self.table.tolist(), strict=True):
            if len(set(short[:kept]) & set(whole)) != kept:
                raise RuntimeError("selection did not give a quarter of the request's blocks")
        rows = [row._replace(summarised=end, step=1) for row in rows]  # as in 31 steps of 32
        self._batch = Batch(rows, inputs, self.table)

    def choose(self, layer: int) -> None:
        self.kernels.observe(self._batch, layer, self.queries)
        self.kernels.select(self._batch, layer)
        self.kernels.write_table(self._batch, layer, self.short_table)
