"""What passes between the scheduler and the workers."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ucm._core import Blocks, Part

# Stands in a block table for what the engine has dropped, or never had.
NULL_BLOCK = 0


@dataclass(frozen=True)
class TransferSpec:
    group: int
    blocks: Blocks
    block_ids: list[int]  # the engine's, one for each

    def split(self, count: int) -> list["TransferSpec"]:
        """Its first `count` blocks and the rest, less a part that is empty."""
        spans = ((0, count), (count, len(self.block_ids)))
        return [
            TransferSpec(self.group, self.blocks.cut(first, end), self.block_ids[first:end])
            for first, end in spans
            if self.block_ids[first:end]
        ]


class LoadDeadlines(NamedTuple):
    """The seconds, from its turn, after which a load is given up for a recompute."""

    for_a_quarter: float
    for_all: float


@dataclass(frozen=True)
class Load:
    specs: list[TransferSpec]
    deadlines: LoadDeadlines | None = None
    by_layer: bool = False  # its request runs in the same step
    ends_within_a_block: bool = False


class SparseStep(NamedTuple):
    metadata: Any  # the sparse method's own
    finished: list[str]


@dataclass
class Plan:
    """One step's work, the same for every worker."""

    loads: dict[str, Load] = field(default_factory=dict)  # by request
    saves: dict[int, TransferSpec] = field(default_factory=dict)  # by a number of their own
    # Unless the scheduler holds their blocks, saves must end within the step, and are not reported.
    blocks_are_held: bool = True
    engine_is_idle: bool = False
    takes_metrics: bool = True
    # Files that a worker may read in this step. The saves count if none has changed since its time.
    adapter_files: dict[Path, int] = field(default_factory=dict)
    hosts_to_hash: frozenset[str] = frozenset()  # whose workers report their weights' digest
    sparse: SparseStep | None = None
    blend: Any = None  # Blend's own plan


class FailedLoad(NamedTuple):
    request_id: str
    group: int
    first_bad_block: int  # in the request


class Timing(NamedTuple):
    """A worker looks at a load only between steps, so it knows its seconds only within bounds."""

    sizes: list[float]  # the bytes that each tier served
    at_least: float
    at_most: float
    was_late: bool = False


@dataclass
class Report:
    """What ended in one step on one worker."""

    saves: list[int] = field(default_factory=list)
    hand_offs: list[bool] = field(default_factory=list)  # whether each reached the last tier
    failed_loads: list[FailedLoad] = field(default_factory=list)
    timings: dict[str, Timing] = field(default_factory=dict)  # by request
    weights_digests: dict[str, bytes] = field(default_factory=dict)  # by host; empty if unknown
    sparse_report: object = None
    blend_report: object = None
    failed_requests: list[str] = field(default_factory=list)  # by a sparse method


@dataclass(frozen=True)
class WorkerInfo:
    """What only a worker knows."""

    parts: list[Part]  # one for each group that it has layers of
    layer_names: list[list[str]]  # for each group
    page_formats: list[str]
    kv_scales: dict[str, list[float]]
    shards: dict[Part, list[list[int]]] = field(default_factory=dict)  # as in a layout
    host: str = ""
    loads_take_turns: bool = False
    heads_are_runs: dict[Part, bool] = field(default_factory=dict)  # as in a layout


def printable(request_id: str) -> str:
    """Clients choose part of a request's id, and must not be able to forge log lines with it."""
    return request_id if request_id.isprintable() else ascii(request_id)
