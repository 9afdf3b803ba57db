"""Scattered pages between a GPU and Cache, against one pinned copy of the same bytes."""

import ctypes
import os
import random
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch

from bench.common.figures import ratio_figure
from bench.gpu.fixtures import Stopwatch, succeed, wait_for_cache
from bench.gpu.setups import HEAD_SIZE, Setup
from ucm._core import Blocks, Layout
from ucm._settings.store import native_settings
from ucm._transfer.pages import Pages
from ucm._transfer.path import NativePath, Path, Share
from ucm._transfer.torch_path import TorchPath

_RECORD_TOKENS = 128
_ROUNDS = 9
_SOURCE_ACCESS_ORDER_ANY = 3


class _Prefix:
    """It lies in the `sources` blocks and is loaded into `targets`, both in random order."""

    def __init__(self, setup: Setup, block_tokens: int) -> None:
        self._setup = setup
        model, count = setup.shape, setup.tokens // block_tokens
        heads = (
            model.kv_heads // 2
        )  # at tensor parallel 2, for smaller pages than the engines' here
        shape = (model.layers, 2 * count, heads, block_tokens, 2 * HEAD_SIZE)
        self.pool = torch.randn(shape, dtype=torch.bfloat16, device=setup.device)
        pages = Pages({f"layer.{n}": layer for n, layer in enumerate(self.pool)}, 2 * count)
        self.share = Share(
            pages, Layout(pages.shards, record_blocks=_RECORD_TOKENS // block_tokens)
        )
        self.bytes = pages.block_bytes * count
        places = random.sample(range(2 * count), 2 * count)
        self.sources, self.targets = places[:count], places[count:]

    @contextmanager
    def opened(self, kind: type[NativePath] | type[TorchPath]) -> Iterator[Path]:
        config = self._setup.workspace.store_config(
            store_pipeline="Cache",
            cache_buffer_capacity_gb=f"{2 * self.bytes}B",
            unique_id=kind.name,
        )
        with closing(kind([self.share], native_settings(config))) as path:
            self._setup.report.results.add(f"- {wait_for_cache(path)}")
            yield path

    def save(self, path: Path, blocks: Blocks) -> None:
        succeed(path.dump(self.share, blocks, self.sources))

    def load(self, path: Path, blocks: Blocks) -> None:
        succeed(path.load(self.share, blocks, self.targets))

    def check_and_clear(self, who: str) -> None:
        bits = self.pool.view(torch.int16)
        if not torch.equal(bits[:, self.sources], bits[:, self.targets]):
            raise RuntimeError(f"{who} gave back other bytes")
        bits[:, self.targets] = 0


def _batched_memcpy(kv: _Prefix, pinned: torch.Tensor, op: str, stream: Any) -> None:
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


def _time_copies(setup: Setup, block_tokens: int) -> dict[str, list[float]]:
    kv, watch = _Prefix(setup, block_tokens), Stopwatch(setup.device)
    stream = torch.get_device_module(setup.device).Stream()
    flat = torch.randint(256, (kv.bytes,), dtype=torch.uint8, device=setup.device)
    pinned = torch.empty(kv.bytes, dtype=torch.uint8, pin_memory=setup.on_gpu)
    has_batches = setup.on_gpu and hasattr(ctypes.CDLL("libcuda.so.1"), "cuMemcpyBatchAsync_v2")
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


def measure(setup: Setup) -> None:
    baselines = [
        ("pinned", "one pinned copy", 0.9),
        ("batched", "batched memcpy", 1),
        ("torch", "the torch path", 1),
    ]
    for block_tokens in (16, 128):
        seconds = _time_copies(setup, block_tokens)
        figures = [
            ratio_figure(
                f"{op.title()} of {block_tokens}-token pages, speed over {title}",
                seconds[f"{baseline} {op}"],
                seconds[f"native {op}"],
                control=(seconds[f"control {op}"], seconds[f"pinned {op}"]),
                least=setup.target(least),
            )
            for op in ("load", "save")
            for baseline, title, least in baselines
            if f"{baseline} {op}" in seconds
        ]
        setup.report.add_figures(figures)
