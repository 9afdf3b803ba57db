"""What passes between Blend's two halves."""

import math
from array import array
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from ucm._core import Blocks
from ucm.sparse.base import UcmSparseMetadata

_ROUNDING = 1e-9  # 0.29 * 100 is a little under 29


class Piece(NamedTuple):
    """Stored KV for the prompt's tokens from `start` up to `end`. It is loaded to whole blocks of
    the request's table, at or after its own place, and then moved back to that."""

    blocks: Blocks
    first_block: int  # in the table
    start: int
    end: int
    shift: int  # from where its chunk was computed. At 0 it is a true prefix, and exact


class BlendSpec(NamedTuple):
    """For the prompt's tokens from `start` up to `end`."""

    start: int
    end: int
    pieces: list[Piece]
    ratio: float

    def without(self, failed: Collection[int]) -> "BlendSpec":
        kept = [piece for number, piece in enumerate(self.pieces) if number not in failed]
        return self._replace(pieces=kept)

    @property
    def reused(self) -> int:
        return sum(piece.end - piece.start for piece in self.pieces if piece.shift)

    @property
    def kept(self) -> int:
        """Of those reused."""
        return self.reused - math.floor(self.ratio * self.reused + _ROUNDING)

    @property
    def compared(self) -> int:
        """All but the exact ones."""
        exact = sum(piece.end - piece.start for piece in self.pieces if not piece.shift)
        return self.end - self.start - exact

    @property
    def recomputed(self) -> int:
        return self.compared - self.kept


class NewBlend(NamedTuple):
    spec: BlendSpec
    tokens: "array[int]"  # of the spec
    table: list[int]  # the request's blocks, and then its extra ones


@dataclass
class StepPlan(UcmSparseMetadata):
    """By request."""

    new_blends: dict[str, NewBlend] = field(default_factory=dict)
    failures: dict[str, set[int]] = field(default_factory=dict)  # once every rank's loads are over
    tokens: dict[str, int] = field(default_factory=dict)  # to compare, and after those to recompute
    ends: list[str] = field(default_factory=list)
    engine_is_idle: bool = False


class Loaded(NamedTuple):
    request_id: str
    failed_pieces: list[int]
