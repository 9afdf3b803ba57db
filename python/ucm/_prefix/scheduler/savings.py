"""The time that loads have spared the engine."""

import numpy as np

from ucm._metrics import registry
from ucm._prefix.scheduler.prefill_speed import PrefillSpeed


class Savings:
    """Loads wait to be counted until the engine's speed is measured: a counter cannot go back."""

    def __init__(self) -> None:
        self._tokens = 0
        self._positions = 0.0  # their sum
        registry.show_zero("prefill_saved_seconds")

    def add(self, loaded: range) -> None:
        self._tokens += len(loaded)
        self._positions += len(loaded) * (loaded.start + loaded.stop) / 2

    def count(self, prefill: PrefillSpeed) -> None:
        if self._tokens and prefill.is_known:
            # A token's cost is linear in its position, so one run about their mean stands for all.
            start = round(self._positions / self._tokens - self._tokens / 2)
            (seconds,) = prefill.seconds(start, np.array([start + self._tokens]))
            registry.update("prefill_saved_seconds", float(seconds))
            self._tokens, self._positions = 0, 0.0
