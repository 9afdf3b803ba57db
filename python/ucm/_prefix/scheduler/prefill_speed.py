"""How long the engine takes to compute a run of tokens, by its own steps."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

MIN_CHUNK_TOKENS = 32  # a shorter run shows a step's fixed cost, or is a draft's
_STEPS_KEPT = 16  # of each size
_ENOUGH_STEPS = 3  # for a warm-up to be outvoted
_SLOWEST_TOKEN = 0.01  # seconds; assumed until a step has been timed
# The position at which a token costs twice what the first does. The likeliest comes first.
_DOUBLINGS = 2.0 ** np.array([13, 12, 14, 11, 15, 10, 16, 9, 17, 8, 20])
_UNLIKELINESS = 0.002 * np.arange(len(_DOUBLINGS))


class _Step(NamedTuple):
    tokens: int
    positions: float  # their sum
    seconds: float


@dataclass(frozen=True)
class _Steps:
    """Never changed, so that any thread may read it."""

    by_size: dict[int, tuple[_Step, ...]]

    def plus(self, step: _Step) -> "_Steps":
        size = step.tokens.bit_length()
        return _Steps({**self.by_size, size: (*self.by_size.get(size, ()), step)[-_STEPS_KEPT:]})

    @functools.cached_property
    def largest(self) -> list[_Step]:
        """A long prompt is computed in large steps, which cost less for each token."""
        steps: list[_Step] = []
        for size in sorted(self.by_size, reverse=True):
            if len(steps) < _ENOUGH_STEPS or size + 2 >= max(self.by_size):
                steps += self.by_size[size]
        return steps

    @functools.cached_property
    def curve(self) -> tuple[float, float]:
        """The first token's seconds, and its doubling. By medians, which ignore a warm-up."""
        if not self.largest:
            return _SLOWEST_TOKEN, _DOUBLINGS[0]
        tokens, positions, seconds = np.array(self.largest).T
        logs = np.log(seconds / (tokens + positions / _DOUBLINGS[:, None]))
        middle = (len(seconds) - 1) // 2
        medians = np.sort(logs)[:, middle]
        errors = np.abs(logs - medians[:, None])
        # An outlier counts the same against every curve.
        best = (np.minimum(errors, 0.5).mean(axis=1) + _UNLIKELINESS).argmin()
        return np.exp(medians[best]), _DOUBLINGS[best]


class PrefillSpeed:
    def __init__(self) -> None:
        self._steps = _Steps({})

    @property
    def is_known(self) -> bool:
        return len(self._steps.largest) >= _ENOUGH_STEPS

    def seconds(self, start: int, ends: NDArray[np.int64]) -> NDArray[np.float64]:
        first_token, doubling = self._steps.curve
        return first_token * (ends - start) * (1 + (ends + start) / 2 / doubling)

    def note_step(self, chunks: Sequence[range], step_tokens: int, seconds: float) -> None:
        """`chunks` are the positions of its prefills."""
        if chunks and 2 * sum(map(len, chunks)) >= step_tokens and seconds > 0:
            positions = sum(len(chunk) * (chunk.start + chunk.stop) / 2 for chunk in chunks)
            self._steps = self._steps.plus(_Step(step_tokens, positions, seconds))
