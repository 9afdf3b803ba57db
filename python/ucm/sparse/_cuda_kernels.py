"""Sparse attention where the KV is on an NVIDIA GPU."""

import ctypes
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ucm import _native
from ucm.sparse._kernels import Batch, Kernels, Packing
from ucm.sparse._nvrtc import Module

_SKETCH, _MEAN, _HASH, _PRUNED = range(4)  # enum ucm_summary
_FEW_THREADS, _MANY_THREADS = 128, 1024
_THREADS = {
    "note_queries": _FEW_THREADS,
    "calibrate": _MANY_THREADS,
    "summarise": _FEW_THREADS,
    "weigh": _FEW_THREADS,
    "score_by_mean_query": _FEW_THREADS,
    "choose": _MANY_THREADS,
    "write_table": _FEW_THREADS,
}
_WARPS = _FEW_THREADS // 32
_BLOCKS_TO_A_MEAN_QUERY = 4  # each warp makes its own


class _Call(ctypes.Structure):
    """struct call of kernels.cu."""

    _fields_ = (
        ("queries", ctypes.c_void_p),
        *((name, ctypes.c_int64) for name in ("token_stride", "head_stride")),
        *((name, ctypes.c_void_p) for name in ("scratch", "table")),
        *((name, ctypes.c_int) for name in ("scratch_lines", "scratch_blocks", "table_stride")),
        ("layer", ctypes.c_int),
    )


def constants_of(model: _native.SparseModel) -> dict[str, int]:
    names = ["dtype", "block_tokens", "head_size", "kv_heads", "query_heads", "summary", "votes"]
    names += ["group_tokens", "hash_bits", "unit_stride", "head_bytes", "page_summaries"]
    is_pruned = model.summary == _PRUNED
    return {name.upper(): getattr(model, name) for name in names} | {
        "BITS": model.bits if model.summary == _SKETCH else 2,
        "CHANNELS": model.channels if is_pruned else 1,
        "MERGE": model.merge if is_pruned else 1,
        "FEW_THREADS": _FEW_THREADS,
        "MANY_THREADS": _MANY_THREADS,
    }


def _divide_up(count: int, size: int) -> int:
    return -(-count // size)


@dataclass
class _Ticket:
    event: torch.Event
    batch: Batch

    def done(self) -> bool:
        return bool(self.event.query())

    def result(self) -> None:
        self.event.synchronize()


class CudaKernels(Kernels):
    def __init__(
        self, model: _native.SparseModel, caches: Sequence[torch.Tensor], layout: Packing
    ) -> None:
        super().__init__(model, caches, layout)
        self._module = Module(self.device, constants_of(model), list(_THREADS))
        # Torch reuses a GPU's memory in the stream's order, but pinned memory at once.
        self._in_flight: deque[_Ticket] = deque()

    def observe(self, batch: Batch, layer: int, queries: torch.Tensor) -> None:
        model = self.model
        call = _Call(queries.data_ptr(), *queries.stride()[:2], layer=layer)
        self._launch("note_queries", batch, call, model.query_heads)
        if model.summary in (_HASH, _PRUNED) and any(row.summarised == 0 for row in batch.rows):
            self._launch("calibrate", batch, call, model.kv_heads)
        new_blocks = max((row.end - row.summarised for row in batch.rows), default=0)
        self._launch("summarise", batch, call, new_blocks, model.kv_heads)

    def select(self, batch: Batch, layer: int) -> None:
        self._select(batch, [layer])
        if not all(row.picks for row in batch.rows):
            self._hold(batch)

    def write_table(self, batch: Batch, layer: int, table: torch.Tensor) -> None:
        call = _Call(table=table.data_ptr(), table_stride=table.stride(0), layer=layer)
        self._launch("write_table", batch, call, _divide_up(self._blocks(batch), _FEW_THREADS))

    def start_selecting(self, batch: Batch, layers: Sequence[int]) -> _Ticket:
        self._select(batch, layers)
        return self._hold(batch)

    def wait_for_scores(self) -> None:
        while self._in_flight:
            self._in_flight.popleft().result()

    def _blocks(self, batch: Batch) -> int:
        longest = max((row.length for row in batch.rows), default=0)
        return _divide_up(longest, self.model.block_tokens)

    def _select(self, batch: Batch, layers: Sequence[int]) -> None:
        model, blocks = self.model, self._blocks(batch)
        if model.summary in (_SKETCH, _PRUNED):
            kernel, lines, share = "weigh", model.votes * model.query_heads, _WARPS
        else:
            kernel, lines = "score_by_mean_query", model.kv_heads
            share = _WARPS * _BLOCKS_TO_A_MEAN_QUERY
        shape = (len(batch.rows), lines + 1, blocks)
        scratch = torch.empty(shape, dtype=torch.float32, device=self.device)
        call = _Call(scratch=scratch.data_ptr(), scratch_lines=lines + 1, scratch_blocks=blocks)
        for layer in layers:
            call.layer = layer
            self._launch(kernel, batch, call, _divide_up(blocks, share), model.kv_heads)
            self._launch("choose", batch, call, 1)

    def _hold(self, batch: Batch) -> _Ticket:
        while self._in_flight and self._in_flight[0].done():
            self._in_flight.popleft()
        event = torch.cuda.current_stream(self.device).record_event()
        self._in_flight.append(_Ticket(event, batch))
        return self._in_flight[-1]

    def _launch(self, name: str, batch: Batch, call: _Call, x: int, y: int = 1) -> None:
        if batch.rows and x > 0:
            grid = (x, y, len(batch.rows))
            self._module.launch(name, grid, _THREADS[name], self.model, batch.struct, call)
