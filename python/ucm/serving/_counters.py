"""Counts of requests: one manager's own, and the process's metrics."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ucm._metrics import registry
from ucm._metrics.catalogue import ANSWER_SOURCES, REQUEST_ENDS
from ucm.serving._requests import QueueFullError, RequestCancelledError, RequestTimeoutError

_ENDS = {
    type(None): "completed",
    RequestCancelledError: "cancelled",
    QueueFullError: "rejected",
    RequestTimeoutError: "timed_out",
}


@dataclass(frozen=True)
class RequestStats:
    total_requests: int
    completed_requests: int
    failed_requests: int  # the next two are among these
    rejected_requests: int
    timed_out_requests: int
    cancelled_requests: int
    running_requests: int
    queued_requests: int
    retries: int
    exact_hits: int
    similar_hits: int
    shared_requests: int
    average_processing_time: float  # seconds, of completed requests
    cache_hit_rate: float  # of completed requests
    error_rate: float  # of those that have ended


class RequestCounters:
    def __init__(self) -> None:
        self.arrived = self._retries = 0
        self._ends: Counter[str] = Counter()
        self._sources: Counter[str] = Counter()
        self._seconds = 0.0
        registry.show_zero("requests", *REQUEST_ENDS)
        registry.show_zero("answers", *ANSWER_SOURCES)
        for name in ("retries", "queue_seconds", "answer_lookup_seconds"):
            registry.show_zero(name)

    def note_retry(self) -> None:
        self._retries += 1
        registry.update("retries", 1)

    def note_end(self, error: Exception | None, metrics: Mapping[str, Any]) -> None:
        end, source = _ENDS.get(type(error), "failed"), metrics["cache"]
        self._ends[end] += 1
        registry.update("requests", 1, end)
        if error:
            return
        self._sources[source] += 1
        self._seconds += metrics["processing_time"]
        registry.update("answers", 1, source)
        if source != "bypass":
            registry.update("answer_lookup_seconds", metrics["nlp_processing_time"])
        if not metrics["cache_hit"]:
            registry.update("queue_seconds", metrics["queue_time"])
        if metrics["veto"]:
            registry.update("vetoes", 1, metrics["veto"])

    def stats(self, running: int, queued: int) -> RequestStats:
        ends, sources = self._ends, self._sources
        completed, failed = ends["completed"], ends["failed"] + ends["rejected"] + ends["timed_out"]
        return RequestStats(
            total_requests=self.arrived,
            completed_requests=completed,
            failed_requests=failed,
            rejected_requests=ends["rejected"],
            timed_out_requests=ends["timed_out"],
            cancelled_requests=ends["cancelled"],
            running_requests=running,
            queued_requests=queued,
            retries=self._retries,
            exact_hits=sources["exact"],
            similar_hits=sources["similar"],
            shared_requests=sources["shared"],
            average_processing_time=self._seconds / max(1, completed),
            cache_hit_rate=(sources["exact"] + sources["similar"]) / max(1, completed),
            error_rate=failed / max(1, ends.total()),
        )
