"""What passes between the scheduler and the workers."""

from dataclasses import dataclass, field

from ucm._core import Blocks, Part


@dataclass(frozen=True)
class Move:
    blocks: Blocks
    block_ids: list[int]  # the engine's, one for each


@dataclass
class Plan:
    """One step's orders, the same for every worker."""

    loads: dict[str, Move] = field(default_factory=dict)  # by request
    saves: dict[int, Move] = field(default_factory=dict)  # by a number of their own
    engine_is_idle: bool = False


@dataclass
class Report:
    """What ended in one step, on one worker or several."""

    saves: list[int] = field(default_factory=list)  # once for each worker
    failed_loads: list[tuple[str, int]] = field(default_factory=list)  # and the first bad block


@dataclass(frozen=True)
class Greeting:
    """What only a worker knows."""

    part: Part
    page_formats: list[str]
    kv_scales: dict[str, list[float]]


def printable(request_id: str) -> str:
    """Clients choose part of a request's id, and must not be able to forge log lines with it."""
    return request_id if request_id.isprintable() else ascii(request_id)
