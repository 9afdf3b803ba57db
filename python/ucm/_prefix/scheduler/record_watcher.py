"""Follows where the records of this engine's requests are, and reports each change. It asks the
store, since other processes evict them too."""

import enum
import errno
import itertools
import threading
import time
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ucm._core import Layout, Store
from ucm._errors import StoreError
from ucm._native import ID_BYTES
from ucm._rate_limit import warn_limited
from ucm.logger import init_logger

logger = init_logger(__name__)

MAX_BLOCKS = 1 << 18
_FIRST_PAUSE = 0.01
_URGENT_SECONDS = 1.0  # that an engine with no requests goes on stepping to publish a run
_AWAITED_SECONDS = 60.0
_SWEEP_PERIOD = 1.0
_SWEEP_RECORDS = 4096
_LONGEST_UNASKED = 3600.0  # asking a remote tier costs money
_WAIT_SECONDS = 1.0


class Medium(enum.Enum):
    """By the names that routers know."""

    CPU = "Cache"
    STORAGE = "any tier below it"


@dataclass(frozen=True, eq=False)
class Run:
    """A request's blocks, from the start of a record."""

    group: int
    ids: bytes
    handles: Sequence[Hashable]  # the engine's names for them
    parent: Hashable | None
    ends: Sequence[int]  # of its records. A short one starts where the next one does
    details: object


class Stored(NamedTuple):
    medium: Medium
    run: Run
    blocks: range


class Removed(NamedTuple):
    medium: Medium
    group: int
    handles: list[Hashable]


@dataclass(eq=False, slots=True)
class _Record:
    group: int
    last_id: bytes
    handles: Sequence[Hashable]
    used: float
    asked: float = 0.0
    is_remembered: bool = False  # by the tier below Cache
    media: tuple[Medium, ...] = ()


@dataclass
class _Awaited:
    run: Run
    since: float
    left: dict[Medium, list[range]] = field(default_factory=dict)
    due: float = 0.0


class RecordWatcher:
    def __init__(self, store: Store, layouts: Sequence[Layout]) -> None:
        self._store = store
        self._record_blocks = [layout.record_blocks for layout in layouts]
        self._layouts = [Layout((), each.parts, 1, each.heads_are_runs) for each in layouts]
        self._media = [Medium.CPU] if "Cache" in store.tiers else []
        if set(store.tiers) - {"Cache", "Empty"}:
            self._media.append(Medium.STORAGE)
        self._arrivals: deque[_Awaited] = deque()
        self._changes: deque[Stored | Removed] = deque()
        self._woken = threading.Event()
        self._is_closed = False

        # The thread's own.
        self._awaited: list[_Awaited] = []
        self._records: OrderedDict[tuple[int, bytes], _Record] = OrderedDict()  # oldest use first
        self._unswept: list[_Record] = []
        self._blocks = 0
        # Records of prompts that part within them have leading blocks in common.
        self._holders: dict[tuple[Medium, int], dict[Hashable, int]] = defaultdict(dict)
        self._thread = threading.Thread(target=self._watch, name="ucm-watcher", daemon=True)
        self._thread.start()

    def expect(self, run: Run) -> None:
        self._arrivals.append(_Awaited(run, time.monotonic()))
        self._woken.set()

    def has_changes_soon(self) -> bool:
        recently = time.monotonic() - _URGENT_SECONDS
        # In the order in which a run passes through them.
        return (
            any(each.since > recently for each in list(self._arrivals)[-1:])
            or any(each.since > recently for each in self._awaited[-1:])
            or bool(self._changes)
        )

    def take_changes(self) -> list[Stored | Removed]:
        return [self._changes.popleft() for _ in range(len(self._changes))]

    def close(self) -> None:
        self._is_closed = True
        self._woken.set()
        self._thread.join()

    def _watch(self) -> None:
        sweep_due = 0.0
        while not self._is_closed:
            due = min([sweep_due, *(each.due for each in self._awaited)])
            self._woken.wait(max(_FIRST_PAUSE, due - time.monotonic()))
            self._woken.clear()
            try:
                self._follow_awaited()
                if time.monotonic() >= sweep_due:
                    sweep_due = time.monotonic() + _SWEEP_PERIOD
                    self._sweep()
            except StoreError as error:
                warn_limited(logger, "KV events may be late: %s", error)

    def _follow_awaited(self) -> None:
        while self._arrivals:
            arrival = self._arrivals[0]
            size = self._record_blocks[arrival.run.group]
            spans = [range((end - 1) // size * size, end) for end in arrival.run.ends]
            arrival.left = dict.fromkeys(self._media, spans)
            self._awaited.append(arrival)
            self._arrivals.popleft()
        now = time.monotonic()
        due = [each for each in self._awaited if each.due <= now]
        for medium in self._media:
            self._announce(due, medium)
        for each in due:
            each.due = now + max(_FIRST_PAUSE, (now - each.since) / 2)
        self._awaited = [
            each
            for each in self._awaited
            if any(each.left.values()) and now < each.since + _AWAITED_SECONDS
        ]
        while self._blocks > MAX_BLOCKS:
            oldest = next(iter(self._records.values()))
            for medium in oldest.media:
                self._withdraw(oldest, medium)

    def _announce(self, due: Sequence[_Awaited], medium: Medium) -> None:
        """Routers drop a block whose parent they do not know, so it waits for its parent."""
        spans = [(each, span) for each in due for span in each.left[medium]]
        records = [self._record_of(each.run, span) for each, span in spans]
        unknown = [record for record in records if medium not in record.media]
        found = set(self._find(unknown, medium, where=_is_hit, may_wait=True))
        for each in due:
            each.left[medium] = []
        for (each, span), record in zip(spans, records, strict=True):
            run, key = each.run, (record.group, record.last_id)
            known = self._records.get(key, record)
            parent = run.handles[span.start - 1] if span.start else run.parent
            has_come = medium not in known.media and record in found
            if has_come and self._knows(run.group, parent) and (new := self._hold(known, medium)):
                self._changes.append(Stored(medium, run, span[-new:]))
            if medium in known.media:
                self._records.move_to_end(key)
                known.used = known.asked = time.monotonic()
            else:
                each.left[medium].append(span)

    def _record_of(self, run: Run, span: range) -> _Record:
        last_id = run.ids[(span.stop - 1) * ID_BYTES : span.stop * ID_BYTES]
        return self._records.get((run.group, last_id)) or _Record(
            run.group, last_id, run.handles[span.start : span.stop], 0.0
        )

    def _knows(self, group: int, handle: Hashable | None) -> bool:
        return handle is None or any(handle in self._holders[each, group] for each in self._media)

    def _hold(self, record: _Record, medium: Medium) -> int:
        """Returns how many of its blocks are new to the medium, which are its last ones."""
        if not record.media:
            self._records[record.group, record.last_id] = record
            self._blocks += len(record.handles)
        record.media += (medium,)
        holders = self._holders[medium, record.group]
        for handle in record.handles:
            holders[handle] = holders.get(handle, 0) + 1
        return sum(holders[handle] == 1 for handle in record.handles)

    def _withdraw(self, record: _Record, medium: Medium) -> None:
        record.media = tuple(each for each in record.media if each is not medium)
        if not record.media:
            del self._records[record.group, record.last_id]
            self._blocks -= len(record.handles)
        holders = self._holders[medium, record.group]
        for handle in record.handles:
            holders[handle] -= 1
        if gone := [handle for handle in record.handles if not holders[handle]]:
            for handle in gone:
                del holders[handle]
            self._changes.append(Removed(medium, record.group, gone))

    def _sweep(self) -> None:
        self._unswept = self._unswept or list(self._records.values())
        some = self._unswept[-_SWEEP_RECORDS:]
        del self._unswept[-_SWEEP_RECORDS:]
        cached = [record for record in some if Medium.CPU in record.media]
        for record in self._find(cached, Medium.CPU, where=_is_miss):
            self._withdraw(record, Medium.CPU)
        stale = self._stale([record for record in some if Medium.STORAGE in record.media])
        for record in self._find(stale, Medium.STORAGE, where=_is_miss, may_wait=True):
            self._withdraw(record, Medium.STORAGE)

    def _stale(self, records: list[_Record]) -> list[_Record]:
        """Those that a disk's index has just lost, and others each time that their age doubles."""
        remembered = set(self._find(records, Medium.STORAGE, where=_is_hit))
        now, stale = time.monotonic(), []
        for record in records:
            is_due = now - record.asked > min(record.asked - record.used, _LONGEST_UNASKED)
            if record not in remembered and (is_due or record.is_remembered):
                record.asked = now
                stale.append(record)
            record.is_remembered = record in remembered
        return stale

    def _find(
        self,
        records: Sequence[_Record],
        medium: Medium,
        *,
        where: Callable[[int], bool],
        may_wait: bool = False,
    ) -> Iterator[_Record]:
        alike = defaultdict(list)
        for record in records:
            alike[record.group, len(record.handles)].append(record)
        tasks = [
            self._store.locate(
                self._layouts[group],
                b"".join(record.last_id for record in batch),
                blocks,
                below=medium is Medium.STORAGE,
                may_wait=may_wait,
            )
            for (group, blocks), batch in alike.items()
        ]
        deadline = time.monotonic() + _WAIT_SECONDS
        for batch, task in zip(alike.values(), tasks, strict=True):
            if not task.wait(deadline - time.monotonic()):
                task.cancel()
            yield from itertools.compress(batch, map(where, task.results().tolist()))


def _is_hit(result: int) -> bool:
    return result >= 0


def _is_miss(result: int) -> bool:
    """A tier that is out of service has not lost its records."""
    return result == -errno.ENOENT
