"""`Cache|Posix` against upstream UCM's, whose Cache needs a GPU. One program drives both."""

import importlib
import os
import random
import sys
import time
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

from bench.common.environments import OURS, Remote
from bench.common.figures import UCM, UCM_AGAIN, Figure, speed_figure
from bench.common.trials import interleave
from bench.gpu.setups import Setup
from bench.store.drivers import data_files
from harness.workspace import Workspace

_BYTES = 1 << 30
_SHAPES = ((30, 24 << 10), (48, 512 << 10))
_ROUNDS = 7
_UPSTREAMS_MIN_BLOCKS = 1024  # in its Cache


class Pipeline:
    """A store that saves, and one with another Cache that therefore loads from the files."""

    def open(self, package: str | None, workspace: Workspace, layers: int, page: int) -> None:
        sys.path[:0] = [package] if package else []
        self._count, self._disk = _BYTES // (layers * page), workspace.disk
        shape = (layers, 2 * self._count, page)
        self._pool = torch.randint(256, shape, dtype=torch.uint8, device="cuda")
        places = random.sample(range(2 * self._count), 2 * self._count)
        self._sources, self._targets = places[: self._count], places[self._count :]
        self._disk.mkdir()
        least_cache = _UPSTREAMS_MIN_BLOCKS * layers * page if package else 0
        config = {
            "store_pipeline": "Cache|Posix",
            "storage_backends": [str(self._disk)],
            "cache_buffer_capacity_gb": 1 + (max(_BYTES, least_cache) >> 30),
            "share_buffer_enable": False,
            "io_direct": False,
            "posix_gc_enable": False,
            "data_dir_shard_bytes": 2,
            "device_id": 0,
            "tensor_size": page,
            **dict.fromkeys(("shard_size", "block_size"), layers * page),
            **({} if package else {"cache_directory": str(workspace.pools)}),
        }
        kind = importlib.import_module("ucm.store.pipeline.connector").UcmPipelineStore
        self._writer, self._reader = (kind({**config, "unique_id": each}) for each in "wr")
        self._files = kind({**config, "store_pipeline": "Posix", "device_id": -1})

    def save_and_load(self) -> tuple[float, float]:
        ids = [os.urandom(16) for _ in range(self._count)]
        self._pool[:, self._targets] = 0
        torch.cuda.synchronize()
        started = time.perf_counter()
        self._writer.wait(self._writer.dump_data(ids, *self._rows(self._sources)))
        while self._files.lookup_on_prefix(ids) < self._count - 1:
            time.sleep(0.002)
        saved = time.perf_counter()
        self._reader.wait(self._reader.load_data(ids, *self._rows(self._targets)))
        loaded = time.perf_counter()
        if not torch.equal(self._pool[:, self._sources], self._pool[:, self._targets]):
            raise RuntimeError("other bytes came back")
        for file in data_files(self._disk):
            file.unlink()
        return saved - started, loaded - saved

    def _rows(self, places: list[int]) -> tuple[list[int], Any]:
        layers = np.array([layer.data_ptr() for layer in self._pool], np.uint64)
        return [0] * len(places), layers + np.array(places, np.uint64)[:, None] * self._pool.shape[
            2
        ]


def _measure(setup: Setup, upstream: Path, layers: int, page: int) -> list[Figure]:
    with ExitStack() as stack:
        trials = {}
        for name, package in {UCM: None, UCM_AGAIN: None, "upstream UCM": str(upstream)}.items():
            folders = (setup.workspace.root, setup.workspace.pools)
            made = (stack.enter_context(TemporaryDirectory(dir=each)) for each in folders)
            workspace = Workspace(*map(Path, made))
            remote = stack.enter_context(closing(Remote(OURS, Pipeline)))
            remote.call("open", package, workspace, layers, page)
            trials[name] = partial(remote.call, "save_and_load")
        samples: dict[str, Any] = interleave(trials, _ROUNDS)
    return [
        speed_figure(
            f"Cache|Posix over upstream's, {op}, {layers} x {page >> 10} KiB",
            {name: [pair[index] for pair in pairs] for name, pairs in samples.items()},
            least=2,
            size=_BYTES - _BYTES % (layers * page),
        )
        for index, op in enumerate(("save to files", "load from files"))
    ]


def measure(setup: Setup) -> None:
    for shape in _SHAPES:
        setup.report.add_figures(
            _measure(setup, Path(os.environ["UCM_UPSTREAM"]).resolve(), *shape)
        )
