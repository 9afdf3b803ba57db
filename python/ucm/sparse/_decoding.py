"""What a worker keeps of a request that decodes sparsely."""

from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray

from ucm import _native
from ucm._settings.sparse.presets import Budget
from ucm.sparse._kernels import Row, upload
from ucm.sparse._messages import Decode


class Slots:
    """For each layer, which candidate each slot holds. They are kept so from a request's first
    step, so that its choices do not depend on when it leaves the device."""

    def __init__(self, layers: int, budget: Budget, count: int) -> None:
        self.budget = budget
        self.holders = np.full((layers, count), -1, np.int32)
        self.live = np.zeros((layers, count), np.bool_)
        self.block_ids: NDArray[np.int32] | None = None  # until then, the request is resident
        self._loads = np.empty(count, np.int32)
        self._structs = [
            _native.SparseSlots(holders.ctypes.data, live.ctypes.data, count)
            for holders, live in zip(self.holders, self.live, strict=True)
        ]

    def assign(self, layer: int, scores: torch.Tensor) -> NDArray[np.int32]:
        """Gives the slots that need a load, until the next call."""
        count = _native.sparse_assign(
            scores.data_ptr(), *self.budget, self._structs[layer], self._loads.ctypes.data
        )
        return self._loads[: _native.check(count)]

    def chosen(self, layer: int) -> torch.Tensor:
        entries = self.holders[layer] if self.block_ids is None else ~self.block_ids
        return torch.from_numpy(entries[self.live[layer]])


@dataclass(frozen=True)
class Selection:
    budget: Budget
    scores: torch.Tensor  # [layer][budget.end]
    chosen: torch.Tensor  # [layer][budget.keep]


@dataclass(eq=False)
class Decoding:
    token: Decode  # the latest
    queries: torch.Tensor
    slots: Slots | None
    page_ids: list[int] = field(default_factory=list)
    pages: torch.Tensor = field(init=False)
    input: int = 0
    step: int = 0
    summarised: int = 0
    due_at: int = 0  # the step of its next selection
    current: Selection | None = None
    coming: Selection | None = None
    is_awaited: bool = False  # a round has it, or its loads are under way
    has_failed: bool = False

    def take(self, token: Decode, index: int) -> None:
        self.token, self.input = token, index
        if token.new_pages:
            self.page_ids += token.new_pages
            self.pages = upload(self.page_ids, self.queries.device)

    def new_selection(self) -> Selection:
        budget, layers, device = self.token.budget, len(self.queries), self.queries.device
        scores = torch.empty(
            (layers, budget.end),
            dtype=torch.float32,
            device="cpu" if self.slots else device,
            pin_memory=bool(self.slots) and device.type != "cpu",
        )
        chosen = torch.empty((layers, budget.keep), dtype=torch.int32, device=device)
        return Selection(budget, scores, chosen)

    def row(self, selection: Selection, budget: Budget | None = None) -> Row:
        return Row(
            self.pages,
            self.queries,
            selection.scores,
            selection.chosen,
            self.input,
            self.token.length,
            *(budget or selection.budget),
            self.summarised,
            self.step,
            not self.slots,
        )
