"""What the GPU benchmarks share: a 14B model's KV pool, a grown Cache, and a clock."""

import random
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any

import torch

from harness.workspace import temporary_workspace
from ucm._core import Blocks, Layout
from ucm._settings.store import native_settings
from ucm._transfer.pages import Pages
from ucm._transfer.path import NativePath, Path, Share, Transfer
from ucm._transfer.torch_path import TorchPath

LAYERS, HEAD_SIZE = 48, 128
_RECORD_TOKENS = 128


class Stopwatch:
    def __init__(self) -> None:
        self._seconds: dict[str, list[float]] = defaultdict(list)

    def time(self, name: str, work: Callable[[], object], *, this_stream: bool = False) -> None:
        wait = torch.cuda.current_stream().synchronize if this_stream else torch.cuda.synchronize
        wait()
        started = time.perf_counter()
        work()
        wait()
        self._seconds[name].append(time.perf_counter() - started)

    def after_warm_up(self) -> dict[str, list[float]]:
        return {name: series[1:] for name, series in self._seconds.items()}


def new_stream() -> Any:
    return torch.get_device_module("cuda").Stream()


def _succeed(transfer: Transfer) -> None:
    if (error := transfer.results().min()) < 0:
        raise RuntimeError(f"a transfer failed with error {error}")


class GpuPrefix:
    """A prefix lies in the `sources` blocks and is loaded into `targets`, both in random order."""

    def __init__(self, tokens: int, block_tokens: int, kv_heads: int) -> None:
        count = tokens // block_tokens
        shape = (LAYERS, 2 * count, kv_heads, block_tokens, 2 * HEAD_SIZE)
        self.pool = torch.randn(shape, dtype=torch.bfloat16, device="cuda")
        pages = Pages({f"layer.{n}": layer for n, layer in enumerate(self.pool)}, 2 * count)
        self.share = Share(
            pages, Layout(pages.shards, record_blocks=_RECORD_TOKENS // block_tokens)
        )
        self.bytes = pages.block_bytes * count
        places = random.sample(range(2 * count), 2 * count)
        self.sources, self.targets = places[:count], places[count:]

    @contextmanager
    def opened(self, kind: type[NativePath] | type[TorchPath]) -> Iterator[Path]:
        with temporary_workspace() as workspace:
            config = workspace.store_config(
                store_pipeline="Cache", cache_buffer_capacity_gb=f"{self.bytes * 5 // 4}B"
            )
            with closing(kind([self.share], native_settings(config))) as path:
                while (stats := path.store.stats()).cache_ready_bytes < stats.cache_capacity_bytes:
                    time.sleep(0.05)
                yield path

    def save(self, path: Path, blocks: Blocks) -> None:
        _succeed(path.dump(self.share, blocks, self.sources))

    def load(self, path: Path, blocks: Blocks) -> None:
        _succeed(path.load(self.share, blocks, self.targets))

    def check_and_clear(self, who: str) -> None:
        bits = self.pool.view(torch.int16)
        if not torch.equal(bits[:, self.sources], bits[:, self.targets]):
            raise RuntimeError(f"{who} gave back other bytes")
        bits[:, self.targets] = 0
