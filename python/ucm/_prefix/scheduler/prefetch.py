"""Brings the hits of waiting requests into Cache.

It has a thread, because the scheduler's is away for a whole step at a time.
"""

import atexit
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from ucm._core import Blocks, Layout, Store, Task
from ucm._errors import StoreError
from ucm._prefix.scheduler.load_cost import LoadCost
from ucm._prefix.scheduler.search import Hit
from ucm._rate_limit import warn_limited
from ucm.logger import init_logger

logger = init_logger(__name__)

_RECORDS_AT_ONCE = 6  # fewer than the store has readers, so that no lookup waits for a slow read
_PROBE_PERIOD = 1.0


@dataclass(frozen=True)
class _Piece:
    """A few records of one group."""

    group: int
    blocks: Blocks
    size: int  # in Cache, for all of this host's ranks
    is_in_cache: bool


@dataclass
class _Job:
    find: Callable[[], tuple[Hit, int] | None] | None
    pieces: deque[_Piece] = field(default_factory=deque)
    size: int = 0  # of the pieces that it has begun
    is_stopped: bool = False
    is_cancelled: bool = False
    tasks: list[Task] = field(default_factory=list)

    def cancel(self) -> None:
        self.is_stopped = self.is_cancelled = True
        for task in self.tasks:
            task.cancel()


class Prefetcher:
    """Serves requests in their order of arrival. Until they are loaded, their hits take half of
    Cache at most, since a later request's records would evict an earlier one's."""

    def __init__(self, store: Store, cost: LoadCost, layouts: Sequence[Sequence[Layout]]) -> None:
        """`layouts` has, for each group, one for each part that a rank on this host loads."""
        self.timings: deque[tuple[list[float], float]] = deque(maxlen=16)  # sizes and seconds
        self._store = store
        self._cost = cost
        self._layouts = layouts
        self._room = store.stats().cache_capacity_bytes // 2
        self._changed = threading.Condition()
        self._jobs: dict[str, _Job] = {}
        self._probe = _Job(None)
        self._next_probe = 0.0
        self._loading: set[str] = set()
        self._is_closed = False
        self._thread = threading.Thread(target=self._work, name="ucm-prefetch", daemon=True)
        self._thread.start()
        atexit.register(self.close)  # before the store is closed under the thread

    def add(self, request_id: str, find: Callable[[], tuple[Hit, int] | None]) -> None:
        """`find` may block. It gives what to fetch: a hit, and the tokens that the engine has."""
        with self._changed:
            self._jobs[request_id] = _Job(find)
            self._changed.notify()

    def probe(self, hit: Hit, start: int) -> None:
        """Times a few records of a hit that was too slow to load: its tier may have recovered."""
        if time.monotonic() < self._next_probe:
            return
        if piece := next((each for each in self._cut(hit, start) if not each.is_in_cache), None):
            with self._changed:
                self._next_probe = math.inf
                self._probe.pieces.append(piece)
                self._changed.notify()

    def begin_load(self, request_id: str, *, from_below: bool) -> None:
        """What is under way goes on, as the load will wait for it rather than read it again. And
        loads have the lower tiers to themselves: priorities do not reach another process."""
        with self._changed:
            if job := self._jobs.get(request_id):
                job.is_stopped = True
            if from_below:
                self._loading.add(request_id)

    def forget(self, request_id: str) -> None:
        if request_id not in self._jobs and request_id not in self._loading:
            return
        with self._changed:
            self._loading.discard(request_id)
            if job := self._jobs.pop(request_id, None):
                job.cancel()
                self._room += job.size
            self._changed.notify()

    def close(self) -> None:
        atexit.unregister(self.close)
        with self._changed:
            self._is_closed = True
            for job in (self._probe, *self._jobs.values()):
                job.cancel()
            self._changed.notify()
        self._thread.join()

    def _work(self) -> None:
        while True:
            with self._changed:
                while not (self._is_closed or (job := self._next_job())):
                    self._changed.wait()
                if self._is_closed or not job:
                    return
                find, job.find = job.find, None
                piece = None if find else job.pieces.popleft()
                if piece and job is not self._probe:
                    job.size += piece.size
                    self._room -= piece.size
            try:
                if find and (found := find()):
                    job.pieces.extend(self._cut(*found))
                elif piece and not piece.is_in_cache:
                    self._fetch(job, piece)
            except StoreError as error:
                warn_limited(logger, "a prefetch could not start: %s", error)
                job.pieces.clear()
            if job is self._probe:
                self._next_probe = time.monotonic() + _PROBE_PERIOD

    def _next_job(self) -> _Job | None:
        if self._loading:
            return None
        if self._probe.pieces:
            return self._probe
        for job in self._jobs.values():
            if not job.is_stopped and (job.find or job.pieces):
                return job if job.find or job.pieces[0].size <= self._room else None
        return None

    def _cut(self, hit: Hit, start: int) -> Iterator[_Piece]:
        geometry = self._cost.geometry
        for group, run in self._cost.runs(hit, start):
            if not (layouts := self._layouts[group.number]):
                continue
            block_bytes = sum(sum(map(sum, layout.shards)) for layout in layouts)
            record_blocks = geometry.record_blocks[group.number]
            width = max(1, _RECORDS_AT_ONCE // len(layouts)) * record_blocks
            for first in range(run.start - run.start % record_blocks, run.stop, width):
                end = min(first + width, run.stop)
                yield _Piece(
                    group.number,
                    geometry.cut(hit.chain, group, first, end),
                    (end - first) * block_bytes,
                    is_in_cache=not hit.tiers[group.number][first:end].any(),
                )

    def _fetch(self, job: _Job, piece: _Piece) -> None:
        started = time.monotonic()
        layouts = self._layouts[piece.group]
        job.tasks = [self._store.start_prefetch(layout, piece.blocks) for layout in layouts]
        if job.is_cancelled:  # too soon to reach these
            job.cancel()
        results = np.concatenate([task.results() for task in job.tasks])
        seconds = time.monotonic() - started
        job.tasks = []
        if (results < 0).any():
            job.pieces.clear()  # a prefix is of no use past a gap
        else:
            blocks = np.bincount(results, minlength=len(self._cost.tiers)) / len(layouts)
            sizes = blocks * self._cost.block_bytes[piece.group]
            self.timings.append((sizes.tolist(), seconds))
