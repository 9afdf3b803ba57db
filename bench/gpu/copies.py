"""Scattered pages between a GPU and Cache, against one pinned copy of the same bytes."""

import ctypes
import os
from contextlib import ExitStack
from functools import partial

import numpy as np
import torch

from bench.common.figures import Figure, ratio_figure
from bench.gpu.fixtures import GpuPrefix, Stopwatch, new_stream
from ucm._core import Blocks
from ucm._transfer.path import NativePath
from ucm._transfer.torch_path import TorchPath

_TOKENS = 16384
_KV_HEADS = 4  # a 14B model's at tensor parallel 2
_ROUNDS = 9
_SOURCE_ACCESS_ORDER_ANY = 3


def _batched_memcpy(
    kv: GpuPrefix, pinned: torch.Tensor, op: str, stream: torch.cuda.Stream
) -> None:
    """The driver's own call for scattered copies, in CUDA 13's form."""
    pages = kv.share.pages.addresses(kv.targets if op == "load" else kv.sources).ravel()
    sizes = np.full(len(pages), pinned.nbytes // len(pages), np.uint64)
    host = np.uint64(pinned.data_ptr()) + np.arange(len(pages), dtype=np.uint64) * sizes
    arrays = (pages, host, sizes) if op == "load" else (host, pages, sizes)
    result = ctypes.CDLL("libcuda.so.1").cuMemcpyBatchAsync_v2(
        *(ctypes.c_void_p(array.ctypes.data) for array in arrays),
        ctypes.c_size_t(len(pages)),
        (ctypes.c_uint * 6)(_SOURCE_ACCESS_ORDER_ANY),
        (ctypes.c_size_t * 1)(0),
        ctypes.c_size_t(1),
        ctypes.c_void_p(stream.cuda_stream),
    )
    if result:
        raise RuntimeError(f"cuMemcpyBatchAsync failed with error {result}")


def _time_copies(block_tokens: int) -> dict[str, list[float]]:
    kv, watch, stream = GpuPrefix(_TOKENS, block_tokens, _KV_HEADS), Stopwatch(), new_stream()
    flat = torch.randint(256, (kv.bytes,), dtype=torch.uint8, device="cuda")
    pinned = torch.empty(kv.bytes, dtype=torch.uint8, pin_memory=True)
    has_batches = hasattr(ctypes.CDLL("libcuda.so.1"), "cuMemcpyBatchAsync_v2")
    with ExitStack() as stack:
        paths = [stack.enter_context(kv.opened(kind)) for kind in (NativePath, TorchPath)]
        for _ in range(1 + _ROUNDS):
            for name in ("pinned", "control"):
                watch.time(f"{name} save", partial(pinned.copy_, flat))
                watch.time(f"{name} load", partial(flat.copy_, pinned))
            for op in ("save", "load") if has_batches else ():
                watch.time(f"batched {op}", partial(_batched_memcpy, kv, pinned, op, stream))
            if has_batches:
                kv.check_and_clear("batched memcpy")
            for path in paths:
                blocks = Blocks(os.urandom(16 * len(kv.sources)))
                watch.time(f"{path.name} save", partial(kv.save, path, blocks))
                watch.time(f"{path.name} load", partial(kv.load, path, blocks))
                kv.check_and_clear(f"the {path.name} path")
    return watch.after_warm_up()


def measure() -> list[Figure]:
    baselines = [
        ("pinned", "one pinned copy", 0.9),
        ("batched", "batched memcpy", 1),
        ("torch", "the torch path", 1),
    ]
    figures = []
    for block_tokens in (16, 128):
        seconds = _time_copies(block_tokens)
        figures += [
            ratio_figure(
                f"{op.title()} of {block_tokens}-token pages, speed over {title}",
                seconds[f"{baseline} {op}"],
                seconds[f"native {op}"],
                control=(seconds[f"control {op}"], seconds[f"pinned {op}"]),
                least=least,
            )
            for op in ("load", "save")
            for baseline, title, least in baselines
            if f"{baseline} {op}" in seconds
        ]
    return figures
