"""Where one request's outputs wait for its caller."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic

from ucm.serving._coalescing import Chunk, CoalescedRequest
from ucm.serving._requests import RequestContext, RequestState


@dataclass
class ProcessedOutputs(Generic[Chunk]):
    chunks: list[Chunk]
    finished: bool


class CacheRequestOutputCollector(Generic[Chunk]):
    """Made by the request manager, for one reader."""

    def __init__(
        self, context: RequestContext, shared: CoalescedRequest[Chunk], close: Callable[[], None]
    ) -> None:
        self._context, self._shared, self._close = context, shared, close
        self._taken = 0
        self._changed = asyncio.Event()

    @property
    def request_id(self) -> str:
        return self._context.request_id

    @property
    def state(self) -> RequestState:
        is_running = self._shared.started_at is not None
        return self._context.outcome or RequestState("running" if is_running else "waiting")

    @property
    def metrics(self) -> dict[str, Any]:
        """Times are in seconds."""
        context, shared, lookup = self._context, self._shared, self._shared.lookup
        hit, question, policy = lookup.hit, shared.job.question, shared.job.policy
        now = context.ended_at or time.monotonic()
        is_kept = question and policy.may_store
        source = "miss" if is_kept or (question and policy.may_read) else "bypass"
        return {
            "processing_time": now - context.arrived_at,
            "queue_time": 0 if hit else max(0, (shared.started_at or now) - context.arrived_at),
            "time_to_first_token": (context.first_output_at or now) - context.arrived_at,
            "retries": shared.retries,
            "cache": hit.kind if hit else "shared" if context.is_follower else source,
            "cache_hit": hit is not None,
            "entry_id": hit.id if hit else question.key.hex() if question and is_kept else None,
            "similarity": hit.similarity if hit else None,
            "age": hit.age if hit else None,
            "veto": lookup.veto,
            "nlp_processing_time": lookup.seconds,
            "has_conjunctions": lookup.has_clauses,
            "similar_answers_count": lookup.similar_answers,
        }

    async def get(self) -> ProcessedOutputs[Chunk]:
        """All that has come since the last call. After those, raises the request's error."""
        while self._taken == len(self._shared.chunks) and not self._context.outcome:
            await self._wait()
        has_left = self.request_id not in self._shared.readers and self._context.error
        chunks = [] if has_left else self._shared.chunks[self._taken :]
        self._taken += len(chunks)
        if self._context.error and not chunks:
            raise self._context.error
        return ProcessedOutputs(chunks, self._context.outcome is RequestState.COMPLETED)

    def close(self) -> None:
        """Cancels the request if it has not ended."""
        self._close()

    async def _wait_until_accepted(self) -> None:
        while not (self._shared.queue_entry or self._context.outcome):
            await self._wait()
        if self._context.error and not self._shared.queue_entry:
            raise self._context.error

    async def _wait(self) -> None:
        self._changed.clear()
        await self._changed.wait()

    def _wake(self) -> None:
        if self._shared.chunks and self._context.first_output_at is None:
            self._context.first_output_at = time.monotonic()
        self._changed.set()
