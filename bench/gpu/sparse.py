"""Selection on a GPU, plus torch's fused attention over a quarter of the keys, against all."""

from collections.abc import Callable
from functools import partial

import torch
from torch.nn.functional import scaled_dot_product_attention

from bench.common.figures import Figure, ratio_figure
from bench.gpu.fixtures import Stopwatch
from bench.sparse.decode_batch import EIGHT_B, DecodeBatch, head_major
from ucm.sparse._cuda_kernels import CudaKernels

_ROUNDS = 27


def _figures(requests: int) -> list[Figure]:
    heads, size = EIGHT_B.kv_heads, EIGHT_B.head_size
    batch = DecodeBatch(EIGHT_B, CudaKernels, head_major(EIGHT_B), "cuda", requests)
    watch = Stopwatch()
    queries = batch.queries.view(requests, heads, -1, size)  # a KV head's, as if they were tokens
    unpaged = (EIGHT_B.layers, 2, requests, heads, EIGHT_B.tokens, size)
    planes = torch.randn(unpaged, dtype=EIGHT_B.dtype, device=batch.queries.device)

    def attend(tokens: int, layer: int) -> None:
        scaled_dot_product_attention(queries, *planes[layer, :, :, :, :tokens])

    def step(*stages: Callable[[int], None]) -> None:
        for layer in range(EIGHT_B.layers):
            for stage in stages:
                stage(layer)

    quarter = partial(attend, batch.kept_tokens)
    for _ in range(1 + _ROUNDS):
        watch.time("sparse", partial(step, batch.choose, quarter))
        watch.time("dense", partial(step, partial(attend, EIGHT_B.tokens)))
        watch.time("control", partial(step, batch.choose, quarter))
        watch.time("selection", partial(step, batch.choose))
    seconds = watch.after_warm_up()
    return [
        ratio_figure(
            f"Attention for {EIGHT_B.name} in a batch of {requests}, speed over dense",
            seconds["dense"],
            seconds["sparse"],
            control=(seconds["control"], seconds["sparse"]),
        ),
        ratio_figure("  selection's share of that time", seconds["selection"], seconds["sparse"]),
    ]


def measure() -> list[Figure]:
    return [figure for requests in (1, 8) for figure in _figures(requests)]
