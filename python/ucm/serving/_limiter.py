"""The concurrency limit, and the queue before it."""

import asyncio
import bisect
from dataclasses import dataclass

from ucm.serving._requests import QueueFullError


@dataclass(eq=False)
class PriorityRequest:
    rank: float  # the lowest goes first
    turn: asyncio.Future[None]


class ConcurrencyLimiter:
    def __init__(self, limit: int, queue_size: int) -> None:
        self._limit, self._queue_size = limit, queue_size
        self.running: set[PriorityRequest] = set()
        self.waiting: list[PriorityRequest] = []

    def enter(self, rank: float) -> PriorityRequest:
        """Await the request's turn, and leave in any case."""
        if len(self.running) >= self._limit and len(self.waiting) >= self._queue_size:
            raise QueueFullError(
                f"the queue is full, with {len(self.running)} requests running and "
                f"{len(self.waiting)} waiting: try again later, or raise max_queue_size"
            )
        request = PriorityRequest(rank, asyncio.get_running_loop().create_future())
        self._queue(request)
        return request

    def promote(self, request: PriorityRequest, rank: float) -> None:
        if rank < request.rank and request in self.waiting:
            self.waiting.remove(request)
            request.rank = rank
            self._queue(request)

    def leave(self, request: PriorityRequest) -> None:
        if request in self.running:
            self.running.remove(request)
            self._admit()
        elif request in self.waiting:
            self.waiting.remove(request)

    def _queue(self, request: PriorityRequest) -> None:
        bisect.insort(self.waiting, request, key=lambda each: each.rank)
        self._admit()

    def _admit(self) -> None:
        while self.waiting and len(self.running) < self._limit:
            request = self.waiting.pop(0)
            if not request.turn.cancelled():
                self.running.add(request)
                request.turn.set_result(None)
