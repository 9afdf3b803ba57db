"""One request's load on one rank: its transfers, and how long they take."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from ucm._prefix.messages import LoadDeadlines, TransferSpec
from ucm._transfer.path import Transfer


@dataclass
class RunningLoad:
    transfers: list[tuple[TransferSpec, Transfer]]
    deadlines: LoadDeadlines | None = None
    started: float = field(default_factory=time.monotonic)
    # On a GPU, nothing lands until the steps that were launched before the load are over.
    may_land: Callable[[], bool] = lambda: True
    turn: float | None = None  # since when neither those nor an earlier load have held it up
    ran_for: float = 0.0  # since its turn, when it was last seen running
    is_late: bool = False
    is_abandoned: bool = False  # by its client

    def wait(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        return all(each.wait(max(0, deadline - time.monotonic())) for _, each in self.transfers)

    def cancel(self) -> None:
        for _, transfer in self.transfers:
            transfer.cancel()

    def check_deadlines(self, now: float) -> None:
        """For the oldest load with deadlines, which was still running at `now`."""
        if self.is_late or not self.deadlines or not self.may_land():
            return
        self.turn = now if self.turn is None else self.turn
        self.ran_for = max(0.0, now - self.turn)
        _, head = self.transfers[0]
        if self.ran_for > self.deadlines.for_all or (
            self.ran_for > self.deadlines.for_a_quarter and not head.wait(0)
        ):
            self.is_late = True
            self.cancel()


def with_a_quarter_first(
    specs: Sequence[TransferSpec], record_blocks: dict[int, int]
) -> list[TransferSpec]:
    """A task tells nothing of its progress, so the head of the longest spec gets its own."""
    longest, *others = sorted(specs, key=lambda spec: -len(spec.block_ids))
    size, position = record_blocks[longest.group], longest.blocks.position
    end = position + max(1, len(longest.block_ids) // 4)
    return [*longest.split(end + -end % size - position), *others]
