"""Times the engine's steps from the scheduler: a worker only knows when it launched their work."""

import math
from collections import deque
from collections.abc import Callable, Sequence

from ucm._prefix.scheduler.prefill_speed import PrefillSpeed

_STEPS_KEPT = 3


class StepTimes:
    def __init__(self, prefill: PrefillSpeed, in_flight: int, clock: Callable[[], float]) -> None:
        """The engine plans `in_flight` steps at most before the first one's output is back."""
        self.prefill = prefill
        self._in_flight = in_flight
        self._clock = clock
        self._planned: deque[tuple[Sequence[range], int, float]] = deque(maxlen=in_flight)
        self._latest: deque[float] = deque([0.0], maxlen=_STEPS_KEPT)
        self._last_end = -math.inf

    def begin(self, chunks: Sequence[range], tokens: int) -> None:
        """`chunks` are the positions of its prefills."""
        self._planned.append((chunks, tokens, self._clock()))

    def end(self) -> None:
        """The oldest step's output has come back."""
        if self._planned:
            chunks, tokens, planned = self._planned.popleft()
            now = self._clock()
            seconds = now - max(planned, self._last_end)  # it may be planned while another runs
            self._last_end = now
            self._latest.append(seconds)
            self.prefill.note_step(chunks, tokens, seconds)

    def wait_after_load(self) -> float:
        """However quick its load, a request misses the steps that are planned before the end of
        it is reported. One long step says little about the next."""
        return self._in_flight * min(self._latest)
