"""Load or recompute, by the measured speeds of tiers and engine.

Sizes are one rank's bytes, by tier. In a close case it loads, which also spares the device.
"""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ucm._prefix.messages import LoadDeadlines, Timing
from ucm._prefix.scheduler.prefill_speed import PrefillSpeed
from ucm._prefix.scheduler.step_times import StepTimes

_BRIEF = 0.1  # seconds; a load that is no longer is never declined
_NOISE = 0.05  # nor does a shorter one show that a tier is slow
_MIN_DEADLINE = 0.25
_MARGIN = 1.1  # by which a load may be the slower
# An engine that only ever loads has no steps to time. So it computes the tail of a long load.
_LONG = 1.0
_TAIL_TOKENS = 256
# A tier that no load has used for this long gets another trial.
_MEMORY_WITH_PROBES, _MEMORY = 600.0, 60.0


@dataclass(frozen=True)
class LoadOptions:
    """Where a load from `start` could end, in order, and for each end its sizes."""

    start: int
    ends: NDArray[np.int64]
    sizes: NDArray[np.float64]


@dataclass(frozen=True)
class LoadDecision:
    end: int
    reason: str = ""  # why it is not the last


@dataclass(frozen=True)
class _Load:
    tier: int  # the lowest that the lookup named
    due: float
    break_even: float  # the seconds a byte at which it would take as long as computing


class Policy:
    def __init__(
        self,
        tiers: Sequence[str],
        record_bytes: int,
        steps_in_flight: int,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.prefill = PrefillSpeed()
        self.steps = StepTimes(self.prefill, steps_in_flight, clock)
        self._tiers = tiers
        self._record_bytes = record_bytes
        self._clock = clock
        self._first_lower = int("Cache" in tiers)
        self._memory = _MEMORY_WITH_PROBES if self._first_lower else _MEMORY
        self._byte_seconds = np.zeros(len(tiers))  # Cache's stay 0, as do those not yet measured
        self._forget_at = np.zeros(len(tiers))
        self._loads: dict[str, _Load] = {}

    def wait_for_steps(self, requests: int) -> float:
        """What any load costs on a busy engine, or 0 if that is brief. It holds up one of the
        engine's `requests`, while computing holds up all of them."""
        seconds = self.steps.wait_after_load() / requests
        return seconds if seconds > _BRIEF and self.prefill.is_known else 0.0

    def choose(
        self, options: LoadOptions, *, starts_now: bool = True, wait: float = 0.0
    ) -> LoadDecision:
        """Any thread may ask about a load that does not start now."""
        start, ends = options.start, options.ends
        loading = options.sizes @ self._costs()
        queue = self._queue() if starts_now else 0.0
        loading += wait + queue * options.sizes[:, self._first_lower :].any(axis=1)
        if loading[-1] <= _BRIEF:
            return LoadDecision(int(ends[-1]))
        computing = self.prefill.seconds(start, ends)
        gains = _MARGIN * computing - loading
        to_time_prefill = loading[-1] > _LONG and not self.prefill.is_known and gains[-1] > 0
        if to_time_prefill and ends[0] <= ends[-1] - _TAIL_TOKENS:
            gains[ends > ends[-1] - _TAIL_TOKENS] = -math.inf
        end = int(ends[gains.argmax()]) if gains.max() > 0 else start
        if end == ends[-1]:
            return LoadDecision(end)
        if to_time_prefill:
            return LoadDecision(end, "the engine's speed is yet to be measured")
        kept = ends == end
        return LoadDecision(
            end,
            f"{self._tiers[_lowest(options.sizes[-1])]} would take "
            f"{loading[-1] - loading[kept].sum():.2f} s ({queue:.2f} s of it behind other loads, "
            f"{wait:.2f} s behind the engine's steps), "
            f"and the engine {computing[-1] - computing[kept].sum():.2f} s",
        )

    def begin_load(self, request_id: str, options: LoadOptions) -> LoadDeadlines:
        """For a load to the last end. Its tier may be slower than was thought, or never tried."""
        loading = float(options.sizes[-1] @ self._costs())
        computing = float(self.prefill.seconds(options.start, options.ends)[-1])
        tier, due = _lowest(options.sizes[-1]), self._clock() + self._queue() + loading
        self._loads[request_id] = _Load(tier, due, computing / max(1, options.sizes[-1, tier]))
        least = max(_MIN_DEADLINE, 2 * loading)
        return LoadDeadlines(max(least, computing / 4), max(least, _MARGIN * computing))

    def note_load(self, request_id: str, timing: Timing) -> None:
        """One rank's."""
        # A fault at start can leave one process without the Cache that another has.
        if (load := self._loads.get(request_id)) and len(timing.sizes) == len(self._tiers):
            served = _lowest(np.array(timing.sizes))
            tier = max(load.tier, served) if timing.was_late else served
            self._learn(tier, timing)
            if timing.was_late:  # it may have been given up too soon to show how slow it is
                self._byte_seconds[tier] = max(self._byte_seconds[tier], 2 * load.break_even)
            self._forget_at[tier] = self._clock() + self._memory

    def note_prefetch(self, sizes: list[float], seconds: float) -> None:
        """It reads fewer records at once than a load does, so it can only speak for a tier."""
        self._learn(_lowest(np.array(sizes)), Timing(sizes, 0, seconds))

    def end_load(self, request_id: str) -> None:
        self._loads.pop(request_id, None)

    def _costs(self) -> NDArray[np.float64]:
        return np.where(self._forget_at > self._clock(), self._byte_seconds, 0.0)

    def _queue(self) -> float:
        now = self._clock()
        return max([now, *(load.due for load in self._loads.values())]) - now

    def _learn(self, tier: int, timing: Timing) -> None:
        """A faster time counts at once. A slower one counts by half, unless it cost a load."""
        if tier < self._first_lower:
            return
        costs = self._costs()
        size = timing.sizes[tier] or self._record_bytes
        above = float(costs[:tier] @ timing.sizes[:tier])
        least, most = (max(0, each - above) / size for each in (timing.at_least, timing.at_most))
        cost = costs[tier]
        if timing.was_late:
            cost = max(cost, least)
        elif most < cost:
            cost = most
        elif least > cost and timing.at_least > _NOISE:
            cost = (cost + least) / 2
        self._byte_seconds[tier] = cost


def _lowest(sizes: NDArray[np.float64]) -> int:
    return int(np.flatnonzero(sizes).max(initial=0))
