"""A request's priority, its states and the ways in which it can fail."""

import asyncio
import enum
import time
from dataclasses import dataclass, field


class Priority(enum.IntEnum):
    LOW = 0
    NORMAL = 1
    HIGH = 2
    URGENT = 3


class RequestState(enum.Enum):
    WAITING = "waiting"
    RUNNING = "running"
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"


class QueueFullError(RuntimeError):
    """Nothing was started, so the request may be sent again."""


class RequestTimeoutError(TimeoutError):
    """The deadline counts from the request's arrival to its last token."""


class RequestCancelledError(RuntimeError):
    """By `cancel`, or because the handler stopped."""


class NotCachedError(LookupError):
    """A miss under `only-if-cached`."""


@dataclass
class RequestContext:
    request_id: str
    priority: Priority
    is_follower: bool = False  # it joined an identical request
    arrived_at: float = field(default_factory=time.monotonic)
    first_output_at: float | None = None
    ended_at: float | None = None
    outcome: RequestState | None = None
    error: BaseException | None = None
    deadline: asyncio.TimerHandle | None = None
