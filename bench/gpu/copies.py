"""Scattered pages between a GPU and Cache, against one pinned copy of the same bytes."""

import ctypes
import os
from contextlib import ExitStack
from functools import partial

import numpy as np
import torch

from bench.common.figures import Figure, ratio_figure
from bench.gpu.fixtures import Rig, Stopwatch, new_stream
from ucm._core import Blocks
from ucm._transfer.path import NativePath
from ucm._transfer.torch_path import TorchPath

_TOKENS = 16384
_KV_HEADS = 4  # a 14B model's at tensor parallel 2
_ROUNDS = 9
_SOURCE_ACCESS_ORDER_ANY = 3


def _batched_memcpy(rig: Rig, pinned: torch.Tensor, way: str, stream: torch.cuda.Stream) -> None:
    """The driver's own call for scattered copies, in CUDA 13's form."""
    pages = rig.share.pages.addresses(rig.targets if way == "load" else rig.sources).ravel()
    sizes = np.full(len(pages), pinned.nbytes // len(pages), np.uint64)
    host = np.uint64(pinned.data_ptr()) + np.arange(len(pages), dtype=np.uint64) * sizes
    arrays = (pages, host, sizes) if way == "load" else (host, pages, sizes)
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
    rig, watch, stream = Rig(_TOKENS, block_tokens, _KV_HEADS), Stopwatch(), new_stream()
    flat = torch.randint(256, (rig.bytes,), dtype=torch.uint8, device="cuda")
    pinned = torch.empty(rig.bytes, dtype=torch.uint8, pin_memory=True)
    has_batches = hasattr(ctypes.CDLL("libcuda.so.1"), "cuMemcpyBatchAsync_v2")
    with ExitStack() as stack:
        paths = [stack.enter_context(rig.opened(kind)) for kind in (NativePath, TorchPath)]
        for _ in range(1 + _ROUNDS):
            for name in ("pinned", "control"):
                watch.time(f"{name} save", partial(pinned.copy_, flat))
                watch.time(f"{name} load", partial(flat.copy_, pinned))
            for way in ("save", "load") if has_batches else ():
                watch.time(f"batched {way}", partial(_batched_memcpy, rig, pinned, way, stream))
            if has_batches:
                rig.check_and_clear("batched memcpy")
            for path in paths:
                blocks = Blocks(os.urandom(16 * len(rig.sources)))
                watch.time(f"{path.name} save", partial(rig.save, path, blocks))
                watch.time(f"{path.name} load", partial(rig.load, path, blocks))
                rig.check_and_clear(f"the {path.name} path")
    return watch.after_warm_up()


def measure() -> list[Figure]:
    rivals = [
        ("pinned", "one pinned copy", 0.9),
        ("batched", "batched memcpy", 1),
        ("torch", "the torch path", 1),
    ]
    figures = []
    for block_tokens in (16, 128):
        seconds = _time_copies(block_tokens)
        figures += [
            ratio_figure(
                f"{way.title()} of {block_tokens}-token pages, speed over {title}",
                seconds[f"{rival} {way}"],
                seconds[f"native {way}"],
                control=(seconds[f"control {way}"], seconds[f"pinned {way}"]),
                least=least,
            )
            for way in ("load", "save")
            for rival, title, least in rivals
            if f"{rival} {way}" in seconds
        ]
    return figures
