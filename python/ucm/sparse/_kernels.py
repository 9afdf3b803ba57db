"""Summaries, scores and tables, where the KV is. src/python_abi.h has the calls' contracts."""

import ctypes
import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np
import torch

from ucm import _native

_ROW = np.dtype(_native.SparseRow)


class Packing(NamedTuple):
    """Of keys or of values. An element's place in its page is the sum of one of each."""

    heads: Sequence[int]
    tokens: Sequence[int]
    channels: Sequence[int]


class Row(NamedTuple):
    """struct ucm_sparse_row, with tensors for its pointers."""

    pages: torch.Tensor
    queries: torch.Tensor
    scores: torch.Tensor
    chosen: torch.Tensor
    input: int
    length: int
    first: int
    end: int
    keep: int
    summarised: int
    step: int
    picks: bool


def upload(array: np.ndarray | Sequence[int], device: torch.device) -> torch.Tensor:
    """A copy that waits for nothing on a GPU. A list gives int32."""
    array = array if isinstance(array, np.ndarray) else np.array(array, np.int32)
    return torch.from_numpy(array).to(device, non_blocking=True, copy=True)


@dataclass
class Batch:
    """It keeps alive all that its struct points to."""

    rows: Sequence[Row]
    inputs: torch.Tensor  # int32 [input][table row, token]
    table: torch.Tensor

    def __post_init__(self) -> None:
        packed = [(*(tensor.data_ptr() for tensor in row[:4]), *row[4:]) for row in self.rows]
        self._rows = upload(np.array(packed, _ROW).view(np.uint8), self.table.device)
        self.struct = _native.SparseBatch(
            rows=self._rows.data_ptr(),
            inputs=self.inputs.data_ptr(),
            table=self.table.data_ptr(),
            table_stride=self.table.stride(0),
            count=len(self.rows),
        )


class Ticket(Protocol):
    def done(self) -> bool: ...

    def result(self) -> None:
        """Waits until the choices can be used on the device, and the scores read on the host."""


class Kernels(ABC):
    def __init__(
        self, model: _native.SparseModel, caches: Sequence[torch.Tensor], layout: Packing
    ) -> None:
        """`model` has been measured, and gets its memory here. A layer is a place in `caches`."""
        self.model = model
        self.device = caches[0].device
        addresses = np.array([cache.data_ptr() for cache in caches], np.int64)
        self._tables = [upload(each, self.device) for each in (addresses, *layout)]
        pointers = [table.data_ptr() for table in self._tables]
        model.caches, model.head_offsets, model.token_offsets, model.channel_offsets = pointers
        model.page_stride = caches[0].stride(0) * caches[0].element_size()
        model.tokens_adjoin = list(layout.tokens) == list(range(model.block_tokens))

    @abstractmethod
    def observe(self, batch: Batch, layer: int, queries: torch.Tensor) -> None:
        """`queries` is [tokens, heads, channels], with adjoining channels."""

    @abstractmethod
    def select(self, batch: Batch, layer: int) -> None: ...

    @abstractmethod
    def write_table(self, batch: Batch, layer: int, table: torch.Tensor) -> None: ...

    @abstractmethod
    def start_selecting(self, batch: Batch, layers: Sequence[int]) -> Ticket:
        """By the queries and the table as they are now. A row that does not pick has its scores
        in host memory, which on a GPU is pinned."""

    def wait_for_scores(self) -> None:  # noqa: B027
        """Those of `select`, to be read on the host."""

    def close(self) -> None:
        self.wait_for_scores()


def _leave_the_engines_core() -> None:
    """vLLM's CPU worker binds its thread to one core, which a new thread inherits."""
    with suppress(OSError):
        if len(os.sched_getaffinity(0)) == 1:
            os.sched_setaffinity(0, os.sched_getaffinity(os.getppid()))


class HostKernels(Kernels):
    def __init__(
        self, model: _native.SparseModel, caches: Sequence[torch.Tensor], layout: Packing
    ) -> None:
        super().__init__(model, caches, layout)
        self._model = ctypes.pointer(model)
        self._retrieval = ThreadPoolExecutor(1, "ucm-retrieval", _leave_the_engines_core)

    def observe(self, batch: Batch, layer: int, queries: torch.Tensor) -> None:
        strides = queries.stride()[:2]
        _native.sparse_observe(self._model, batch.struct, layer, queries.data_ptr(), *strides)

    def select(self, batch: Batch, layer: int) -> None:
        _native.check(_native.sparse_select(self._model, batch.struct, layer, True))

    def write_table(self, batch: Batch, layer: int, table: torch.Tensor) -> None:
        _native.sparse_write_table(
            self._model, batch.struct, layer, table.data_ptr(), table.stride(0)
        )

    def start_selecting(self, batch: Batch, layers: Sequence[int]) -> Future[None]:
        rows = [row._replace(queries=row.queries.clone()) for row in batch.rows]
        frozen = replace(batch, rows=rows, table=batch.table.clone())
        return self._retrieval.submit(self._select_alone, frozen, layers)

    def close(self) -> None:
        self._retrieval.shutdown()

    def _select_alone(self, batch: Batch, layers: Sequence[int]) -> None:
        for layer in layers:
            _native.check(_native.sparse_select(self._model, batch.struct, layer, False))
