"""What passes between the scheduler and the workers."""

from dataclasses import dataclass, field
from typing import NamedTuple

from ucm._core import Blocks, Part


@dataclass(frozen=True)
class Move:
    group: int
    blocks: Blocks
    block_ids: list[int]  # the engine's, one for each


@dataclass
class Plan:
    """One step's orders, the same for every worker."""

    loads: dict[str, list[Move]] = field(default_factory=dict)  # by request
    saves: dict[int, Move] = field(default_factory=dict)  # by a number of their own
    # Unless the scheduler holds their blocks, saves must end within the step, and are not reported.
    blocks_are_held: bool = True
    engine_is_idle: bool = False


class FailedLoad(NamedTuple):
    request_id: str
    group: int
    first_bad_block: int  # in the request


@dataclass
class Report:
    """What ended in one step on one worker."""

    saves: list[int] = field(default_factory=list)
    failed_loads: list[FailedLoad] = field(default_factory=list)


@dataclass(frozen=True)
class Greeting:
    """What only a worker knows."""

    parts: list[Part]  # one for each group that it has layers of
    layer_names: list[list[str]]  # for each group
    page_formats: list[str]
    kv_scales: dict[str, list[float]]


def printable(request_id: str) -> str:
    """Clients choose part of a request's id, and must not be able to forge log lines with it."""
    return request_id if request_id.isprintable() else ascii(request_id)
