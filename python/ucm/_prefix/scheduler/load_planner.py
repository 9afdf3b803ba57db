"""How much of each hit is loaded, and what is fetched ahead for it."""

import operator
import socket
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ucm._core import Layout, Part, Store
from ucm._prefix.groups import Geometry
from ucm._prefix.messages import LoadDeadlines, Report, WorkerInfo, printable
from ucm._prefix.scheduler.load_cost import LoadCost
from ucm._prefix.scheduler.policy import Policy
from ucm._prefix.scheduler.prefetch import Prefetcher
from ucm._prefix.scheduler.prefill_speed import PrefillSpeed
from ucm._prefix.scheduler.search import Hit, Search
from ucm._prefix.scheduler.step_times import StepTimes
from ucm._settings.config import Options
from ucm.logger import init_logger

logger = init_logger(__name__)

# Searches a request's chain, up to this many tokens.
Searcher = Callable[[int], Search]


@dataclass
class _PartialLoad:
    """A hit that is not loaded in full."""

    reason: str
    started: float
    search: Search | None = None  # for the last place before the cut that has windows and states
    hit: Hit | None = None


class LoadPlanner:
    def __init__(
        self,
        cost: LoadCost,
        policy: Policy | None,
        steps: StepTimes,
        prefetcher: Prefetcher | None,
        lookup_timeout: float,
    ) -> None:
        self.cost = cost
        self.policy = policy
        self.steps = steps  # the metrics need them even without a policy
        self.prefetcher = prefetcher
        self._lookup_timeout = lookup_timeout
        self._partial: dict[str, _PartialLoad] = {}

    def choose(
        self, request_id: str, hit: Hit, start: int, search: Searcher, busy_with: int
    ) -> Hit | None:
        """The part of the hit to load after `start` tokens; None to be asked again. The engine is
        `busy_with` that many requests, or 0 if a load would wait for no step."""
        wait = self.policy.wait_for_steps(busy_with) if self.policy and busy_with else 0.0
        if not self.policy or (not wait and self.cost.is_in_cache(hit, start)):
            self._partial.pop(request_id, None)
            return hit
        self._learn_from_prefetches()
        decision = self.policy.choose(self.cost.options(hit, start), wait=wait)
        if decision.end == hit.tokens:
            self._partial.pop(request_id, None)
            return hit
        cut = self._partial.setdefault(request_id, _PartialLoad(decision.reason, time.monotonic()))
        cut.reason = decision.reason
        if self._can_end_at(decision.end, start):
            return _ending_at(hit, decision.end)
        if cut.hit is None:
            cut.search = cut.search or search(decision.end)
            give_up = time.monotonic() > cut.started + self._lookup_timeout
            cut.hit = cut.search.poll(give_up=give_up)
        return cut.hit and self._if_worth_loading(cut.hit, start, starts_now=True)

    def admit(
        self, request_id: str, found: Hit, loaded: Hit | None, start: int
    ) -> LoadDeadlines | None:
        """The request starts to load that much of what was found, or else to run."""
        if cut := self._partial.pop(request_id, None):
            end = loaded.tokens if loaded else start
            logger.info(
                "request_id: %s, computing %d stored tokens: %s",
                printable(request_id),
                found.tokens - end,
                cut.reason,
            )
            if self.prefetcher:
                self.prefetcher.probe(found, end)
        if not loaded:
            self.forget(request_id)
            return None
        from_below = not self.cost.is_in_cache(loaded, start)
        if self.prefetcher:
            self.prefetcher.begin_load(request_id, from_below=from_below)
        if self.policy and from_below:
            return self.policy.begin_load(request_id, self.cost.options(loaded, start))
        return None

    def prefetch(self, request_id: str, start: int, tokens: int, search: Searcher) -> None:
        def find() -> tuple[Hit, int] | None:
            hit = search(tokens).finish(self._lookup_timeout)
            if self.policy and hit.matched > start:
                end = self.policy.choose(self.cost.options(hit, start), starts_now=False).end
                if self._can_end_at(end, start):
                    hit = _ending_at(hit, end)
                elif end < hit.tokens:
                    hit = search(end).finish(self._lookup_timeout)
                    hit = self._if_worth_loading(hit, start, starts_now=False)
            return (hit, start) if hit.matched > start else None

        if self.prefetcher:
            self._learn_from_prefetches()
            self.prefetcher.add(request_id, find)

    def note(self, report: Report) -> None:
        if self.policy:
            for request_id, timing in report.timings.items():
                self.policy.note_load(request_id, timing)

    def forget(self, request_id: str) -> None:
        """Its load has ended, or there will be none."""
        self._partial.pop(request_id, None)
        if self.policy:
            self.policy.end_load(request_id)
        if self.prefetcher:
            self.prefetcher.forget(request_id)

    def _learn_from_prefetches(self) -> None:
        while self.policy and self.prefetcher and self.prefetcher.timings:
            self.policy.note_prefetch(*self.prefetcher.timings.popleft())

    def _if_worth_loading(self, hit: Hit, start: int, *, starts_now: bool) -> Hit:
        """All or nothing, for a hit that was cut by a guess at where its windows and states lie."""
        if self.policy and hit.matched > start:
            options = self.cost.options(hit, start)
            if self.policy.choose(options, starts_now=starts_now).end < hit.tokens:
                return _ending_at(hit, start)
        return hit

    def _can_end_at(self, end: int, start: int) -> bool:
        return self.cost.geometry.keeps_all or end == start


def local_layouts(geometry: Geometry, workers: Sequence[WorkerInfo]) -> list[list[Layout]]:
    """For each group, one for each part that a rank on this host loads."""
    local: list[dict[Part, Layout]] = [{} for _ in geometry.groups]
    for info in workers:
        for part, shards in info.shards.items():
            if info.host == socket.gethostname():  # another host has another Cache
                local[part.group][part] = Layout(shards, [part], geometry.record_blocks[part.group])
    return [list(each.values()) for each in local]


def make_load_planner(
    options: Options,
    geometry: Geometry,
    store: Store,
    workers: Sequence[WorkerInfo],
    steps_in_flight: int,
) -> LoadPlanner:
    block_bytes = [0] * len(geometry.groups)
    for info in workers:
        for part, shards in info.shards.items():
            block_bytes[part.group] = max(block_bytes[part.group], sum(map(sum, shards)))
    cost = LoadCost(geometry, store.tiers, block_bytes)
    policy = prefetcher = None
    if options.recompute_if_faster:
        record_bytes = max(map(operator.mul, block_bytes, geometry.record_blocks))
        policy = Policy(store.tiers, record_bytes, steps_in_flight)
    if "Cache" in store.tiers and not {*store.tiers} <= {"Cache", "Empty"}:
        prefetcher = Prefetcher(store, cost, local_layouts(geometry, workers))
    steps = policy.steps if policy else StepTimes(PrefillSpeed(), steps_in_flight, time.monotonic)
    return LoadPlanner(cost, policy, steps, prefetcher, options.lookup_timeout_ms / 1000)


def _ending_at(hit: Hit, end: int) -> Hit:
    return replace(hit, tokens=end, matched=min(end, hit.matched))
