"""The answer cache for an event loop: off its thread, within a deadline, and any error a miss."""

import asyncio
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

from ucm._errors import BadInputError, StoreError
from ucm._native import ID_BYTES
from ucm._rate_limit import warn_limited
from ucm._settings.serving import ServingSettings
from ucm.logger import init_logger
from ucm.serving._embedder import Embedder, load_embedder
from ucm.serving._index import AnswerIndex, Hit
from ucm.serving._policy import Policy
from ucm.serving._question import Question
from ucm.serving._requests import RequestTimeoutError
from ucm.serving._verifier import THE_MODEL, Verifier, agrees, find_verifier

logger = init_logger(__name__)

_MAX_BACKLOG = 1024
_NEAR_ANSWERS = 4
_SECONDS_TO_DELETE = 10
_Result = TypeVar("_Result")

# Gives an answer's text and its whole reply, or None unless it is a complete success.
AnswerGetter = Callable[[], tuple[str, bytes] | None]


class Model(Protocol):
    def drafts_of(self, answers: Sequence[str]) -> list[int]: ...

    async def still_has(self, identity: bytes) -> bool: ...

    async def finds_same(self, asked: str, stored: str, salt: str) -> bool: ...


@dataclass
class LookupResult:
    hit: Hit | None = None
    veto: str | None = None
    drafts: list[int] = field(default_factory=list)
    similar_answers: int = 0
    has_clauses: bool = False
    seconds: float = 0


class _BoundedPool:
    """Threads with a bounded backlog, since a disk or a verifier may hang."""

    def __init__(self, threads: int, name: str) -> None:
        self._threads = ThreadPoolExecutor(threads, f"ucm-{name}")
        self.pending: set[Future[object]] = set()

    def run(self, work: Callable[[], _Result]) -> asyncio.Future[_Result]:
        if len(self.pending) >= _MAX_BACKLOG:
            raise StoreError("the answer cache is too far behind")
        future: Future[_Result] = self._threads.submit(work)
        self.pending.add(future)  # type: ignore[arg-type]
        future.add_done_callback(self.pending.discard)
        return asyncio.wrap_future(future)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)


def load_models(settings: ServingSettings) -> tuple[Embedder | None, Verifier | None]:
    """Quick when called again, so a start can fail on these before the engine loads its weights."""
    embedder = load_embedder(settings.embedding_model) if settings.needs_embedder else None
    given = settings.verifier
    return embedder, None if given is None or given == THE_MODEL else find_verifier(given)


def _cause(error: Exception) -> object:
    """Only our own messages are sure to hold no prompt."""
    if isinstance(error, TimeoutError):
        return "it took longer than lookup_timeout"
    return error if isinstance(error, StoreError) else type(error).__name__


class Answers:
    def __init__(self, settings: ServingSettings, model: Model) -> None:
        """Blocks."""
        self._settings, self._model = settings, model
        embedder, self._verifier = load_models(settings)
        self._index: AnswerIndex | None = None
        try:
            if settings.features.enable_caching:
                self._index = AnswerIndex(settings.cache_path, settings.cache_capacity, embedder)
        except BadInputError:
            raise
        except StoreError as error:
            logger.warning("no answer is cached: %s", error)
        # Apart, so that an exact hit waits for no embedding.
        self._readers, self._searchers = _BoundedPool(2, "answers"), _BoundedPool(2, "searches")
        self._verifiers, self._writer = _BoundedPool(4, "verifier"), _BoundedPool(1, "writer")

    async def close(self) -> None:
        if writes := list(map(asyncio.wrap_future, self._writer.pending.copy())):
            await asyncio.wait(writes, timeout=self._settings.lookup_timeout)
        for pool in (self._readers, self._searchers, self._verifiers, self._writer):
            pool.close()
        if self._index:
            self._index.close()

    async def find(self, question: Question, policy: Policy) -> LookupResult:
        started, clauses = time.monotonic(), question.clauses()
        lookup = LookupResult(has_clauses=bool(clauses))
        try:
            if self._index:
                async with asyncio.timeout(self._settings.lookup_timeout):
                    await self._find(self._index, question, clauses, policy, lookup)
        except Exception as error:
            warn_limited(logger, "an answer's lookup failed, and is a miss: %s", _cause(error))
        lookup.seconds = time.monotonic() - started
        return lookup

    async def keep(self, question: Question, policy: Policy, get_answer: AnswerGetter) -> None:
        """Waits no longer than a lookup would, and leaves the rest to the background."""
        index = self._index
        if not await self._model.still_has(question.model[:ID_BYTES]):
            return

        def write() -> None:
            try:
                if index and (kept := get_answer()):
                    index.put(question, *kept, policy.ttl)
            except Exception as error:
                warn_limited(logger, "an answer was not stored: %s", _cause(error))

        try:
            await asyncio.wait([self._writer.run(write)], timeout=self._settings.lookup_timeout)
        except StoreError as error:
            warn_limited(logger, "an answer was not stored: %s", error)

    async def delete(self, tenant: str, entry_id: str | None, timeout: float | None = None) -> int:
        """On the writer's thread, so that it follows every answer that a caller has seen."""
        index = self._index
        if index is None and self._settings.features.enable_caching:
            raise StoreError("the answer cache did not open: the log says why")
        if index is None:
            return 0
        seconds = min(filter(None, (timeout, self._settings.request_timeout, _SECONDS_TO_DELETE)))
        deletion = self._writer.run(lambda: index.delete(tenant, entry_id))
        try:
            return await asyncio.wait_for(asyncio.shield(deletion), seconds)
        except TimeoutError:
            raise RequestTimeoutError(
                f"the deletion had not ended at its deadline of {seconds:g} s, and goes on: check "
                "the disk of cache_path, and delete again to be sure"
            ) from None

    async def _find(
        self,
        index: AnswerIndex,
        question: Question,
        clauses: list[Question],
        policy: Policy,
        lookup: LookupResult,
    ) -> None:
        if policy.may_read:
            lookup.hit = await self._readers.run(lambda: index.exact(question, policy.max_age))
        if lookup.hit or not question.is_comparable:
            return
        if policy.may_read and (threshold := policy.min_similarity):
            hit, lookup.veto = await self._searchers.run(
                lambda: index.similar(question, threshold, policy.max_age)
            )
            if hit and await self._is_verified(question, hit):
                lookup.hit, lookup.similar_answers = hit, 1
                return
            lookup.veto = "verifier" if hit else lookup.veto
        if policy.may_draft and not policy.only_if_cached:
            lookup.drafts, lookup.similar_answers = await self._searchers.run(
                lambda: self._drafts(index, question, clauses)
            )

    async def _is_verified(self, question: Question, hit: Hit) -> bool:
        asked, verifier = question.text or "", self._verifier
        if self._settings.verifier == THE_MODEL:
            return await self._model.finds_same(asked, hit.prompt, question.scope.hex())
        return verifier is None or await self._verifiers.run(lambda: agrees(verifier, asked, hit))

    def _drafts(
        self, index: AnswerIndex, question: Question, clauses: list[Question]
    ) -> tuple[list[int], int]:
        threshold = self._settings.draft_threshold
        near = index.near(question, threshold)[:_NEAR_ANSWERS]
        for clause in clauses:
            near += index.near(clause, threshold)[:1]
        answers = list(dict.fromkeys(hit.answer for hit in near if hit.answer))
        return self._model.drafts_of(answers), len(answers)
