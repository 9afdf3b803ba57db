"""Selection on a GPU, plus torch's fused attention over a quarter of the keys, against all."""

from collections.abc import Callable
from functools import partial

import torch
from torch.nn.functional import scaled_dot_product_attention

from bench.common.figures import Figure, ratio_figure
from bench.gpu.fixtures import TINY_ATTENTION, Stopwatch
from bench.gpu.setups import Setup
from bench.sparse.decode_batch import EIGHT_B, DecodeBatch, head_major
from ucm.sparse._cuda_kernels import CudaKernels
from ucm.sparse._kernels import HostKernels

_ROUNDS = 27


def _figures(setup: Setup, requests: int) -> list[Figure]:
    shape, kind = (EIGHT_B, CudaKernels) if setup.on_gpu else (TINY_ATTENTION, HostKernels)
    heads, size = shape.kv_heads, shape.head_size
    batch = DecodeBatch(shape, kind, head_major(shape), setup.device, requests)
    watch = Stopwatch(setup.device)
    queries = batch.queries.view(requests, heads, -1, size)  # a KV head's, as if they were tokens
    unpaged = (shape.layers, 2, requests, heads, shape.tokens, size)
    planes = torch.randn(unpaged, dtype=shape.dtype, device=batch.queries.device)

    def attend(tokens: int, layer: int) -> None:
        scaled_dot_product_attention(queries, *planes[layer, :, :, :, :tokens])

    def step(*stages: Callable[[int], None]) -> None:
        for layer in range(shape.layers):
            for stage in stages:
                stage(layer)

    quarter = partial(attend, batch.kept_tokens)
    for _ in range(1 + _ROUNDS):
        watch.time("sparse", partial(step, batch.choose, quarter))
        watch.time("dense", partial(step, partial(attend, shape.tokens)))
        watch.time("control", partial(step, batch.choose, quarter))
        watch.time("selection", partial(step, batch.choose))
    seconds = watch.after_warm_up()
    return [
        ratio_figure(
            f"Attention for {shape.name} in a batch of {requests}, speed over dense",
            seconds["dense"],
            seconds["sparse"],
            control=(seconds["control"], seconds["sparse"]),
        ),
        ratio_figure("  selection's share of that time", seconds["selection"], seconds["sparse"]),
    ]


def measure(setup: Setup) -> None:
    for requests in (1, 8):
        setup.report.add_figures(_figures(setup, requests))
