"""The soak's clients."""

import http.client
import random
import threading
import time
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass

from harness.server import Server
from tests.soak.corpus import (
    MAX_TOKENS,
    ROUTE,
    Conversation,
    Question,
    Verdict,
    ask,
    judge,
    request_body,
)

ABANDONED = "abandoned"  # in the ids of requests whose client hangs up
_NEW_SHARE = 0.35
_ABANDONED_SHARE = 0.1
_RECENT_VISITS = 150  # more than the disk holds


@dataclass(frozen=True)
class _Visit:
    conversation: int
    salt: str | None


class Traffic:
    """A new salt gives old prompts new keys, so a finite corpus is stored and evicted for ever."""

    def __init__(self, server: Server, corpus: Sequence[Conversation], seed: int) -> None:
        self.verdicts: Counter[Verdict] = Counter()
        self.abandoned = 0
        self.failures: list[str] = []
        self.wrong: list[str] = []
        self.largest_difference = 0.0  # among the answers that are not wrong
        self._server = server
        self._corpus = corpus
        self._random = random.Random(seed)
        self._recent: deque[_Visit] = deque(maxlen=_RECENT_VISITS)
        self._visits = 0
        self._lock = threading.Lock()

    @property
    def requests(self) -> int:
        return self.verdicts.total() + self.abandoned + len(self.failures)

    def run_client(self, stop: threading.Event) -> None:
        while not stop.is_set():
            for name, question, salt, hang_up_after in self._next_requests():
                try:
                    self._request(name, question, salt, hang_up_after)
                except (OSError, RuntimeError, ValueError, http.client.HTTPException) as error:
                    self.failures.append(f"{name}: {error!r}")
                    stop.wait(1)

    def _next_requests(self) -> list[tuple[str, Question, str | None, float | None]]:
        with self._lock:
            self._visits += 1
            visit = self._choose_visit()
            self._recent.appendleft(visit)
            return [
                (f"visit{self._visits}-turn{turn}", question, visit.salt, self._hang_up_delay())
                for turn, question in enumerate(self._corpus[visit.conversation])
            ]

    def _choose_visit(self) -> _Visit:
        if self._recent and self._random.random() > _NEW_SHARE:
            # Ages spread evenly over their logarithm, to reach every tier and beyond.
            return self._recent[int(len(self._recent) ** self._random.random()) - 1]
        salt = f"tenant {self._visits}" if self._random.random() < 0.8 else None
        return _Visit(self._random.randrange(len(self._corpus)), salt)

    def _hang_up_delay(self) -> float | None:
        """Seconds until the client hangs up, if it does."""
        abandons = self._random.random() < _ABANDONED_SHARE
        return 10 ** self._random.uniform(-2.3, 0.3) if abandons else None

    def _request(
        self, name: str, question: Question, salt: str | None, hang_up_after: float | None
    ) -> None:
        body = request_body(question.prompt, len(question.cold), cache_salt=salt, request_id=name)
        if hang_up_after is not None:
            body["request_id"] = f"{ABANDONED}-{name}"
            body["max_tokens"] = MAX_TOKENS - len(question.prompt)
            with self._server.abandoning(ROUTE, body):
                time.sleep(hang_up_after)
            with self._lock:
                self.abandoned += 1
            return
        verdict, difference = judge(ask(self._server, body), question.cold)
        with self._lock:
            self.verdicts[verdict] += 1
            if verdict is Verdict.WRONG:
                self.wrong.append(f"{name}: a logprob is off by {difference:.2g}")
            else:
                self.largest_difference = max(self.largest_difference, difference)
