"""Each remote tier against its back end's own client, in a network that has only loopback."""

import functools
import importlib
import os
import pickle
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from bench.common.figures import UCM, UCM_AGAIN, Figure, speed_figure
from bench.common.options import Options
from bench.common.results import ROOT
from bench.common.trials import interleave, say
from bench.store.kv_buffer import SHAPES, KvBuffer, Shape, keys
from harness.backends.base import Client, Networked
from harness.relay import delaying_relay
from harness.workspace import temporary_workspace
from ucm._core import Blocks, Layout, Memory, Store
from ucm._settings.store import native_settings

_MAX_BYTES = 384 << 20
_LEAST_SPEED = {"Valkey": 0.9}  # of its own client's; 0.8 for the others
_MOST_ROUND_TRIPS = {"Valkey": 2}
_LOOKUP_BLOCKS = 1000
_ROUND_TRIP_SECONDS = 0.2  # far above the time that the server and the relay compute for


def _open(backend: Networked, settings: Mapping[str, Any]) -> closing[Store]:
    return closing(Store(native_settings({"store_pipeline": backend.tier, **settings})))


def _seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


class _Comparison:
    """UCM and the client read the very same objects, and write ones of the same names and size."""

    def __init__(self, backend: Networked, store: Store, shape: Shape, buffer: KvBuffer) -> None:
        self._backend, self._store, self._shape, self._buffer = backend, store, shape, buffer
        self._layout = Layout(
            [[shape.page_bytes]] * shape.layers, record_blocks=shape.record_blocks
        )
        self._blocks = Blocks(b"".join(keys(shape.blocks, 16)))
        self.save()
        self._names = backend.names()
        self.rows = np.stack([np.frombuffer(backend.get(name), np.uint8) for name in self._names])
        self._last_row = self.rows[-1].copy()

    def _memory(self, half: np.ndarray[Any, Any]) -> Memory:
        return Memory(self._shape.pages() + np.uint64(half.ctypes.data))

    def save(self) -> float:
        self._backend.clear()
        source = self._memory(self._buffer.source)
        return _seconds(lambda: self._store.dump(self._layout, self._blocks, source).finish())

    def load(self) -> float:
        self._buffer.corrupt_target(self._shape.size)
        target = self._memory(self._buffer.target)
        seconds = _seconds(lambda: self._store.load(self._layout, self._blocks, target).finish())
        if not self._buffer.target_matches(self._shape.size):
            raise RuntimeError("UCM loaded wrong bytes")
        return seconds

    def write(self, client: Client) -> float:
        self._backend.clear()
        return _seconds(lambda: client.write(self._names, self.rows))

    def read(self, client: Client) -> float:
        self.rows[-1] = 0
        seconds = _seconds(lambda: client.read(self._names, self.rows))
        if not np.array_equal(self.rows[-1], self._last_row):
            raise RuntimeError("the client read wrong bytes")
        return seconds


def _transfers(backend: Networked, shape: Shape, options: Options) -> Iterator[Figure]:
    settings = {**backend.settings(), **dict(options.settings)}
    with closing(KvBuffer.create(shape.size)) as buffer, _open(backend, settings) as store:
        comparison = _Comparison(backend, store, shape, buffer)
        with backend.clients(comparison.rows) as clients:
            for verb, ours, theirs in (
                ("Load from", comparison.load, comparison.read),
                ("Save to", comparison.save, comparison.write),
            ):
                say(name := f"{verb} {backend.tier}, {shape}")
                trials = {key: functools.partial(theirs, each) for key, each in clients.items()}
                sweep = interleave(trials, 2)
                best = min(sweep, key=lambda key: min(sweep[key]))
                compared: dict[str, Callable[[], float]] = {
                    UCM: ours,
                    UCM_AGAIN: ours,
                    "its client": trials[best],
                }
                samples = interleave(compared, options.rounds)
                least = _LEAST_SPEED.get(backend.tier, 0.8)
                yield speed_figure(name, samples, least=least, size=shape.size, note=best)


def _lookup(backend: Networked, record_blocks: int, rounds: int) -> Figure:
    backend.clear()
    layout = Layout([[1]], record_blocks=record_blocks)
    blocks, page = Blocks(os.urandom(16 * _LOOKUP_BLOCKS)), np.zeros(1, np.uint8)
    with _open(backend, backend.settings()) as store:
        addresses = np.full((len(blocks), 1), page.ctypes.data, np.uint64)
        store.dump(layout, blocks, Memory(addresses)).finish()

    def look_up(store: Store) -> None:
        if (store.lookup_prefix(layout, blocks).results() < 0).any():
            raise RuntimeError("a block was not found")

    with (
        delaying_relay(backend.port, _ROUND_TRIP_SECONDS) as port,
        _open(backend, {**backend.settings_via(port), "device": "none"}) as store,
    ):
        trial = functools.partial(_seconds, functools.partial(look_up, store))
        seconds = statistics.median(interleave({UCM: trial}, rounds)[UCM])
    round_trips, most = seconds / _ROUND_TRIP_SECONDS, _MOST_ROUND_TRIPS.get(backend.tier)
    return Figure(
        f"Round trips to look up 1,000 blocks in {backend.tier}, {record_blocks} to a record",
        f"{round_trips:.1f}",
        target=f"<= {most}" if most else "",
        met=round_trips <= most if most else None,
        detail=f"{seconds * 1000:.0f} ms, at {_ROUND_TRIP_SECONDS * 1000:.0f} ms each, n={rounds}",
    )


def _measure_here(name: str, options: Options) -> list[Figure]:
    kind = getattr(importlib.import_module(f"harness.backends.{name.lower()}"), name)
    shapes = [SHAPES[each].with_size(min(options.size, _MAX_BYTES)) for each in options.shapes]
    with temporary_workspace() as place, closing(kind(place.root)) as backend:
        os.environ.update(backend.environment())
        figures = [figure for shape in shapes for figure in _transfers(backend, shape, options)]
        return [*figures, *(_lookup(backend, blocks, options.rounds) for blocks in (8, 1))]


def measure(name: str, options: Options) -> list[Figure]:
    with tempfile.TemporaryDirectory() as folder:
        exchange = Path(folder, "exchange")
        exchange.write_bytes(pickle.dumps((name, options)))
        command = ["scripts/loopback-only", sys.executable, "-m", __name__, str(exchange)]
        subprocess.run(command, cwd=ROOT, check=True)
        figures: list[Figure] = pickle.loads(exchange.read_bytes())
        return figures


if __name__ == "__main__":
    _exchange = Path(sys.argv[1])
    _exchange.write_bytes(pickle.dumps(_measure_here(*pickle.loads(_exchange.read_bytes()))))
