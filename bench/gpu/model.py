"""Loads on a GPU against, and beside, the work of a model with Qwen2.5-14B's shape."""

import os
import statistics
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from bench.common.figures import Figure, ratio_figure
from bench.gpu.fixtures import HEAD_SIZE, LAYERS, GpuPrefix, Stopwatch, new_stream
from ucm._core import Blocks
from ucm._transfer.path import NativePath

_TOKENS, _BLOCK_TOKENS = 16384, 16
_HEADS, _KV_HEADS, _HIDDEN, _INTERMEDIATE = 40, 8, 5120, 13824
_DECODING_REQUESTS, _DECODE_STEPS = 32, 10
_ROUNDS = 7
_FUSED = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION]


def _weight(outputs: int, inputs: int) -> torch.Tensor:
    scale: float = inputs**-0.5
    return torch.randn(outputs, inputs, dtype=torch.bfloat16, device="cuda") * scale


class _Model:
    """All layers share one set of random weights, which is still ten times the GPU's cache. RoPE
    and the output head are left out, to the model's advantage."""

    def __init__(self) -> None:
        self._qkv = _weight((_HEADS + 2 * _KV_HEADS) * HEAD_SIZE, _HIDDEN)
        self._output = _weight(_HIDDEN, _HEADS * HEAD_SIZE)
        self._gate_and_up = _weight(2 * _INTERMEDIATE, _HIDDEN)
        self._down = _weight(_HIDDEN, _INTERMEDIATE)

    def operations(self, tokens: int) -> int:
        weights = (self._qkv, self._output, self._gate_and_up, self._down)
        causal_attention = 2 * tokens * _HEADS * HEAD_SIZE
        return LAYERS * tokens * (2 * sum(each.numel() for each in weights) + causal_attention)

    def forward(self, hidden: torch.Tensor) -> None:
        """`hidden` is requests x tokens x width."""
        for _ in range(LAYERS):
            mixed = functional.linear(functional.rms_norm(hidden, [_HIDDEN]), self._qkv)
            heads = torch.unflatten(mixed, -1, (-1, HEAD_SIZE)).transpose(1, 2)
            queries, keys, values = torch.split(heads, [_HEADS, _KV_HEADS, _KV_HEADS], dim=1)
            with sdpa_kernel(_FUSED, set_priority=True):
                attended = functional.scaled_dot_product_attention(
                    queries, keys, values, is_causal=True, enable_gqa=True
                )
            hidden = hidden + functional.linear(attended.transpose(1, 2).flatten(2), self._output)
            mixed = functional.linear(functional.rms_norm(hidden, [_HIDDEN]), self._gate_and_up)
            gate, up = mixed.chunk(2, dim=-1)
            hidden = hidden + functional.linear(functional.silu(gate) * up, self._down)


def _inputs(requests: int, tokens: int) -> torch.Tensor:
    return torch.randn(requests, tokens, _HIDDEN, dtype=torch.bfloat16, device="cuda")


def _decoder(model: _Model) -> Callable[[], object]:
    """Replays a graph, as vLLM does. With no context to attend to, the steps are the shortest."""
    hidden, graph = _inputs(_DECODING_REQUESTS, 1), torch.cuda.CUDAGraph()
    model.forward(hidden)
    with torch.cuda.graph(graph):
        model.forward(hidden)

    def decode() -> torch.Tensor:
        for _ in range(_DECODE_STEPS):
            graph.replay()
        torch.cuda.current_stream().synchronize()
        return hidden  # the graph reads it, so it must live as long

    return decode


@contextmanager
def _in_background_loop(work: Callable[[], object]) -> Iterator[None]:
    stop = threading.Event()

    def repeat() -> None:
        with torch.cuda.stream(new_stream()):  # or it would wait for the model's steps
            while not stop.is_set():
                work()

    with ThreadPoolExecutor(1) as thread:
        repeating = thread.submit(repeat)
        try:
            yield
        finally:
            stop.set()
        repeating.result()


@torch.inference_mode()
def measure() -> list[Figure]:
    kv, model, watch = GpuPrefix(_TOKENS, _BLOCK_TOKENS, _KV_HEADS), _Model(), Stopwatch()
    prefill, decode = partial(model.forward, _inputs(1, _TOKENS)), _decoder(model)
    blocks = Blocks(os.urandom(16 * len(kv.sources)))
    with kv.opened(NativePath) as path:
        kv.save(path, blocks)
        restore = partial(kv.load, path, blocks)
        for _ in range(1 + _ROUNDS):
            watch.time("prefill", prefill)
            watch.time("restore", restore)
            watch.time("restore again", restore)
            kv.check_and_clear("a restore")
            watch.time("decode", decode)
            with _in_background_loop(restore):
                watch.time("decode beside loads", decode, this_stream=True)
            watch.time("decode again", decode)
            with _in_background_loop(decode):
                watch.time("restore beside decode", restore, this_stream=True)
            kv.check_and_clear("a restore beside the model")
    seconds = watch.after_warm_up()
    rate = model.operations(_TOKENS) / statistics.median(seconds["prefill"]) / 1e12
    control = (seconds["restore again"], seconds["restore"])
    return [
        ratio_figure(
            f"Prefill of 16k tokens, at {rate:.0f} TFLOP/s, over their restore from Cache",
            seconds["prefill"],
            seconds["restore"],
            control=control,
            least=10,
        ),
        ratio_figure(
            "Time per token beside loads that never pause, over none",
            seconds["decode beside loads"],
            seconds["decode"],
            control=(seconds["decode again"], seconds["decode"]),
            most=1.05,
        ),
        ratio_figure(
            "The restore beside steps that never pause, over none",
            seconds["restore beside decode"],
            seconds["restore"],
            control=control,
        ),
    ]
