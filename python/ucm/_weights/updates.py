"""Notices that a running engine's weights have changed, which it tells nobody.

The workers' first fingerprints are taken before anything could change the weights, and the next
before the work that follows. So a server that gets no such call pays nothing, and weights that
come back the same, as after a sleep, keep their cache.
"""

from collections.abc import Callable

from ucm._weights.fingerprints import Fingerprint


class WeightUpdates:
    def __init__(
        self, fingerprint_workers: Callable[[bool], list[Fingerprint]], *, is_exposed: bool
    ) -> None:
        """`fingerprint_workers` is told whether to read every byte. The weights are exposed if
        a program can reach them without a call to the engine."""
        self._take = fingerprint_workers
        self._known: list[Fingerprint] | None = None
        self._is_exposed = False
        self._wants_sample = self._wants_whole = False
        if is_exposed:
            self.before_unknown_call()
            self._wants_whole = False

    def before_sleep(self) -> None:
        if self._known is None:
            self._known = self._take(True)

    def before_unknown_call(self) -> None:
        """It may also leave a thread behind, or share the weights with another process."""
        self.before_sleep()
        self._is_exposed = self._wants_whole = True

    def after_wake_or_reset(self) -> None:
        self._wants_whole = self._known is not None

    def after_pause(self) -> None:
        self._wants_sample = self._is_exposed

    @property
    def may_have_changed(self) -> bool:
        return self._is_exposed or self._wants_whole

    def have_changed(self) -> bool:
        """Since the last call. The engine must be awake."""
        if self._known is None or not (self._wants_sample or self._wants_whole):
            return False
        known, whole = self._known, self._wants_whole
        self._wants_sample = self._wants_whole = False
        if not whole and [each.sample for each in known] == [
            each.sample for each in self._take(False)
        ]:
            return False
        self._known = self._take(True)
        return self._known != known
