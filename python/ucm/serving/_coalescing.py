"""One answer on its way, to one request or to several identical ones."""

import asyncio
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

from ucm.serving._answers import AnswerGetter, LookupResult
from ucm.serving._index import Hit
from ucm.serving._limiter import PriorityRequest
from ucm.serving._policy import Policy
from ucm.serving._question import Question

Chunk = TypeVar("Chunk")


@dataclass
class JobResult(Generic[Chunk]):
    """The last chunks wait until the answer is stored, so that whoever asks again hits."""

    chunks: list[Chunk]
    get_answer: AnswerGetter


class Job(Protocol[Chunk]):
    """A request in one of the forms that are served: a call of the handler, or HTTP."""

    question: Question | None  # None if it cannot be cached
    policy: Policy
    form: Hashable  # of its chunks, which requests must agree on to share them

    def replay(self, hit: Hit) -> list[Chunk]: ...

    async def generate(self, drafts: list[int], emit: Callable[[Chunk], None]) -> JobResult[Chunk]:
        """Cancelling it aborts the engine's request."""

    def may_retry(self, error: Exception) -> bool: ...


@dataclass(eq=False)
class CoalescedRequest(Generic[Chunk]):
    """Its readers each keep a place in `chunks`, so a slow one adds nothing to the memory."""

    job: Job[Chunk]
    rank: float
    key: Hashable | None  # under which others may join
    chunks: list[Chunk] = field(default_factory=list)
    readers: set[str] = field(default_factory=set)
    lookup: LookupResult = field(default_factory=LookupResult)
    task: asyncio.Task[None] | None = None
    queue_entry: PriorityRequest | None = None
    started_at: float | None = None
    retries: int = 0
