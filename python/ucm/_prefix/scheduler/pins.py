"""Prompts that requests have asked to keep in Cache."""

import math
import os
import threading
import time
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field

from ucm._core import Blocks, Layout, Store, Task
from ucm._errors import StoreError
from ucm._metrics import registry
from ucm._native import ID_BYTES
from ucm._prefix.scheduler.load_cost import LoadCost
from ucm._prefix.scheduler.search import Hit
from ucm._rate_limit import warn_limited
from ucm.logger import init_logger

logger = init_logger(__name__)


@dataclass
class _Pin:
    batches: list[tuple[Layout, Blocks]]
    size: int
    until: float
    is_saved: Callable[[], bool]
    tasks: list[Task] | None = None
    made_at_ns: int = field(default_factory=time.time_ns)


class Pins:
    """They take half of Cache at most, and end with this process."""

    def __init__(self, store: Store, cost: LoadCost, layouts: Sequence[Sequence[Layout]]) -> None:
        """`layouts` has, for each group, one for each part that a rank on this host loads."""
        self._store, self._cost, self._layouts = store, cost, layouts
        self._capacity = store.stats().cache_capacity_bytes // 2 if "Cache" in store.tiers else 0
        self._size = 0
        self._pins: dict[bytes, _Pin] = {}  # by the prompt's last id
        self._pending: set[bytes] = set()
        self._next_end = math.inf
        self._lock = threading.RLock()
        registry.show_zero("pinned_bytes")

    def add(self, prompt: Hit, seconds: float, is_saved: Callable[[], bool]) -> int:
        """Replaces the prompt's earlier pin. Gives the tokens that it goes on to pin."""
        with self._lock:
            return self._add(prompt, seconds, is_saved)

    def maintain(self) -> None:
        if self._pins:
            with self._lock:
                self._maintain()

    def release_all(self, made_before_ns: float = math.inf) -> None:
        """Any thread may call this."""
        with self._lock:
            for name, pin in list(self._pins.items()):
                if pin.made_at_ns < made_before_ns:
                    self._release(name)

    def release_tenants(self, tags: Container[bytes]) -> None:
        """Any thread may call this."""
        with self._lock:
            for name, pin in list(self._pins.items()):
                if pin.batches[0][1].tenant in tags:
                    self._release(name)

    def _add(self, prompt: Hit, seconds: float, is_saved: Callable[[], bool]) -> int:
        name = prompt.chain.ids[-ID_BYTES:]
        self._release(name)
        batches = []
        for group, run in self._cost.runs(prompt, 0):
            blocks = self._cost.geometry.cut(prompt.chain, group, run.start, run.stop)
            batches += [(layout, blocks) for layout in self._layouts[group.number] if blocks]
        size = sum(len(blocks) * sum(map(sum, layout.shards)) for layout, blocks in batches)
        if not seconds or not size:
            return 0
        if self._size + size > self._capacity:
            warn_limited(logger, "a prompt is not pinned: pins take half of Cache at most")
            return 0
        self._pins[name] = pin = _Pin(batches, size, time.monotonic() + seconds, is_saved)
        self._pending.add(name)
        self._next_end = min(self._next_end, pin.until)
        self._grow(size)
        self._maintain()
        return prompt.tokens

    def _maintain(self) -> None:
        for name in list(self._pending):
            try:
                self._advance(name, self._pins[name])
            except StoreError as error:
                warn_limited(logger, "a prompt is not pinned: %s", error)
                self._release(name)
        if (now := time.monotonic()) >= self._next_end:
            for name in [name for name, pin in self._pins.items() if pin.until <= now]:
                self._release(name)
            self._next_end = min((pin.until for pin in self._pins.values()), default=math.inf)

    def _advance(self, name: bytes, pin: _Pin) -> None:
        if pin.tasks is None and pin.is_saved():
            pin.tasks = [self._store.pin(*batch) for batch in pin.batches]
        if pin.tasks and all(task.wait(0) for task in pin.tasks):
            self._pending.remove(name)
            if (worst := min(task.results().min() for task in pin.tasks)) < 0:
                raise StoreError(os.strerror(-worst))

    def _release(self, name: bytes) -> None:
        self._pending.discard(name)
        if pin := self._pins.pop(name, None):
            pin.tasks = None  # a task lets go when it is freed
            self._grow(-pin.size)

    def _grow(self, size: int) -> None:
        self._size += size
        registry.update("pinned_bytes", self._size)
