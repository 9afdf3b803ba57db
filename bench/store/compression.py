"""What compression saves and encryption costs, on real KV. It runs in a process of its own, whose
disk can be throttled and whose network has only loopback."""

import os
import pickle
import secrets
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench.common.figures import Figure, ratio_figure
from bench.common.options import Options
from bench.common.page_cache import drop_from_page_cache
from bench.common.results import ROOT
from bench.common.trials import interleave, say
from bench.store import real_kv
from bench.store.drivers import data_files
from bench.store.kv_buffer import SHAPES, KvBuffer, Shape
from harness.backends.s3 import S3
from harness.faults import Faults
from harness.relay import delaying_relay
from harness.workspace import Workspace, temporary_workspace
from ucm._core import Blocks, Memory, Store
from ucm._settings.store import native_settings

_LEAST_RATIOS = {"lossless": 1.38, "int8": 1.9, "k6v4": 2.9}
_BANDWIDTH = 250_000_000
_THROTTLED_BYTES = 192 << 20
_SMALL_MODELS_SHAPE = Shape(30, 12 << 10, 8, 256, 3)


class _Stored:
    """The buffer's KV in one store."""

    def __init__(self, shape: Shape, buffer: KvBuffer, settings: Mapping[str, Any]) -> None:
        self._shape, self._buffer, self._settings = shape, buffer, settings
        self._layout = shape.layout()
        # Each has its own ids, since they may share a bucket.
        self._blocks = Blocks(secrets.token_bytes(16 * shape.blocks))
        self._store = Store(native_settings(settings))
        self._store.dump(self._layout, self._blocks, self._memory(buffer.source)).finish()

    def _memory(self, half: np.ndarray[Any, Any]) -> Memory:
        return Memory(self._shape.pages() + np.uint64(half.ctypes.data))

    def files(self) -> list[Path]:
        return data_files(self._settings["storage_backends"])

    def load(self) -> float:
        if self._settings.get("io_direct"):
            drop_from_page_cache(self.files())
        self._buffer.corrupt_target(self._shape.size)
        target, started = self._memory(self._buffer.target), time.perf_counter()
        self._store.load(self._layout, self._blocks, target).finish()
        seconds = time.perf_counter() - started
        if not self._buffer.target_matches(self._shape.size):
            raise RuntimeError("UCM loaded wrong bytes")
        return seconds

    def close(self) -> None:
        self._store.close()


def _in_files(workspace: Workspace, **more: Any) -> dict[str, Any]:
    folder = workspace.disk / secrets.token_hex(4)
    return {"store_pipeline": "Posix", "storage_backends": folder, **more}


def _throttled(workspace: Workspace) -> Workspace:
    return Workspace(workspace.root / "throttled", workspace.pools)


def _sizes(workspace: Workspace, buffer: KvBuffer, kv: NDArray[np.uint16]) -> Iterator[Figure]:
    shape = _SMALL_MODELS_SHAPE
    buffer.fill(shape, kv)
    for codec, least in _LEAST_RATIOS.items():
        with closing(_Stored(shape, buffer, _in_files(workspace, compression=codec))) as stored:
            ratio = shape.size / sum(file.stat().st_size for file in stored.files())
        name = f"KV bytes over stored bytes, {codec}"
        yield Figure(name, f"{ratio:.3f}", target=f">= {least}", met=ratio >= least)


def _speed_up(
    name: str,
    stored: Callable[[Mapping[str, Any]], _Stored],
    settings: tuple[Mapping[str, Any], Mapping[str, Any]],
    least: float,
    rounds: int,
) -> Figure:
    """The second's speed over the first's."""
    say(name)
    with closing(stored(settings[0])) as base, closing(stored(settings[1])) as changed:
        os.sync()
        trials = {"base": base.load, "changed": changed.load, "again": changed.load}
        samples = interleave(trials, rounds)
    control = (samples["again"], samples["changed"])
    return ratio_figure(name, samples["base"], samples["changed"], control=control, least=least)


def _with_limited_bandwidth(
    workspace: Workspace, buffer: KvBuffer, kv: NDArray[np.uint16], rounds: int
) -> Iterator[Figure]:
    shape = SHAPES["small"].with_size(_THROTTLED_BYTES)
    buffer.fill(shape, kv)

    def stored(settings: Mapping[str, Any]) -> _Stored:
        return _Stored(shape, buffer, settings)

    slow = _throttled(workspace)
    pair = (_in_files(slow, compression="none"), _in_files(slow))
    yield _speed_up("Lossless over raw, from a disk of 250 MB/s", stored, pair, 1.3, rounds)
    pair = (_in_files(slow), _encrypted(slow))
    yield _speed_up("Encrypted over plain, from a disk of 250 MB/s", stored, pair, 0.8, rounds)
    with ExitStack() as stack:
        server = stack.enter_context(closing(S3(workspace.root)))
        os.environ.update(server.environment())
        port = stack.enter_context(delaying_relay(server.port, 0, _BANDWIDTH))
        lossless = {"store_pipeline": "S3", **server.settings_via(port)}
        pair = ({**lossless, "compression": "none"}, lossless)
        yield _speed_up("Lossless over raw, from S3 at 250 MB/s", stored, pair, 1.3, rounds)


def _encrypted(workspace: Workspace, **more: Any) -> dict[str, Any]:
    (key_file := workspace.root / "key").write_text(secrets.token_hex(32))
    return _in_files(workspace, encryption_key_file=key_file, **more)


def _encryption(
    workspace: Workspace, buffer: KvBuffer, kv: NDArray[np.uint16], options: Options
) -> Iterator[Figure]:
    shape = SHAPES["small"].with_size(options.size)
    buffer.fill(shape, kv)
    for source, direct in (("the page cache", False), ("the disk, directly", True)):
        pair = (_in_files(workspace, io_direct=direct), _encrypted(workspace, io_direct=direct))
        name = f"Encrypted over plain, from {source}"
        yield _speed_up(name, lambda each: _Stored(shape, buffer, each), pair, 0.8, options.rounds)


def _measure_here(workspace: Workspace, options: Options, kv: NDArray[np.uint16]) -> list[Figure]:
    with closing(KvBuffer.create(max(options.size, _THROTTLED_BYTES))) as buffer:
        return [
            *_sizes(workspace, buffer, kv),
            *_with_limited_bandwidth(workspace, buffer, kv, options.rounds),
            *_encryption(workspace, buffer, kv, options),
        ]


def measure(options: Options) -> list[Figure]:
    with temporary_workspace() as workspace:
        _throttled(workspace).root.mkdir()
        faults = Faults(_throttled(workspace))
        faults.throttle_reads(_BANDWIDTH)
        exchange = workspace.root / "exchange"
        exchange.write_bytes(pickle.dumps((workspace, options, real_kv.sample())))
        command = ["scripts/loopback-only", sys.executable, "-m", __name__, str(exchange)]
        subprocess.run(command, cwd=ROOT, check=True, env={**os.environ, **faults.environment})
        figures: list[Figure] = pickle.loads(exchange.read_bytes())
        return figures


if __name__ == "__main__":
    _exchange = Path(sys.argv[1])
    _exchange.write_bytes(pickle.dumps(_measure_here(*pickle.loads(_exchange.read_bytes()))))
