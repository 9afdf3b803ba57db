"""Restores inside vLLM's worker, through the connector's own store and into its own KV pages.

A request's load is seen to end only at a step's end, so the log cannot time the copy itself.
"""

import os
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from vllm.distributed.kv_transfer import get_kv_transfer_group

from bench.gpu.fixtures import succeed, wait_for_cache
from ucm._core import Blocks


def _connector_worker() -> Any:
    return get_kv_transfer_group()._worker


class Restorer:
    """Mixed into the worker. It overwrites running requests' KV, whose answers nobody reads."""

    def wait_until_cache_is_ready(self) -> str:
        return wait_for_cache(_connector_worker().path)

    def save_for_restores(self, size: int) -> None:
        worker = _connector_worker()
        (share,) = worker.shares.values()
        count = size // share.pages.block_bytes
        places = random.sample(range(1, share.pages.num_blocks), count)  # vLLM reserves block 0
        self._restore = (share, Blocks(os.urandom(16 * count)), places)
        succeed(worker.path.dump(*self._restore))

    def start_restores(self) -> None:
        self._restores_end = threading.Event()
        self._restores = ThreadPoolExecutor(1).submit(self._repeat_restore)

    def stop_restores(self) -> list[float]:
        """Returns the seconds of each."""
        self._restores_end.set()
        return self._restores.result()[:-1]  # this call held up the model during the last

    def _repeat_restore(self) -> list[float]:
        path, seconds = _connector_worker().path, []
        device = torch.get_device_module(self._restore[0].pages.device)
        with device.stream(device.Stream()):  # or each would wait for the model's step
            while not self._restores_end.is_set():
                started = time.perf_counter()
                succeed(path.load(*self._restore))
                seconds.append(time.perf_counter() - started)
        return seconds
