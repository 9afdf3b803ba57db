"""Takes a request through coalescing, lookup, the queue, retries and its deadline."""

import asyncio
import functools
import time
import uuid
from collections.abc import Callable, Hashable
from typing import Any

from ucm._metrics import registry
from ucm._rate_limit import warn_limited
from ucm._settings.serving import ServingSettings
from ucm.logger import init_logger
from ucm.serving._answers import Answers, LookupResult
from ucm.serving._coalescing import Chunk, CoalescedRequest, Job, JobResult
from ucm.serving._collector import CacheRequestOutputCollector
from ucm.serving._counters import RequestCounters, RequestStats
from ucm.serving._limiter import ConcurrencyLimiter
from ucm.serving._processor import CacheOutputProcessor
from ucm.serving._requests import (
    NotCachedError,
    Priority,
    RequestCancelledError,
    RequestContext,
    RequestState,
    RequestTimeoutError,
)

logger = init_logger(__name__)

_REPORT_PERIOD = 1.0


class CacheRequestManager:
    """Lives on one event loop."""

    def __init__(self, settings: ServingSettings, processor: CacheOutputProcessor) -> None:
        self._settings, self._processor = settings, processor
        self._limiter = ConcurrencyLimiter(0, 0)
        self._answers: Answers | None = None
        self._joinable: dict[Hashable, CoalescedRequest[Any]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._counters = RequestCounters()
        self._publish: Callable[[], None] = lambda: None
        self._next_report: asyncio.TimerHandle | None = None

    @property
    def is_running(self) -> bool:
        return self._processor.is_running

    def get_stats(self) -> RequestStats:
        return self._counters.stats(len(self._limiter.running), len(self._limiter.waiting))

    def cancel(self, request_id: str) -> bool:
        """False if the request is unknown or has ended."""
        collector = self._processor._collectors.get(request_id)
        error = RequestCancelledError(f"request {request_id} was cancelled")
        return collector is not None and self._leave(collector, error)

    def _start(self, answers: Answers, engine_limit: int, publish: Callable[[], None]) -> None:
        """`publish` shows this process's metrics."""
        self._answers, self._publish = answers, publish
        limit = self._settings.max_concurrent or engine_limit
        self._limiter = ConcurrencyLimiter(limit, self._settings.max_queue_size)
        self._processor.is_running = True
        self._report()

    def _report(self) -> None:
        if self._next_report:
            self._next_report.cancel()
        registry.update("requests_running", len(self._limiter.running))
        registry.update("requests_queued", len(self._limiter.waiting))
        self._publish()
        if self.is_running:
            self._next_report = asyncio.get_running_loop().call_later(_REPORT_PERIOD, self._report)

    async def _stop(self) -> None:
        self._processor.is_running = False
        for collector in list(self._processor._collectors.values()):
            self._leave(collector, RequestCancelledError("the request layer has stopped"))
        await asyncio.gather(*self._tasks, return_exceptions=True)
        if self._answers:
            self._report()
            await self._answers.close()

    async def _submit(
        self, job: Job[Chunk], priority: Priority, timeout: float | None
    ) -> CacheRequestOutputCollector[Chunk]:
        """Returns once the request has hit or has a place. The caller closes the collector."""
        if not self.is_running:
            raise RequestCancelledError("the request layer is not running: await start() first")
        self._counters.arrived += 1
        context = RequestContext(uuid.uuid4().hex, priority)
        shared = self._coalesce(job, context)
        collector = CacheRequestOutputCollector(
            context, shared, functools.partial(self._close, context.request_id)
        )
        self._processor._collectors[context.request_id] = collector
        shared.readers.add(context.request_id)
        collector._wake()
        if limits := [each for each in (timeout, self._settings.request_timeout) if each]:
            context.deadline = asyncio.get_running_loop().call_later(
                min(limits), self._expire, collector, min(limits)
            )
        try:
            await collector._wait_until_accepted()
        except BaseException:
            collector.close()
            raise
        return collector

    def _coalesce(self, job: Job[Chunk], context: RequestContext) -> CoalescedRequest[Chunk]:
        # A step of priority is a head start in time, so whoever waits long enough goes first.
        rank = context.arrived_at - context.priority * self._settings.ageing_seconds
        key = None
        if self._settings.features.enable_cache_deduplication and job.policy.may_reuse:
            key = job.question and (job.question.key, job.policy, job.form)
        if shared := self._joinable.get(key):
            context.is_follower = True
            shared.rank = min(shared.rank, rank)
            if shared.queue_entry:
                self._limiter.promote(shared.queue_entry, rank)
            return shared
        shared = CoalescedRequest(job, rank, key)
        if key:
            self._joinable[key] = shared
        shared.task = asyncio.create_task(self._run(shared))
        self._tasks.add(shared.task)
        shared.task.add_done_callback(self._tasks.discard)
        return shared

    async def _run(self, shared: CoalescedRequest[Chunk]) -> None:
        error = None
        try:
            self._processor._process(shared, await self._answer(shared))
        except Exception as failure:
            error = failure
        except asyncio.CancelledError:  # if not by us, there are readers to tell
            error = RequestCancelledError("the request's task was cancelled")
        self._refuse_followers(shared)
        for request_id in shared.readers:
            self._finish(self._processor._collectors[request_id], error)

    async def _answer(self, shared: CoalescedRequest[Chunk]) -> list[Chunk]:
        """Returns the last chunks."""
        job, answers = shared.job, self._answers
        assert answers
        if job.question:
            shared.lookup = await answers.find(job.question, job.policy)
        if hit := shared.lookup.hit:
            try:
                return job.replay(hit)
            except Exception as error:
                warn_limited(logger, "a stored answer is unreadable (%s)", type(error).__name__)
                shared.lookup = LookupResult()
        if job.policy.only_if_cached:
            raise NotCachedError("no answer is cached, and the request says only-if-cached")
        shared.queue_entry = self._limiter.enter(shared.rank)
        try:
            self._processor._process(shared, [])
            await shared.queue_entry.turn
            shared.started_at = time.monotonic()
            result = await self._generate(shared)
        finally:
            self._limiter.leave(shared.queue_entry)
        if job.question and job.policy.may_store:
            await answers.keep(job.question, job.policy, result.get_answer)
        return result.chunks

    async def _generate(self, shared: CoalescedRequest[Chunk]) -> JobResult[Chunk]:
        while True:
            try:
                return await shared.job.generate(
                    shared.lookup.drafts, lambda chunk: self._processor._process(shared, [chunk])
                )
            except Exception as error:
                is_last = shared.retries >= self._settings.max_retry_attempts
                if shared.chunks or is_last or not shared.job.may_retry(error):
                    raise
            shared.retries += 1
            self._counters.note_retry()
            await asyncio.sleep(self._settings.retry_delay_seconds)

    def _refuse_followers(self, shared: CoalescedRequest[Any]) -> None:
        if self._joinable.get(shared.key) is shared:
            del self._joinable[shared.key]

    def _expire(self, collector: CacheRequestOutputCollector[Any], seconds: float) -> None:
        message = f"the request was still {collector.state.value} at its deadline of {seconds:g} s"
        self._leave(collector, RequestTimeoutError(message))

    def _close(self, request_id: str) -> None:
        self.cancel(request_id)
        self._processor._collectors.pop(request_id, None)

    def _leave(self, collector: CacheRequestOutputCollector[Any], error: Exception) -> bool:
        """The generation goes on while any other request reads it."""
        if collector._context.outcome:
            return False
        shared = collector._shared
        shared.readers.remove(collector.request_id)
        self._finish(collector, error)
        if not shared.readers and shared.task:
            self._refuse_followers(shared)
            shared.task.cancel()
        return True

    def _finish(self, collector: CacheRequestOutputCollector[Any], error: Exception | None) -> None:
        context = collector._context
        if context.deadline:
            context.deadline.cancel()
        context.ended_at, context.error = time.monotonic(), error
        if error is None:
            context.outcome = RequestState.COMPLETED
        else:
            is_cancelled = isinstance(error, RequestCancelledError)
            context.outcome = RequestState.CANCELLED if is_cancelled else RequestState.FAILED
        self._counters.note_end(error, collector.metrics)
        collector._wake()
        if self._settings.features.enable_detailed_logging:
            outcome = context.outcome.value
            logger.info("request %s %s: %s", context.request_id, outcome, collector.metrics)
