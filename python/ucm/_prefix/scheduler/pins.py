"""Prompts that are kept in Cache, and how much of it each tenant's may take."""

import functools
import math
import os
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ucm._core import Blocks, Layout, Store, Task
from ucm._errors import StoreError
from ucm._ids import namespace
from ucm._metrics import registry
from ucm._native import ID_BYTES
from ucm._prefix.scheduler.load_cost import LoadCost
from ucm._prefix.scheduler.search import Hit
from ucm._rate_limit import warn_limited
from ucm._settings.clients import Clients
from ucm.logger import init_logger

logger = init_logger(__name__)

_HEADER_BYTES = 4096
_POLL_SECONDS = 0.02
# A removal waits for other engines' pins, and keeps one of the store's threads while it does.
_SECONDS_TO_REMOVE = 2
# Pins that share their records take no more of Cache, but each takes memory here.
_MAX_PINS_OF_A_TENANT, _MAX_PINS = 1024, 16384


class Holder(NamedTuple):
    tag: bytes
    is_operator: bool = False
    lease: bytes = b""  # a name for pins that are renewed and released together

    @property
    def account(self) -> bytes | None:
        return None if self.is_operator else self.tag


class Pinned(NamedTuple):
    tokens: int = 0
    seconds: float = 0


class _Record(NamedTuple):
    last_id: bytes
    group: int
    end: int  # in the blocks of its run
    size: int


class _Run(NamedTuple):
    layouts: Sequence[Layout]
    blocks: Blocks
    records: list[_Record]


@dataclass(eq=False)
class Pin:
    id: str
    holder: Holder
    tokens: int
    until: float  # on the monotonic clock
    last_id: bytes
    ids_end: int  # where that id ends in the chain's bytes
    runs: list[_Run]
    is_saved: Callable[[], bool]
    tasks: list[Task] | None = None  # a task lets go when it is freed
    earlier_tasks: list[Task] = field(default_factory=list)  # until its own have ended
    made_at_ns: int = field(default_factory=time.time_ns)

    @functools.cached_property
    def records(self) -> set[_Record]:
        return {record for run in self.runs for record in run.records}


@dataclass
class _Account:
    """A record counts once, however many pins have it."""

    pins: dict[str, Pin] = field(default_factory=dict)
    holds: Counter[_Record] = field(default_factory=Counter)
    size: int = 0


def _size(capacity: int, layouts: Sequence[Layout], blocks: int) -> int:
    """Of the records for some blocks. Each takes whole extents, as pool_file.c sizes those."""
    extent = 1 << min(20, max(14, (capacity >> 17).bit_length()))
    sizes = (_HEADER_BYTES + blocks * sum(map(sum, layout.shards)) for layout in layouts)
    return sum(size + -size % extent for size in sizes)


class Pins:
    """They end with this process. Any thread may call.

    A thread of their own starts and ends them, so they cost a step nothing, and also expire in an
    idle engine, whose Cache others may be using.
    """

    def __init__(
        self,
        store: Store,
        cost: LoadCost,
        layouts: Sequence[Sequence[Layout]],
        clients: Clients,
        engines: int,
    ) -> None:
        """`layouts` has, for each group, one for each part that a rank on this host loads. The
        clients' shares are divided among the server's `engines` on this host."""
        self._store, self._cost, self._layouts, self._clients = store, cost, layouts, clients
        self._capacity = store.stats().cache_capacity_bytes if "Cache" in store.tiers else 0
        self._engines = engines
        self._accounts: defaultdict[bytes | None, _Account] = defaultdict(_Account)
        self._size = self._count = 0
        self._pending: set[Pin] = set()
        self._removals: set[Pin] = set()
        self._next_end = math.inf
        self._changed = threading.Condition()
        self._keeper: threading.Thread | None = None
        registry.show_zero("pinned_bytes")

    def add(
        self, prompt: Hit, holder: Holder, seconds: float, is_saved: Callable[[], bool]
    ) -> Pinned:
        """Replaces the holder's pin on the same prompt. A lease's pin shortens none, and also
        replaces those on its beginning."""
        ids = prompt.chain.ids
        last_id, runs = ids[-ID_BYTES:], self._runs(prompt)
        owner = {"tag": holder.tag, "lease": holder.lease, "by": bytes([holder.is_operator])}
        name = namespace({"prompt": last_id, **owner}).hex()
        allowed, now = self._allowed(holder, seconds), time.monotonic()
        pin = Pin(name, holder, prompt.tokens, now + allowed, last_id, len(ids), runs, is_saved)
        with self._changed:
            replaced = self._replaced_by(pin, ids)
            if not seconds:
                for each in replaced:
                    self._release(each)
            if not seconds or not pin.records:
                return Pinned()
            if obstacle := self._obstacle(pin, len(replaced)):
                warn_limited(logger, "a prompt is not pinned: %s", obstacle)
                return Pinned()
            for each in replaced:
                pin.until = max(pin.until, each.until if holder.lease else 0)
                holding = each.earlier_tasks if each in self._pending else each.tasks
                pin.earlier_tasks += holding or []
                self._release(each)
            self._hold(pin)
        return Pinned(prompt.tokens, allowed)

    def renew(self, holder: Holder, seconds: float) -> None:
        until = time.monotonic() + self._allowed(holder, seconds)
        with self._changed:
            for pin in self._pins_of(holder):
                pin.until = max(pin.until, until)

    def release(self, holder: Holder, *, removes: bool = False) -> None:
        """With `removes`, the records that no other pin has also leave every tier."""
        with self._changed:
            released = self._pins_of(holder)
            for pin in released:
                self._release(pin)
            for pin in released if removes else ():
                pin.runs, pin.until = list(map(self._not_held, pin.runs)), math.inf
                self._removals.add(pin)
                self._changed.notify()

    def release_if(self, is_chosen: Callable[[Pin], bool]) -> int:
        with self._changed:
            chosen = list(filter(is_chosen, self.all()))
            for pin in chosen:
                self._release(pin)
        return len(chosen)

    def release_all(self, made_before_ns: float = math.inf) -> None:
        self.release_if(lambda pin: pin.made_at_ns < made_before_ns)

    def all(self) -> list[Pin]:
        with self._changed:
            return [pin for account in self._accounts.values() for pin in account.pins.values()]

    def close(self) -> None:
        with self._changed:
            self.release_all()
            self._removals.clear()
            self._keeper = None
            self._changed.notify()

    def _allowed(self, holder: Holder, seconds: float) -> float:
        if holder.is_operator:
            return seconds
        return min(seconds, self._clients.limits_of(holder.tag).max_pin_seconds)

    def _runs(self, prompt: Hit) -> list[_Run]:
        geometry, runs = self._cost.geometry, []
        for group, run in self._cost.runs(prompt, 0):
            layouts, step = self._layouts[group.number], geometry.record_blocks[group.number]
            if run and layouts:
                blocks = geometry.cut(prompt.chain, group, run.start, run.stop)
                size_of = functools.cache(functools.partial(_size, self._capacity, layouts))
                ends = [*range(step - run.start % step, len(run), step), len(run)]
                records = [
                    _Record(
                        blocks.ids[(end - 1) * ID_BYTES : end * ID_BYTES],
                        group.number,
                        end,
                        size_of(end - first),
                    )
                    for first, end in zip([0, *ends], ends, strict=False)
                ]
                runs.append(_Run(layouts, blocks, records))
        return runs

    def _pins_of(self, holder: Holder) -> list[Pin]:
        account = self._accounts.get(holder.account)
        return [pin for pin in account.pins.values() if pin.holder == holder] if account else []

    def _replaced_by(self, pin: Pin, ids: bytes) -> list[Pin]:
        def is_outgrown(other: Pin) -> bool:
            is_beginning = ids.endswith(other.last_id, 0, other.ids_end)
            return bool(pin.holder.lease) and is_beginning and other.until <= pin.until

        return [
            each for each in self._pins_of(pin.holder) if each.id == pin.id or is_outgrown(each)
        ]

    def _obstacle(self, pin: Pin, replaced: int) -> str | None:
        account = self._accounts.get(pin.holder.account) or _Account()
        added = sum(record.size for record in pin.records.difference(account.holds))
        if self._size + added > self._capacity // 2:
            return "pins take half of Cache at most"
        if pin.holder.is_operator:
            return None
        limits, room = self._clients.limits_of(pin.holder.tag), self._capacity / self._engines
        clients_size = self._size - self._accounts.get(None, _Account()).size
        if not limits.max_pin_seconds:
            return "its tenant's max_pin_seconds is 0"
        if account.size + added > limits.max_pin_share * room:
            return "its tenant's pins would take more than max_pin_share of Cache"
        if clients_size + added > self._clients.total_pin_share * room:
            return "clients' pins would take more than total_pin_share of Cache"
        if not replaced and (
            len(account.pins) >= _MAX_PINS_OF_A_TENANT or self._count >= _MAX_PINS
        ):
            return f"a tenant has {_MAX_PINS_OF_A_TENANT} pins at most, and all have {_MAX_PINS}"
        return None

    def _not_held(self, run: _Run) -> _Run:
        holds = [account.holds for account in self._accounts.values()]
        ends = (each.end for each in reversed(run.records) if any(each in held for held in holds))
        return _Run(run.layouts, run.blocks.cut(next(ends, 0), len(run.blocks)), [])

    def _hold(self, pin: Pin) -> None:
        account = self._accounts[pin.holder.account]
        account.pins[pin.id] = pin
        self._grow(account, sum(each.size for each in pin.records.difference(account.holds)))
        account.holds.update(pin.records)
        self._count += 1
        self._pending.add(pin)
        self._next_end = min(self._next_end, pin.until)
        if not self._keeper:
            self._keeper = threading.Thread(None, self._keep, "ucm-pins", daemon=True)
            self._keeper.start()
        self._changed.notify()

    def _release(self, pin: Pin) -> None:
        account = self._accounts[pin.holder.account]
        del account.pins[pin.id]
        freed = 0
        for record in pin.records:
            if others := account.holds.pop(record) - 1:
                account.holds[record] = others
            else:
                freed += record.size
        self._grow(account, -freed)
        if not account.pins:
            del self._accounts[pin.holder.account]
        self._count -= 1
        self._pending.discard(pin)
        pin.tasks, pin.earlier_tasks = None, []

    def _grow(self, account: _Account, size: int) -> None:
        account.size += size
        self._size += size
        registry.update("pinned_bytes", self._size)

    def _keep(self) -> None:
        with self._changed:
            while self._keeper:
                self._maintain()
                is_busy = self._pending or self._removals
                seconds = _POLL_SECONDS if is_busy else self._next_end - time.monotonic()
                self._changed.wait(min(seconds, threading.TIMEOUT_MAX))

    def _maintain(self) -> None:
        now = time.monotonic()
        for pin in list(self._pending):
            try:
                if self._has_ended(pin, self._store.pin):
                    self._pending.remove(pin)
                    pin.earlier_tasks = []
            except StoreError as error:
                warn_limited(logger, "a prompt is not pinned: %s", error)
                self._release(pin)
        for pin in list(self._removals):
            try:
                if now > pin.until:
                    raise StoreError("they are in use, or a tier is slow")
                if self._has_ended(pin, self._store.remove):
                    self._removals.remove(pin)
                elif pin.tasks:
                    pin.until = min(pin.until, now + _SECONDS_TO_REMOVE)
            except StoreError as error:
                warn_limited(logger, "some of an invalidated lease's records remain: %s", error)
                self._removals.remove(pin)
        if now >= self._next_end:
            self.release_if(lambda pin: pin.until <= now)
            self._next_end = min((pin.until for pin in self.all()), default=math.inf)

    def _has_ended(self, pin: Pin, start: Callable[[Layout, Blocks], Task]) -> bool:
        if pin.tasks is None and pin.is_saved():
            runs = (run for run in pin.runs if run.blocks)
            pin.tasks = [start(layout, run.blocks) for run in runs for layout in run.layouts]
        if pin.tasks is None or not all(task.wait(0) for task in pin.tasks):
            return False
        if (worst := min((task.results().min() for task in pin.tasks), default=0)) < 0:
            raise StoreError(os.strerror(-worst))
        return True
