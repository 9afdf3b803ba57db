"""ReRoPE's attention on a GPU, against torch's fused attention over the same keys."""

from functools import partial

import numpy as np
import torch
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

from bench.common.figures import Figure, ratio_figure
from bench.gpu.fixtures import TINY_ATTENTION, Stopwatch
from bench.gpu.setups import Setup
from bench.sparse.decode_batch import BLOCK_TOKENS, EIGHT_B, head_major
from ucm.sparse._attention import Caches, HostAttention, Tokens
from ucm.sparse._kernels import upload
from ucm.sparse._rotation import Rotation
from ucm.sparse._triton_attention import TritonAttention

_ROUNDS = 15
_BATCHES = {"prefill's last 2,048 tokens": (1, 2048), "a decode step of 16 requests": (16, 1)}


def _figure(setup: Setup, name: str, requests: int, count: int) -> Figure:
    shape, kind = (EIGHT_B, TritonAttention) if setup.on_gpu else (TINY_ATTENTION, HostAttention)
    device = torch.device(setup.device)
    heads, size, length = shape.kv_heads, shape.head_size, shape.tokens
    noise = partial(torch.randn, dtype=shape.dtype, device=device)
    cache = noise((requests * length // BLOCK_TOKENS, heads, BLOCK_TOKENS, 2 * size))
    keys = head_major(shape)
    caches = Caches(
        [cache], keys, keys._replace(heads=[at + size for at in keys.heads]), shape.query_heads
    )
    rotation = Rotation(np.arange(size, dtype=np.int32), 5e5 ** -np.linspace(0, 1, size // 2))
    attention = kind(caches, rotation, length, length // 8)
    tokens = Tokens(
        upload(list(range(0, requests * count + 1, count)), device),
        upload(list(range(length - count, length)) * requests, device),
        torch.full((requests * count,), size**-0.5, device=device),
        torch.randperm(len(cache), dtype=torch.int32, device=device).view(requests, -1),
        count,
    )
    queries = noise((requests * count, shape.query_heads, size))
    ours = partial(attention.attend, 0, tokens, queries, torch.empty_like(queries))
    # In decoding, a KV head's queries are given as if they were tokens, so keys are read once.
    dense_heads = heads if count == 1 else shape.query_heads
    dense = partial(
        scaled_dot_product_attention,
        queries.view(requests, dense_heads, -1, size),
        noise((requests, dense_heads, length, size)),
        noise((requests, dense_heads, length, size)),
        attn_mask=None if count == 1 else causal_lower_right(count, length),
    )
    watch = Stopwatch(setup.device)
    for _ in range(1 + _ROUNDS):
        for label, work in (("ReRoPE", ours), ("dense", dense), ("control", ours)):
            watch.time(label, work)
    seconds = watch.after_warm_up()
    return ratio_figure(
        f"Attention's time for {shape.name}, {name}, ReRoPE over dense",
        seconds["ReRoPE"],
        seconds["dense"],
        control=(seconds["control"], seconds["ReRoPE"]),
        most=1.5 if setup.on_gpu else None,
    )


def measure(setup: Setup) -> None:
    for name, batch in _BATCHES.items():
        setup.report.add_figures([_figure(setup, name, *batch)])
