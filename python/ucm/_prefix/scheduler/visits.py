"""Which of a step's requests to look at. One that decodes seldom has anything to save."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator

# A step's first save costs several times what each further one does, whose code is in the CPU's
# caches by then.
_STEPS_A_ROUND = 16


class Visits:
    def __init__(self, tokens_a_step: int, *, may_be_late: bool) -> None:
        """A request that decodes gains `tokens_a_step` at most."""
        self._tokens_a_step = tokens_a_step
        self._round = _STEPS_A_ROUND if may_be_late else 1
        self._step = 0
        self._skipped: set[str] = set()
        self._due: defaultdict[int, list[str]] = defaultdict(list)  # by step

    def of_next_step(self, request_ids: Iterable[str]) -> Iterator[str]:
        self._step += 1
        self._skipped.difference_update(self._due.pop(self._step, ()))
        return itertools.filterfalse(self._skipped.__contains__, request_ids)

    def skip(self, request_id: str, tokens: int) -> None:
        """Until it may have decoded that many more."""
        if tokens > 0:
            step = self._step + max(1, tokens // self._tokens_a_step)
            self._due[step + -step % self._round].append(request_id)
            self._skipped.add(request_id)

    def forget(self, request_id: str) -> None:
        self._skipped.discard(request_id)
