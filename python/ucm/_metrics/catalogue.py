"""Every metric. docs/reference/metrics.md is made from this."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass

PREFIX = "ucm:"


class Kind(enum.IntEnum):
    """As in src/base/metrics.h."""

    COUNTER = 0
    GAUGE = 1
    HISTOGRAM = 2


@dataclass(frozen=True)
class Metric:
    kind: Kind
    meaning: str
    labels: Sequence[str] = ()  # after model_name and worker_id
    buckets: Sequence[float] = ()
    is_schedulers: bool = False  # which decides its worker_id where one process has both sides


MISS_REASONS = {
    "new": "No request that is remembered had these tokens with this model",
    "evicted": "An earlier request had them. They were evicted, dropped, or are not saved yet",
    "fork": "An earlier request had them, but no record ended where the two part. One is saved now",
    "tail": "They do not fill a block, or are the last token, which is always computed",
    "slower_to_load": "They are stored, but their tier is slower than computing",
    "no_state": "No window or recurrent state is stored at their end. One is saved now",
    "tier_down": "A tier was out of service",
    "lookup_timeout": "A tier did not answer within `lookup_timeout_ms`",
    "load_failed": "They were stored, but their load failed or was given up",
    "not_cacheable": "Its adapter or media cannot be named with certainty; the log says why",
    "hashing_weights": "The hash of the weight files had not ended yet",
    "opted_out": "The request said `ucm_load: false`, asks for prompt logprobs, is held back by "
    "a threshold or `hit_ratio`, or got them from Blend or another connector",
}
ANSWER_SOURCES = ("exact", "similar", "shared", "miss", "bypass")
REQUEST_ENDS = ("completed", "cancelled", "rejected", "timed_out", "failed")

_REQUESTS = (1, 5, 10, 20, 50, 100, 200, 500, 1000)
_BLOCKS = (*range(0, 401, 50), 550, 600, *range(750, 1001, 50))
_SPEEDS = (*range(1, 16), *range(20, 41), *range(50, 101, 10))
_SECONDS = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)


def _counter(meaning: str, *labels: str, is_schedulers: bool = False) -> Metric:
    return Metric(Kind.COUNTER, meaning, labels, is_schedulers=is_schedulers)


def _gauge(meaning: str, *labels: str, is_schedulers: bool = False) -> Metric:
    return Metric(Kind.GAUGE, meaning, labels, is_schedulers=is_schedulers)


def _histogram(meaning: str, buckets: Sequence[float], *, is_schedulers: bool = False) -> Metric:
    return Metric(Kind.HISTOGRAM, meaning, (), buckets, is_schedulers)


UPSTREAMS = {
    "load_requests_num": _histogram("Requests that began to load in a step", _REQUESTS),
    "load_blocks_num": _histogram("Blocks of a load's batch", _BLOCKS),
    "load_duration": _histogram("Milliseconds of a load's batch", _BLOCKS),
    "load_speed": _histogram("MiB a millisecond of a load's batch, about GB/s", _SPEEDS),
    "save_requests_num": _histogram("Requests that began to save in a step", _REQUESTS),
    "save_blocks_num": _histogram("Blocks of a save's batch", _BLOCKS),
    "save_duration": _histogram("Milliseconds until a save's blocks are free", _BLOCKS),
    "save_speed": _histogram("MiB a millisecond of a save's batch, about GB/s", _SPEEDS),
    "interval_lookup_hit_rates": _histogram(
        "The share of a request's full blocks that UCM gave",
        [tenths / 10 for tenths in range(11)],
        is_schedulers=True,
    ),
}

CATALOGUE = {
    **UPSTREAMS,
    "hit_tokens": _counter(
        "Prompt tokens that hit, by where they lay; `vLLM` is its own prefix cache",
        "tier",
        is_schedulers=True,
    ),
    "missed_tokens": _counter("Prompt tokens that did not", "reason", is_schedulers=True),
    "estimated_hit_ratio": _gauge(
        "The share of recent uses that the tier alone would hit at this multiple of its capacity",
        "tier",
        "capacity",
        is_schedulers=True,
    ),
    "loaded_bytes": _counter("Bytes that reached the engine", "tier"),
    "saved_bytes": _counter("Bytes of the records that a tier took, or had already", "tier"),
    "used_bytes": _gauge("Of Cache or a directory, by all that share it", "tier"),
    "budget_bytes": _gauge("Its budget; 0 is unlimited", "tier"),
    "pinned_bytes": _gauge("Of the prompts that requests have pinned", is_schedulers=True),
    "failed_loads": _counter("Loads that failed or were given up, and were computed"),
    "failed_save_blocks": _counter("Blocks that found no room, or whose save failed"),
    "dropped_records": _counter("Records that did not reach the last tier"),
    "damaged_records": _counter("Records that failed their checksum", "tier"),
    "failed_calls": _counter("Calls to a lower tier that failed", "tier"),
    "breaker_open": _gauge("Above 0 while the tier is out of service", "tier"),
    "sparse_blocks": _counter(
        "Blocks that sparse steps `attended` to or `skipped`", "use", is_schedulers=True
    ),
    "sparse_freed_blocks": _counter("Device blocks that offload gave back", is_schedulers=True),
    "blended_tokens": _counter(
        "Prompt tokens that Blend gave, which also count as missed", is_schedulers=True
    ),
    "requests": _counter(f"The request layer's, by their end: {', '.join(REQUEST_ENDS)}", "end"),
    "answers": _counter(f"Completed ones, by source: {', '.join(ANSWER_SOURCES)}", "source"),
    "vetoes": _counter("Misses whose nearest answer a guard or the verifier refused", "guard"),
    "retries": _counter("Generations that were tried again"),
    "requests_running": _gauge("Generations that the request layer has in the engine"),
    "requests_queued": _gauge("Those that wait in its queue"),
    "queue_seconds": _histogram("From a request's arrival to its turn", _SECONDS),
    "answer_lookup_seconds": _histogram("Of a lookup in the answer cache", _SECONDS),
}
