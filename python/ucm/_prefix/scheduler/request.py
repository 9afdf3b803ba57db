"""What the scheduler keeps of one request."""

import enum
import time
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from ucm._native import ID_BYTES
from ucm._prefix.scheduler.hand_off import HandOffRole, HandOffSender, HandOffWait
from ucm._prefix.scheduler.search import Hit, Search


class Chain(Protocol):
    tenant: bytes
    cacheable_tokens: int  # once its ids are known

    def ids(self, tokens: int) -> bytes | None:
        """The ids of the cacheable blocks among the first `tokens`; None until they are known."""


class RequestOptions(NamedTuple):
    loads: bool
    saves: bool
    pin_seconds: float | None  # 0 releases the prompt's pin


class State(enum.Enum):
    """In order. A request looks up again after a hand-off, a failed load or a preemption."""

    LOOKING_UP = enum.auto()
    AWAITING_HAND_OFF = enum.auto()  # only on a decoder
    # It has its blocks. Tokens that count as computed may still be loading, by us or by others.
    LOADING = enum.auto()
    RUNNING = enum.auto()


@dataclass
class Request:
    chain: Chain | None
    prompt_tokens: int
    prompt_end: int  # where a load of the same prompt would end
    saved: list[int]  # for each group, the leading blocks that are stored, on their way, or gone
    options: RequestOptions
    reason_not_to_load: str  # for the metrics, if its options say so
    hand_off_role: HandOffRole | None  # until its chain is known, which gives a sender or a wait
    is_counted: bool  # in the metrics, which a preempted request does not enter again
    used_at_ns: int = field(default_factory=time.time_ns)  # the same in all its batches: one use
    state: State = State.LOOKING_UP

    search: Search | None = None
    search_started: float = 0.0
    head: int = 0  # unless 0, the tokens that are looked up: it is new by their end
    hit: Hit | None = None
    chosen: Hit | None = None  # the part of it to load, at the latest match, as are the next
    tokens: int = 0
    local_tokens: int = 0
    shared: int | None = None  # the tokens that an earlier request had too, once that is known
    fork: int = 0  # where it parts from that one, until a record ends there
    has_failed_to_load: bool = False
    save_due: int = 0  # the count of computed tokens at which there is more to save
    sender: HandOffSender | None = None
    wait: HandOffWait | None = None

    @property
    def tenant(self) -> bytes:
        return self.chain.tenant if self.chain else bytes(ID_BYTES)

    @property
    def has_blocks(self) -> bool:
        return self.state in (State.LOADING, State.RUNNING)

    @property
    def may_load(self) -> bool:
        """One bad record could otherwise keep it waiting for ever."""
        return self.options.loads and not self.has_failed_to_load

    def stop_saving(self) -> None:
        self.options = self.options._replace(saves=False, pin_seconds=None)
        self.sender = None
