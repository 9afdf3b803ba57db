"""Stores, layouts and tasks (include/ucm/store.h, which has their contracts)."""

import ctypes
import enum
import errno
import itertools
import os
import threading
import weakref
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ucm import _native
from ucm._bridge.bridge import BridgeThread, start_bridges
from ucm._errors import BadInputError, StoreError
from ucm._native import ID_BYTES

Settings = Sequence[tuple[str, str]]
Results = NDArray[np.int32]


class Part(NamedTuple):
    group: int = 0
    first_layer: int = 0
    layers: int = 0
    first_head: int = 0
    heads: int = 0
    total_heads: int = 0


class Element(enum.IntEnum):
    UNKNOWN = 0
    BF16 = 1
    FP16 = 2
    OTHER = 3


class ShardShape(NamedTuple):
    element: Element = Element.UNKNOWN
    heads: int = 0
    channels: int = 0
    key_channels: int = 0

    @classmethod
    def within_limits(cls, element: Element, *sizes: int) -> "ShardShape":
        return cls(element, *sizes) if max(sizes) < 1 << 16 else cls(element)


@dataclass(frozen=True)
class Blocks:
    """A run of a chain, with its ids joined."""

    ids: bytes
    position: int = 0
    used_at_ns: int = 0
    namespace: bytes = bytes(ID_BYTES)
    hand_off: bool = False  # for dumps
    tenant: bytes = bytes(ID_BYTES)

    def __len__(self) -> int:
        return len(self.ids) // ID_BYTES

    def cut(self, first: int, end: int) -> "Blocks":
        ids = self.ids[first * ID_BYTES : end * ID_BYTES]
        return replace(self, ids=ids, position=self.position + first)


@dataclass(frozen=True)
class Memory:
    """Where a transfer's blocks lie in the engine."""

    addresses: NDArray[np.uint64]
    first_shard: int = 0
    shard_count: int = 0
    stream: int = 0
    event: int = 0
    owner: object = None  # kept alive until the task has ended


class Layout:
    def __init__(
        self,
        shards: Sequence[Sequence[int]] = (),
        parts: Sequence[Part] = (Part(),),
        record_blocks: int = 1,
        heads_are_runs: bool = False,
        shapes: Sequence[ShardShape] = (),
    ) -> None:
        """`shards` has the bytes of each shard's segments."""
        self.shards = shards
        self.parts = parts
        self.record_blocks = record_blocks
        self.heads_are_runs = heads_are_runs
        self.shapes = shapes
        segments = list(itertools.chain.from_iterable(shards))
        spec = _native.LayoutSpec(
            size=ctypes.sizeof(_native.LayoutSpec),
            parts=(_native.Part * len(parts))(*(_native.Part(*part) for part in parts)),
            part_count=len(parts),
            record_blocks=record_blocks,
            shard_count=len(shards),
            shard_segments=(ctypes.c_uint32 * len(shards))(*map(len, shards)),
            segment_bytes=(ctypes.c_uint64 * len(segments))(*segments),
            heads_are_runs=heads_are_runs,
            shard_shapes=(_native.ShardShape * len(shards))(
                *(_native.ShardShape(*each) for each in shapes)
            ),
        )
        self.handle = ctypes.c_void_p()
        _native.check(_native.layout_create(spec, self.handle))
        weakref.finalize(self, _native.layout_free, self.handle).atexit = False

    def can_be_quantised(self) -> bool:
        return any(shape.element in (Element.BF16, Element.FP16) for shape in self.shapes)


def _free_task(handle: ctypes.c_void_p, _memory: Memory | None) -> None:
    _native.task_free(handle)


class Task:
    """Dropping the last reference cancels it and waits for its end."""

    def __init__(self, handle: ctypes.c_void_p, count: int, memory: Memory | None = None) -> None:
        self._handle = handle
        self._count = count
        weakref.finalize(self, _free_task, handle, memory).atexit = False

    def wait(self, seconds: float | None = None) -> bool:
        """Whether the task has ended, however it did."""
        if seconds is not None and seconds <= 0:
            outcome = _native.task_poll(self._handle)
        else:
            outcome = _native.task_wait(self._handle, -1 if seconds is None else int(seconds * 1e6))
        return bool(outcome != -errno.EINPROGRESS)

    def finish(self) -> None:
        """Waits for the end, and raises if a block failed."""
        _native.check(_native.task_wait(self._handle, -1))

    def cancel(self) -> None:
        _native.task_cancel(self._handle)

    def results(self) -> Results:
        """Waits for the end. For each block, the index of its tier or a negative errno."""
        if not self.wait(0):
            self.wait()
        results = np.empty(self._count, np.int32)
        _native.check(_native.task_results(self._handle, results.ctypes.data, self._count))
        return results


def leading_successes(results: Results) -> int:
    failed = results < 0
    return int(failed.argmax()) if failed.any() else len(results)


def _close_store(handle: ctypes.c_void_p, bridges: ExitStack) -> None:
    if isinstance(threading.current_thread(), BridgeThread):  # the garbage collector runs anywhere
        threading.Thread(target=_close_store, args=(handle, bridges), daemon=True).start()
        return
    with bridges:
        _native.store_close(handle)


class Store:
    def __init__(self, settings: Iterable[tuple[str, str]]) -> None:
        self._handle = ctypes.c_void_p()
        with ExitStack() as bridges:
            native = start_bridges(settings, bridges)
            entries = [_native.Setting(key.encode(), os.fsencode(value)) for key, value in native]
            table = (_native.Setting * len(entries))(*entries)
            _native.check(_native.store_open(table, len(entries), self._handle))
            self._closer = weakref.finalize(self, _close_store, self._handle, bridges.pop_all())
        names = (_native.store_tier_name(self._handle, index) for index in itertools.count())
        self.tiers: list[str] = [name.decode() for name in itertools.takewhile(bool, names)]

    @property
    def handle(self) -> ctypes.c_void_p:
        if not self._closer.alive:
            raise StoreError("the store is closed")
        return self._handle

    def close(self) -> None:
        self._closer()

    def stats(self) -> _native.Stats:
        stats = _native.Stats(size=ctypes.sizeof(_native.Stats))
        _native.check(_native.store_stats(self.handle, stats))
        return stats

    def hide_transfers(self) -> None:
        """From the metrics."""
        _native.store_hide_transfers(self.handle)

    def is_healthy(self) -> bool:
        """False while a tier is out of service."""
        return bool(_native.store_is_healthy(self.handle))

    def shared_blocks(self, chain: Blocks, stride: int, *, adds: bool) -> int:
        """As src/python_abi.h describes."""
        return int(_native.store_shared_blocks(self.handle, chain.ids, len(chain), stride, adds))

    def lookup(self, layout: Layout, blocks: Blocks) -> Task:
        return self._start(_native.lookup, layout, blocks)

    def lookup_prefix(self, layout: Layout, blocks: Blocks) -> Task:
        return self._start(_native.lookup_prefix, layout, blocks)

    def load(self, layout: Layout, blocks: Blocks, memory: Memory) -> Task:
        return self._start(_native.load, layout, blocks, memory)

    def dump(self, layout: Layout, blocks: Blocks, memory: Memory) -> Task:
        return self._start(_native.dump, layout, blocks, memory)

    def offload(self, layout: Layout, blocks: Blocks, memory: Memory) -> Task:
        """As src/python_abi.h describes."""
        return self._start(_native.offload, layout, blocks, memory)

    def pin(self, layout: Layout, blocks: Blocks) -> Task:
        return self._start(_native.pin, layout, blocks)

    def remove(self, layout: Layout, blocks: Blocks) -> Task:
        return self._start(_native.remove, layout, blocks)

    def start_prefetch(self, layout: Layout, blocks: Blocks) -> Task:
        return self._start(_native.prefetch, layout, blocks)

    def prefetch(self, layout: Layout, blocks: Blocks) -> None:
        """Runs to its end with no task to hold."""
        _native.check(_native.prefetch(self.handle, _batch(layout, blocks), None))

    def locate(
        self, layout: Layout, last_ids: bytes, blocks: int, *, below: bool, may_wait: bool
    ) -> Task:
        """As src/python_abi.h describes."""
        handle, batch = ctypes.c_void_p(), _batch(layout, Blocks(last_ids))
        _native.check(_native.locate(self.handle, batch, blocks, below, may_wait, handle))
        return Task(handle, batch.count)

    def flush(self) -> Task:
        handle = ctypes.c_void_p()
        _native.check(_native.flush(self.handle, handle))
        return Task(handle, 0)

    def _start(
        self, operation: Any, layout: Layout, blocks: Blocks, memory: Memory | None = None
    ) -> Task:
        handle = ctypes.c_void_p()
        _native.check(operation(self.handle, _batch(layout, blocks, memory), handle))
        return Task(handle, len(blocks), memory)


def _batch(layout: Layout, blocks: Blocks, memory: Memory | None = None) -> _native.Batch:
    batch = _native.Batch(
        size=ctypes.sizeof(_native.Batch),
        layout=layout.handle,
        ids=blocks.ids,
        count=len(blocks),
        position=blocks.position,
        used_at_ns=blocks.used_at_ns,
        name_space=_native.as_id(blocks.namespace),
        flags=_native.HAND_OFF if blocks.hand_off else 0,
        tenant=_native.as_id(blocks.tenant),
    )
    if memory is not None:
        if memory.addresses.dtype != np.uint64 or not memory.addresses.flags.c_contiguous:
            raise BadInputError("addresses must be one contiguous array of uint64")
        batch.addresses = memory.addresses.ctypes.data
        batch.address_count = memory.addresses.size
        batch.first_shard, batch.shard_count = memory.first_shard, memory.shard_count
        batch.stream, batch.event = memory.stream, memory.event
    return batch
