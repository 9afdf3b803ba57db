"""Each store behind one interface. A driver runs in its store's environment, so imports late."""

import ctypes
import functools
import importlib
import json
import os
import select
import subprocess
import sys
import sysconfig
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench.store.kv_buffer import KvBuffer, Shape, keys

Half = NDArray[np.uint8]


@dataclass(frozen=True)
class Setup:
    directory: Path
    pools: Path
    shape: Shape
    direct: bool
    settings: Mapping[str, Any]


def data_files(directory: Path) -> list[Path]:
    """Every store names a block's file by a long hash, and its other files briefly."""
    return [
        Path(folder, name)
        for folder, _, names in os.walk(directory)
        for name in names
        if len(name) >= 32 and not name.startswith((".", "mb."))
    ]


_attach = functools.cache(KvBuffer)


def _require(condition: object, failure: str) -> None:
    if not condition:
        raise RuntimeError(failure)


class Driver(ABC):
    def open(self, buffer: int, setup: Setup) -> None:
        self.buffer = _attach(buffer)
        self.setup = setup
        self.file_blocks: int = setup.settings.get("blocks_per_file", 1)
        self.file_bytes = self.file_blocks * setup.shape.block_bytes
        self.offsets = setup.shape.runs(self.file_blocks)
        self.connect()

    def time(self, operation: str) -> float:
        started = time.perf_counter()
        getattr(self, operation)()
        return time.perf_counter() - started

    def clear(self) -> None:
        for file in data_files(self.setup.directory):
            file.unlink()

    def leave_only_files(self) -> None:  # noqa: B027
        """Empties a store's memory tier, if it has one."""

    def look_up(self) -> None:
        raise NotImplementedError

    @abstractmethod
    def connect(self) -> None: ...

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def save(self) -> None:
        """Returns once the files are written, which is not a sync."""

    @abstractmethod
    def load(self) -> None: ...


class Ucm(Driver):
    """As the connector drives it, on scattered pages."""

    def connect(self) -> None:
        from ucm import _core

        shape = self.setup.shape
        self._layout = shape.layout()
        self._blocks = _core.Blocks(b"".join(keys(shape.blocks, 16)))
        self._source, self._target = (
            _core.Memory(shape.pages() + np.uint64(half.ctypes.data))
            for half in (self.buffer.source, self.buffer.target)
        )
        self._store = self._open_store()
        while (stats := self._store.stats()).cache_ready_bytes < stats.cache_capacity_bytes:
            time.sleep(0.01)

    def _open_store(self, **overrides: str) -> Any:
        from ucm._core import Store

        settings = {
            "store_pipeline": "Posix",
            "storage_backends": self.setup.directory,
            "cache_directory": self.setup.pools,
            "io_direct": str(self.setup.direct).lower(),
            **self.setup.settings,
            **overrides,
        }
        return Store((key, str(value)) for key, value in settings.items())

    def close(self) -> None:
        self._store.close()

    def clear(self) -> None:
        self._store.flush().finish()
        self._store.remove(self._layout, self._blocks).wait()

    def leave_only_files(self) -> None:
        """Quicker than a new pool, which would have to grow."""
        if "Cache" in self._store.tiers:
            self.clear()
            writer = self._open_store(store_pipeline="Posix")
            writer.dump(self._layout, self._blocks, self._source).finish()
            writer.close()

    def save(self) -> None:
        self._store.dump(self._layout, self._blocks, self._source).finish()
        self._store.flush().finish()

    def load(self) -> None:
        self._tiers = self._store.load(self._layout, self._blocks, self._target).results()

    def look_up(self) -> None:
        self._tiers = self._store.lookup_prefix(self._layout, self._blocks).results()

    def time(self, operation: str) -> float:
        seconds = super().time(operation)
        if operation != "save":
            posix = self._store.tiers.index("Posix")
            _require((self._tiers == posix).all(), "Posix did not serve every block")
        return seconds


class VllmFs(Driver):
    """The calls of vLLM's fs tier, with the blocks split into jobs to keep its threads busy."""

    def connect(self) -> None:
        from vllm.fs_io_C import batch_lookup
        from vllm.v1.kv_offload.base import make_offload_key
        from vllm.v1.kv_offload.file_mapper import FileMapper
        from vllm.v1.kv_offload.tiering.fs import io

        self._io, self._batch_lookup = io, batch_lookup
        root = str(self.setup.directory)
        self._mapper = FileMapper(root, "model", 16, self.file_blocks, 1, 1, 1, 1, 0, "float16")
        self._keys = [make_offload_key(key, 0) for key in keys(len(self.offsets), 32)]
        threads = self.setup.settings.get("threads", 1)
        self._pool = ThreadPoolExecutor(threads)
        self._jobs = min(4 * threads, len(self._keys))

    def close(self) -> None:
        self._pool.shutdown()

    def save(self) -> None:
        self._move(self._io.batch_store_block, self.buffer.source)

    def load(self) -> None:
        self._move(self._io.batch_load_block, self.buffer.target)

    def look_up(self) -> None:
        _require(all(self._batch_lookup(self._paths())), "a block was not found")

    def _paths(self) -> list[str]:
        return [self._mapper.get_file_name(key) for key in self._keys]

    def _move(self, batch: Callable[..., None], half: Half) -> None:
        paths, offsets, jobs = self._paths(), self.offsets.tolist(), self._jobs

        def run(job: int) -> None:
            share = slice(job, None, jobs)
            batch(paths[share], half.data, offsets[share], self.file_bytes, self.setup.direct)

        list(self._pool.map(run, range(jobs)))


class LmcacheFs(Driver):
    """The native client under LMCache's fs_native adapter."""

    def connect(self) -> None:
        from lmcache.lmcache_fs import LMCacheFSClient

        settings = self.setup.settings
        self._client = LMCacheFSClient(
            str(self.setup.directory),
            settings["num_workers"],
            "",
            self.setup.direct,
            0,
            settings.get("num_read_workers", 0),
            0,
        )
        self._keys = [f"model@00000000@0@{key.hex()}" for key in keys(len(self.offsets), 32)]
        self._sources, self._targets = (
            [half.data[at : at + self.file_bytes] for at in self.offsets.tolist()]
            for half in (self.buffer.source, self.buffer.target)
        )

    def close(self) -> None:
        self._client.close()

    def save(self) -> None:
        self._client.submit_batch_set(self._keys, self._sources)
        self._wait()

    def load(self) -> None:
        self._client.submit_batch_get(self._keys, self._targets)
        self._wait()

    def look_up(self) -> None:
        self._client.submit_batch_exists(self._keys)
        self._wait()

    def _wait(self) -> None:
        while not (completions := self._client.drain_completions()):
            _require(select.select([self._client.event_fd()], [], [], 60)[0], "no answer")
        ((_, succeeded, error, found),) = completions
        _require(succeeded and all(found or ()), error or "a block was not found")


class Upstream(Driver):
    def connect(self) -> None:
        # Its store names torch only in annotations, and its Cache finds no CUDA runtime by itself.
        sys.modules.setdefault("torch", SimpleNamespace(Tensor=object))  # type: ignore[arg-type]
        ctypes.CDLL(f"{sysconfig.get_path('purelib')}/nvidia/cu13/lib/libcudart.so.13")
        connector = importlib.import_module("ucm.store.pipeline.connector")
        self._store = connector.UcmPipelineStore(
            {
                "store_pipeline": "Posix",
                "storage_backends": [str(self.setup.directory)],
                "device_id": 0,
                "io_direct": self.setup.direct,
                "posix_gc_enable": False,
                "data_dir_shard_bytes": 2,
                "timeout_ms": 60_000,
                **dict.fromkeys(("tensor_size", "shard_size", "block_size"), self.file_bytes),
                **self.setup.settings,
            }
        )
        self._keys = keys(len(self.offsets), 16)
        self._shards = [0] * len(self._keys)

    def close(self) -> None:
        del self._store

    def save(self) -> None:
        self._move(self._store.dump_data, self.buffer.source)

    def load(self) -> None:
        self._move(self._store.load_data, self.buffer.target)

    def look_up(self) -> None:
        last = self._store.lookup_on_prefix(self._keys)
        _require(last == len(self._keys) - 1, "a block was not found")

    def _move(self, start: Callable[..., Any], half: Half) -> None:
        addresses = self.offsets[:, None] + np.uint64(half.ctypes.data)
        self._store.wait(start(self._keys, self._shards, addresses))


class Fio(Driver):
    """Reads one file into a few buffers of its own, so it has no bytes to check."""

    def connect(self) -> None:
        self._file = self.setup.directory / keys(1, 16)[0].hex()

    def close(self) -> None:
        """It holds nothing open."""

    def save(self) -> None:
        self.buffer.source[: self.setup.shape.size].tofile(self._file)

    def load(self) -> None:
        options = {"filename": self._file, "direct": int(self.setup.direct), **self.setup.settings}
        flags = [f"--{key}={value}" for key, value in options.items()]
        command = ["fio", "--name=load", "--rw=read", "--readonly", "--output-format=json", *flags]
        huge_pages = {**os.environ, "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
        read = json.loads(subprocess.check_output(command, env=huge_pages))["jobs"][0]["read"]
        self._seconds = float(self.setup.shape.size / read["bw_bytes"])

    def time(self, operation: str) -> float:
        """By fio's own clock, which leaves out its start."""
        seconds = super().time(operation)
        return self._seconds if operation == "load" else seconds
