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
    "new": "No earlier request that UCM remembers had these tokens with this model",
    "evicted": "An earlier request had these tokens, but their KV is evicted or not yet saved",
    "fork": "An earlier request had them, but no record ended where the two part. Now one does",
    "tail": "They do not fill a block, or are the last token, which is always computed",
    "slower_to_load": "They are stored, but loading them would take longer than computing",
    "no_state": "No window or recurrent state is stored at their end. One is saved now",
    "tier_down": "A tier was out of service",
    "lookup_timeout": "A tier did not answer within `lookup_timeout_ms`",
    "load_failed": "They were stored, but their load failed or was cancelled",
    "not_cacheable": "UCM cannot identify the adapter or media. The log says why",
    "private": "They would be `new`, but UCM is unsure of the weights, so only KV from this run "
    "can hit. The log says why",
    "unusable": "Nothing is cached, because vLLM's own cache holds KV of replaced weights, or the "
    "workers have not reported to UCM",
    "hashing_weights": "UCM was still hashing the weight files",
    "opted_out": "The request said `ucm_load: false`, asks for prompt logprobs, is held back by "
    "a threshold or `hit_ratio`, or got them from Blend or another connector",
}
IMPAIRMENTS = ("private", "unusable", "hashing_weights")  # the reasons that hold for every request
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
    "load_blocks_num": _histogram("Blocks in one load", _BLOCKS),
    "load_duration": _histogram("Milliseconds that one load took", _BLOCKS),
    "load_speed": _histogram("The speed of one load, in MiB/ms (about GB/s)", _SPEEDS),
    "save_requests_num": _histogram("Requests that began to save in a step", _REQUESTS),
    "save_blocks_num": _histogram("Blocks in one save", _BLOCKS),
    "save_duration": _histogram("Milliseconds until a save's blocks are free", _BLOCKS),
    "save_speed": _histogram("The speed of one save, in MiB/ms (about GB/s)", _SPEEDS),
    "interval_lookup_hit_rates": _histogram(
        "The share of a request's full blocks that hit in UCM",
        [tenths / 10 for tenths in range(11)],
        is_schedulers=True,
    ),
}

CATALOGUE = {
    **UPSTREAMS,
    "hit_tokens": _counter(
        "Prompt tokens that hit, by tier. The tier `vLLM` is vLLM's own prefix cache",
        "tier",
        is_schedulers=True,
    ),
    "missed_tokens": _counter("Prompt tokens that missed", "reason", is_schedulers=True),
    "prefill_saved_seconds": _counter(
        "Seconds that the engine would have taken to compute the tokens that UCM loaded",
        is_schedulers=True,
    ),
    "cache_impaired": _gauge(
        f"1 while one of these miss reasons holds for the whole engine: {', '.join(IMPAIRMENTS)}",
        "reason",
        is_schedulers=True,
    ),
    "estimated_hit_ratio": _gauge(
        "The share of recent uses that the tier alone would hit at this multiple of its capacity",
        "tier",
        "capacity",
        is_schedulers=True,
    ),
    "loaded_bytes": _counter("Bytes loaded into the engine", "tier"),
    "saved_bytes": _counter("Bytes saved to a tier, including records that it already had", "tier"),
    "used_bytes": _gauge(
        "Bytes used in Cache or a directory, by all engines that share it. In a directory, this "
        "includes the room that each writer has reserved",
        "tier",
    ),
    "budget_bytes": _gauge("The tier's budget. 0 is unlimited", "tier"),
    "daily_write_bytes": _gauge(
        "Bytes a day that all its writers write to a directory, at the last hour's rate", "tier"
    ),
    "daily_write_budget_bytes": _gauge("The directory's write budget. 0 is unlimited", "tier"),
    "pinned_bytes": _gauge("Bytes of pinned prompts in Cache", is_schedulers=True),
    "failed_loads": _counter("Loads that failed or were cancelled, and so were recomputed"),
    "failed_save_blocks": _counter("Blocks that found no room, or whose save failed"),
    "dropped_records": _counter("Records that did not reach the last tier"),
    "declined_records": _counter(
        "Saves that a tier declined, to keep better records or its write budget. Not a fault",
        "tier",
    ),
    "damaged_records": _counter("Records that failed their checksum", "tier"),
    "failed_calls": _counter("Calls to a lower tier that failed", "tier"),
    "breaker_open": _gauge("Above 0 while the tier is out of service", "tier"),
    "sparse_blocks": _counter(
        "Blocks that sparse steps `attended` to or `skipped`", "use", is_schedulers=True
    ),
    "sparse_freed_blocks": _counter("Device blocks that offload freed", is_schedulers=True),
    "blended_tokens": _counter(
        "Prompt tokens that came from Blend, which also count as missed", is_schedulers=True
    ),
    "requests": _counter(
        f"Requests in the request layer, by outcome: {', '.join(REQUEST_ENDS)}", "end"
    ),
    "answers": _counter(f"Completed requests, by source: {', '.join(ANSWER_SOURCES)}", "source"),
    "vetoes": _counter("Misses whose nearest answer a guard or the verifier refused", "guard"),
    "retries": _counter("Generations that were tried again"),
    "requests_running": _gauge("Generations that the request layer has in the engine"),
    "requests_queued": _gauge("Requests waiting in the request layer's queue"),
    "queue_seconds": _histogram("Seconds that a request waited in the queue", _SECONDS),
    "answer_lookup_seconds": _histogram("Seconds of one lookup in the answer cache", _SECONDS),
}
