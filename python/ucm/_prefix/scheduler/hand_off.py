"""What a prefiller hands to a decoder, and how long that waits for it."""

import hashlib
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ucm._core import Blocks
from ucm._prefix.groups import Geometry, Group, Kind
from ucm._prefix.messages import WorkerInfo, printable
from ucm._prefix.scheduler.search import Hit
from ucm._rate_limit import warn_limited
from ucm.logger import init_logger

logger = init_logger(__name__)

# Between a decoder's lookups, as a share of its wait so far and then in seconds.
_PAUSE_SHARE, _MIN_PAUSE, _MAX_PAUSE = 1 / 8, 0.002, 0.1
_BACKOFF_DEADLINES = 4


class HandOffTicket(NamedTuple):
    """Tells a decoder that a prompt's leading tokens are on their way to the last tier."""

    cache: str  # equal for engines that can load each other's records
    tokens: int
    last_id: str


@dataclass(frozen=True)
class HandOffRole:
    """Whether a request hands its prompt off or waits for it."""

    prompt_tokens: int
    hands_off: bool = False
    ticket: HandOffTicket | None = None


class _Backoff:
    """After a failure, lets only a request now and then pay for another, until one succeeds."""

    def __init__(self, period: float) -> None:
        self._period = period
        self._next: float | None = None

    def admits(self) -> bool:
        if self._next is None:
            return True
        is_due = time.monotonic() >= self._next
        if is_due:
            self._next = time.monotonic() + self._period
        return is_due

    def note(self, *, succeeded: bool) -> None:
        self._next = None if succeeded else self._next or time.monotonic() + self._period


class HandOffSender:
    """Which of a prompt's blocks are yet to be handed off."""

    def __init__(self, geometry: Geometry, chain: Blocks, end: int, prompt_tokens: int) -> None:
        self.chain = chain
        self._geometry = geometry
        self.end = end
        self._prompt_tokens = prompt_tokens
        self._states = {group: set[int]() for group in geometry.groups if group.kind is Kind.STATE}
        self._next = {
            group: self._first_needed(group, end)
            for group in geometry.groups
            if group not in self._states
        }
        for group in self._next:
            self._next[group] -= self._next[group] % geometry.record_blocks[group.number]
        self._longest_hit = end
        while self._misses_blocks(self._longest_hit):
            self._longest_hit -= geometry.step_tokens

    @property
    def longest_hit(self) -> int:
        """A hit gives the engine only a window, and a decoder needs the whole record in which its
        window starts."""
        any_will_do = self._geometry.keeps_all or self.tokens() == self.end
        return sys.maxsize if any_will_do else self._longest_hit

    def take(self, group: Group, computed: int) -> range:
        """The blocks that are due once `computed` tokens have their KV."""
        end = min(computed, self.end) // group.block_tokens
        if computed < self.end:
            end -= end % self._geometry.record_blocks[group.number]
        run = range(self._next[group], end)
        self._next[group] = max(run.start, end)
        return run

    def takes_state(self, tokens: int) -> bool:
        """With a drafter, vLLM keeps the last state but one."""
        ends = (self.end, self.end - self._geometry.step_tokens * bool(self._geometry.lookahead))
        return bool(self._states) and tokens > 0 and tokens in ends

    def note_state(self, group: Group, tokens: int) -> bool:
        """Whether it is new."""
        is_new = tokens not in self._states[group]
        self._states[group].add(tokens)
        return is_new

    def tokens(self) -> int:
        """The hit that a decoder will have of what was taken, or 0 until that is all."""
        if any(first * group.block_tokens < self.end for group, first in self._next.items()):
            return 0
        return (
            max(set.intersection(*self._states.values()), default=0) if self._states else self.end
        )

    def _first_needed(self, group: Group, hit: int) -> int:
        return group.first_needed(self._geometry.matched(hit, self._prompt_tokens))

    def _misses_blocks(self, hit: int) -> bool:
        return any(self._first_needed(group, hit) > first for group, first in self._next.items())


class HandOffWait:
    """A decoder's. Its deadline counts from the last progress, since long prompts take long."""

    def __init__(self, tokens: int, timeout: float, backoff: _Backoff | None) -> None:
        self._tokens = tokens
        self._timeout = timeout
        self._backoff = backoff
        self._started = self._progressed = self._looked = time.monotonic()
        self._found_blocks = self._found_tokens = 0

    @property
    def pause(self) -> float:
        return min(max((self._looked - self._started) * _PAUSE_SHARE, _MIN_PAUSE), _MAX_PAUSE)

    def ends(self, hit: Hit, local_tokens: int, lookup_started: float) -> bool:
        """Takes the result of a lookup, and says whether the wait is over."""
        self._looked, self._found_tokens = time.monotonic(), max(hit.tokens, local_tokens)
        if sum(hit.saved) > self._found_blocks:
            self._found_blocks, self._progressed = sum(hit.saved), self._looked
        succeeded = self._found_tokens >= self._tokens
        # By a lookup's start, because one long step of the engine may pass the deadline.
        is_over = succeeded or lookup_started > self._progressed + self._timeout
        if is_over and self._backoff:
            self._backoff.note(succeeded=succeeded)
        return is_over

    def log(self, request_id: str) -> None:
        found = min(self._found_tokens, self._tokens)
        logger.info(
            "request_id: %s, waited %.1f ms for a hand-off: %d of %d tokens came",
            printable(request_id),
            (self._looked - self._started) * 1000,
            found,
            self._tokens,
        )
        if found < self._tokens:
            warn_limited(
                logger,
                "a hand-off was late, so its prompt is computed here: check that the prefiller has "
                "the same last tier, or raise hand_off_timeout_ms",
            )


class HandOffs:
    def __init__(
        self,
        geometry: Geometry,
        tiers: Sequence[str],
        workers: Sequence[WorkerInfo],
        timeout: float,
    ) -> None:
        self._geometry = geometry
        self._can_share = tiers[-1] not in ("Cache", "Empty")
        self._timeout = timeout
        self._send_backoff = _Backoff(_BACKOFF_DEADLINES * timeout)
        self._wait_backoff = _Backoff(_BACKOFF_DEADLINES * timeout)
        # What keeps engines of one namespace from each other's records.
        splits = {
            part[:3] if info.heads_are_runs.get(part) else tuple(part)
            for info in workers
            for part in info.parts
        }
        sizes = [group.block_tokens for group in geometry.groups]
        self._shape = repr((sizes, geometry.record_blocks, sorted(splits))).encode()

    def sender(self, role: HandOffRole, chain: Blocks) -> HandOffSender | None:
        """While the last tier is out, few are tried: each would hold blocks until a deadline."""
        if not role.hands_off or not self._has_shared_tier():
            return None
        end = self._end(role, chain)
        if end and not self._send_backoff.admits():
            return None
        return HandOffSender(self._geometry, chain, end, role.prompt_tokens)

    def note_end(self, *, succeeded: bool) -> None:
        self._send_backoff.note(succeeded=succeeded)

    def ticket(self, sender: HandOffSender) -> HandOffTicket | None:
        tokens = sender.tokens()
        return self._ticket(sender.chain, tokens) if tokens or not sender.end else None

    def wait(self, role: HandOffRole, chain: Blocks) -> HandOffWait | None:
        end = self._end(role, chain)
        if role.hands_off or not end or not self._has_shared_tier():
            return None
        if ticket := role.ticket:
            ours = self._ticket(chain, self._geometry.align(min(ticket.tokens, end)))
            if ticket.cache != ours.cache:
                warn_limited(
                    logger,
                    "a hand-off is of no use here: give the prefiller the same model, vLLM, "
                    "dtypes, block size, chunk_tokens and parallel sizes",
                )
                return None
            if ticket == ours and ours.tokens:
                return HandOffWait(ours.tokens, self._timeout, None)
        # No ticket for this prompt. Of a request with several, vLLM answers only for the first.
        backoff = self._wait_backoff
        return HandOffWait(end, self._timeout, backoff) if backoff.admits() else None

    def _has_shared_tier(self) -> bool:
        if not self._can_share:
            warn_limited(logger, "hand-offs need a tier below Cache: add one to store_pipeline")
        return self._can_share

    def _end(self, role: HandOffRole, chain: Blocks) -> int:
        return min(self._geometry.reusable(role.prompt_tokens), self._geometry.covered(chain))

    def _ticket(self, chain: Blocks, tokens: int) -> HandOffTicket:
        cache = hashlib.sha256(chain.namespace + self._shape).hexdigest()[:32]
        blocks = tokens // self._geometry.id_tokens
        return HandOffTicket(cache, tokens, chain.cut(max(0, blocks - 1), blocks).ids.hex())
