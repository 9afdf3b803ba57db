"""Loads into SGLang's host pool, against its built-in file back ends."""

import functools
import os
import time
from contextlib import closing
from pathlib import Path
from typing import Any

from bench.common.environments import SGLANG, Remote
from bench.common.figures import UCM, UCM_AGAIN, Figure, speed_figure
from bench.common.options import Options
from bench.common.page_cache import drop_from_page_cache, read_into_page_cache
from bench.common.trials import interleave
from bench.store import real_kv
from bench.store.drivers import data_files
from harness.workspace import temporary_workspace

_LAYERS, _HEADS = 32, 16  # of 64 channels, which gives the 8 MiB pages of an 8B model
_PAGE_BYTES = 8 << 20
_CORES = len(os.sched_getaffinity(0))
_READERS = (1, _CORES, 4 * _CORES, 16 * _CORES)


class Backends:
    """All on one pool. They save its first half, and load its second."""

    def fill(self, pages: int, sample: Any) -> None:
        import torch

        from harness.sglang_pools import PAGE, attention_pool, chain, slots

        self._pool = attention_pool("page_first", 2 * pages, _LAYERS, _HEADS)
        self._keys = chain("bench", pages)
        self._backends: dict[str, Any] = {}
        self._source, self._target = (
            slots(self._pool, list(range(first, first + pages))) for first in (0, pages)
        )
        kv = torch.from_numpy(sample).view(torch.bfloat16)
        kv = kv[torch.arange(_LAYERS * _HEADS) % len(kv)].view(_LAYERS, _HEADS, -1, 2, 64)
        by_page = torch.split(kv.permute(3, 2, 0, 1, 4), PAGE, 1)
        for page in range(pages):
            self._pool.set_from_flat_data_page(page * PAGE, by_page[page % len(by_page)].flatten())

    def _open(self, kind: str, directory: Path, settings: dict[str, Any]) -> Any:
        from sglang.srt.mem_cache.storage.backend_factory import StorageBackendFactory

        from harness.sglang_pools import begin_chain, open_backend, storage_config

        if kind == UCM:
            store = {"store_pipeline": "Posix", "storage_backends": str(directory), **settings}
            backend = open_backend(
                {"ucm_connectors": [{"ucm_connector_config": store}]}, self._pool
            )
            begin_chain(backend, self._keys)
            return backend
        for name in ("FILE", "NIXL"):
            os.environ[f"SGLANG_HICACHE_{name}_BACKEND_STORAGE_DIR"] = str(directory)
        config = storage_config(extra_config=settings)
        backend = StorageBackendFactory.create_backend(kind, config, self._pool)
        backend.register_mem_pool_host(self._pool)
        return backend

    def add(self, name: str, kind: str, directory: Path, settings: dict[str, Any]) -> None:
        backend = self._backends[name] = self._open(kind, directory, settings)
        if kind != "file":
            backend.batch_set_v1(self._keys, self._source)
            return
        firsts = self._source[:: self._pool.page_size].tolist()
        backend.batch_set(self._keys, [self._pool.get_data_page(at) for at in firsts])

    def load(self, name: str) -> float:
        """Each as SGLang's cache controller calls it."""
        pool, backend, half = self._pool, self._backends[name], len(self._source)
        source, target = (pool.kv_buffer[:, at : at + half] for at in (0, half))
        target[..., 0, 0] = 0
        started = time.perf_counter()
        if name == "file":
            pages = backend.batch_get(
                self._keys, [pool.get_dummy_flat_data_page() for _ in self._keys]
            )
            for first, page in zip(self._target[:: pool.page_size].tolist(), pages, strict=True):
                pool.set_from_flat_data_page(first, page)
        else:
            backend.batch_get_v1(self._keys, self._target)
        seconds = time.perf_counter() - started
        if not source.equal(target):
            raise RuntimeError(f"{name} loaded wrong bytes")
        return seconds


def _compare(options: Options, direct: bool) -> Figure:
    pages = min(max(options.size // _PAGE_BYTES, 1), 128)  # SGLang's largest batch
    ours = {"io_direct": direct, **dict(options.settings)}
    nixl = {"use_direct_io": direct, "l3_cleaner_enabled": False}
    kinds: dict[str, tuple[str, dict[str, Any]]] = {
        UCM: (UCM, ours),
        UCM_AGAIN: (UCM, ours),
        "file": ("file", {}),
        **{f"fast_file x{each}": ("fast_file", {"read_workers": each}) for each in _READERS},
        "nixl": ("nixl", {**nixl, "plugin": {"posix": {"active": True}}}),
    }
    prepare = drop_from_page_cache if direct else read_into_page_cache
    with temporary_workspace() as workspace, closing(Remote(SGLANG, Backends)) as remote:
        remote.call("fill", pages, real_kv.sample())
        folders = {}
        for name, (kind, settings) in kinds.items():
            folders[name] = workspace.root / (kind if kind == "fast_file" else name)
            folders[name].mkdir(exist_ok=True)
            remote.call("add", name, kind, folders[name], settings)
        os.sync()

        def trial(name: str) -> float:
            prepare(data_files(folders[name]))
            return float(remote.call("load", name))

        samples = interleave(
            {name: functools.partial(trial, name) for name in kinds}, options.rounds
        )
    name = f"SGLang: {'direct load' if direct else 'load from the page cache'}, 8 MiB pages"
    return speed_figure(name, samples, least=1.1 if direct else None, size=pages * _PAGE_BYTES)


def measure(options: Options) -> list[Figure]:
    return [_compare(options, direct) for direct in (True, False)]
