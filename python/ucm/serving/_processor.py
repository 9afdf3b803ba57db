"""Hands a generation's outputs to the collectors of the requests that share it."""

from dataclasses import dataclass
from typing import Any

from ucm.serving._coalescing import Chunk, CoalescedRequest
from ucm.serving._collector import CacheRequestOutputCollector


@dataclass(frozen=True)
class CacheIterationStats:
    total_outputs_processed: int
    active_collectors: int


class CacheOutputProcessor:
    def __init__(self) -> None:
        self.is_running = False
        self._collectors: dict[str, CacheRequestOutputCollector[Any]] = {}
        self._outputs = 0

    def get_stats(self) -> CacheIterationStats:
        return CacheIterationStats(self._outputs, len(self._collectors))

    def _process(self, shared: CoalescedRequest[Chunk], chunks: list[Chunk]) -> None:
        shared.chunks += chunks
        self._outputs += len(chunks)
        for request_id in shared.readers:
            self._collectors[request_id]._wake()
