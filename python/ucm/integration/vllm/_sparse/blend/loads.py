"""The loads of blends' pieces, on one rank."""

import time
from collections.abc import Callable, Sequence

from ucm._prefix.messages import TransferSpec
from ucm._transfer.path import Transfer
from ucm.integration.vllm._sparse.blend.messages import Loaded, NewBlend

# An engine with nothing else to do waits, rather than take a core from the copying by empty steps.
_IDLE_WAIT_SECONDS = 0.03


class Loads:
    def __init__(self, start: Callable[[TransferSpec], Transfer]) -> None:
        self._start = start
        self._transfers: dict[str, Sequence[Transfer]] = {}

    def begin(self, request_id: str, new_blend: NewBlend) -> None:
        self._transfers[request_id] = [
            self._start(TransferSpec(0, blocks, new_blend.table[first : first + len(blocks)]))
            for blocks, first, *_ in new_blend.spec.pieces
        ]

    def take_ended(self, *, may_wait: bool) -> list[Loaded]:
        deadline = time.monotonic() + _IDLE_WAIT_SECONDS * may_wait
        ended = [
            Loaded(request_id, [n for n, each in enumerate(transfers) if each.results().min() < 0])
            for request_id, transfers in self._transfers.items()
            if all(each.wait(max(0, deadline - time.monotonic())) for each in transfers)
        ]
        for request_id, _ in ended:
            del self._transfers[request_id]
        return ended

    def abandon(self, request_id: str) -> None:
        """Nothing of it lands after this."""
        transfers = self._transfers.pop(request_id, ())
        for transfer in transfers:
            transfer.cancel()
        for transfer in transfers:
            transfer.wait()
