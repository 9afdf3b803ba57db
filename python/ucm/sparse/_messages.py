"""What passes between a preset's two halves."""

from dataclasses import dataclass, field
from typing import NamedTuple

from ucm._settings.sparse.presets import Budget
from ucm.sparse.base import UcmSparseMetadata


class Decode(NamedTuple):
    """A request's token in one step."""

    sequence: int  # names the request until it ends or is preempted
    request_id: str
    length: int
    slot: int  # of its KV, by which a worker finds its row in the batch
    budget: Budget
    new_pages: list[int]  # for summaries


class Copy(NamedTuple):
    """A request's candidates go to Cache."""

    block_ids: list[int]
    tenant: bytes


class Move(NamedTuple):
    """A request's candidates leave the device. Their blocks are intact until the step's pass."""

    block_ids: list[int]
    slot_ids: list[int]


@dataclass
class StepPlan(UcmSparseMetadata):
    """In the order of their execution. The keys are sequences."""

    ended: list[int] = field(default_factory=list)
    # Attention multiplies what lies past a row's end by zero, and a summary may read as NaN.
    pages_to_clear: list[int] = field(default_factory=list)
    releases: list[int] = field(default_factory=list)
    decodes: list[Decode] = field(default_factory=list)
    moves: dict[int, Move] = field(default_factory=dict)
    copies: dict[int, Copy] = field(default_factory=dict)


class OffloadReport(NamedTuple):
    """Each worker reports on each copy once."""

    sequence: int
    is_pinned: bool
