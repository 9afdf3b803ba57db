"""A paged KV cache and its requests, for sparse attention's kernels."""

from dataclasses import dataclass

import numpy as np
import torch

from tests.gpu import sparse_reference as reference
from ucm import _native
from ucm.sparse._kernels import Batch, Packing, Row

LAYERS = 2
UNSET = 0x7FFFFFFF

# A key's place in its page, from its head, token and channel and how many there are of each.
LAYOUTS = {
    "transposed": lambda h, t, c, heads, tokens, size: h * 2 * tokens * size + c * tokens + t,
    "head-major": lambda h, t, c, heads, tokens, size: (h * tokens + t) * 2 * size + c,
    "token-major": lambda h, t, c, heads, tokens, size: (t * heads + h) * 2 * size + c,
    "tiles": lambda h, t, c, heads, tokens, size: (
        (h * 2 * tokens + t // 16 * 16) * size + c // 2 * 32 + t % 16 * 2 + c % 2
    ),
}


@dataclass(frozen=True)
class Case:
    summary: int
    dtype: torch.dtype = torch.float32
    block: int = 16
    size: int = 32
    group: int = 2
    layout: str = "transposed"
    kv_heads: int = 2
    bits: int = 2
    votes: int = 1
    merge: int = 2
    channels: int = 8

    def __str__(self):
        name = ("sketch", "mean", "hash", "pruned")[self.summary]
        return "-".join([name, *map(str, list(vars(self).values())[1:])]).replace("torch.", "")

    def measured(self):
        model = _native.SparseModel(
            dtype=(torch.float32, torch.float16, torch.bfloat16).index(self.dtype),
            block_tokens=self.block,
            head_size=self.size,
            kv_heads=self.kv_heads,
            query_heads=self.kv_heads * self.group,
            scale=self.size**-0.5,
            **{key: vars(self)[key] for key in ("summary", "bits", "channels", "merge", "votes")},
        )
        _native.check(_native.sparse_measure(model))
        return model


class Request:
    """Its keys lie on a grid, so that their sums are exact in any order."""

    def __init__(self, rig, blocks, first, keep):
        case, random = rig.case, rig.random
        self.first, self.keep, self.picks = first, keep, True
        self.length = self.end = self.summarised = 0
        self.blocks = [rig.free.pop() for _ in range(blocks)]
        self.pages = [rig.free.pop() for _ in range(blocks // rig.model.page_summaries + 1)]
        shape = (LAYERS, 1, case.kv_heads, case.size)
        keys = random.normal(size=(LAYERS, blocks * case.block, *shape[2:]))
        keys = (keys * random.uniform(0.3, 1.5, shape) + random.normal(size=shape)).clip(-7, 7)
        grid = 32 if case.dtype == torch.bfloat16 else 256
        self.keys = (np.round(keys * grid) / grid + 0.0).astype(np.float32)
        self.keys[..., 0, 3] = 0.5  # a channel with no range
        self.asked, self.calibrations = [], None
        noted = (LAYERS, case.votes, rig.model.query_heads, case.size)
        self.queries = torch.full(noted, torch.nan, device=rig.device)


class Rig:
    def __init__(self, case, backend, pages=96):
        self.case, self.device, self.model = case, backend.device, case.measured()
        self.random = np.random.default_rng(0)
        self.free = self.random.permutation(pages).tolist()
        self.requests = []
        shape = (case.kv_heads, case.block, case.size)
        self._places = LAYOUTS[case.layout](*np.indices(shape), *shape)
        # What was never written is NaN in every dtype. Layers alternate within the memory.
        page_bytes = 2 * self._places.size * case.dtype.itemsize
        self.memory = torch.full((pages, LAYERS, page_bytes), 255, dtype=torch.uint8)
        self.memory = self.memory.to(self.device)
        self.expected = self.memory.to("cpu", copy=True)
        places = self._places[:, 0, 0], self._places[0, :, 0], self._places[0, 0]
        layout = Packing(*(each.tolist() for each in places))
        self.kernels = backend.open(self.model, self.memory.view(case.dtype).unbind(1), layout)

    def add(self, blocks, first=1, keep=3):
        self.requests.append(Request(self, blocks, first, keep))
        return self.requests[-1]

    def grow(self, request, length, recent=2):
        tokens = np.arange(request.length, length)
        pages = np.array(request.blocks)[tokens // self.case.block, None, None]
        places = self._places.swapaxes(0, 1)[tokens % self.case.block]
        for memory in (self.memory, self.expected):
            keys = torch.from_numpy(request.keys[:, tokens]).to(memory.device, self.case.dtype)
            for layer in range(LAYERS):
                memory.view(self.case.dtype)[:, layer][pages, places] = keys[layer]
        request.length, request.end = length, -(-length // self.case.block) - recent

    def observe(self):
        """Begins a step. Rows, places, tokens and the table's rows are each in their own order."""
        count, case = len(self.requests), self.case
        shape = (LAYERS, count + 2, self.model.query_heads + 1, case.size + 8)
        queries = torch.from_numpy(self.random.normal(size=shape)).to(self.device, case.dtype)
        queries = queries[:, :, :-1, : case.size]
        table = np.full((count + 1, max(len(r.blocks) for r in self.requests) + 3), UNSET)
        places, rows = [], []
        for index, request in enumerate(self.requests):
            request.table_row, token = count - index, (index + 2) % (count + 2)
            places.insert(0, (request.table_row, token))
            table[request.table_row, : len(request.blocks)] = request.blocks
            rows.append(self._row(request, place=count - 1 - index))
            request.asked.append(queries[:, token].double().cpu().numpy() * self.model.scale)
        self.batch = Batch(rows, self._ints(places), self._ints(table))
        for layer in range(LAYERS):
            self.kernels.observe(self.batch, layer, queries[layer])
        for request in self.requests:
            request.summarised = request.end
            if request.calibrations is None:
                seen = request.keys[:, : request.end * case.block]
                request.calibrations = [reference.calibrate(case, keys) for keys in seen]

    def select(self):
        for layer in range(LAYERS):
            self.kernels.select(self.batch, layer)
        self.kernels.wait_for_scores()

    def written_table(self, layer):
        table = self._ints(np.full((len(self.batch.table), self.batch.table.shape[1] + 5), UNSET))
        self.kernels.write_table(self.batch, layer, table)
        return [[entry for entry in row if entry != UNSET] for row in table.tolist()]

    def expected_memory(self):
        for request in self.requests:
            for layer, calibration in enumerate(request.calibrations):
                keys = request.keys[layer, : request.end * self.case.block]
                stored = reference.summarise(self.case, keys, calibration)[0]
                for index, heads in enumerate([reference.bytes_of(calibration, 1), *stored]):
                    page, place = divmod(index, self.model.page_summaries)
                    page = self.expected[request.pages[page], layer].numpy()
                    for head, content in enumerate(heads, place * self.case.kv_heads):
                        page[head * stored.shape[2] :][: len(content)] = content
        return self.expected

    def expected_scores(self, request, layer):
        keys, calibration = request.keys[layer, : request.length], request.calibrations[layer]
        queries = np.array(request.asked[-self.case.votes :])[:, layer]
        return reference.scores(self.case, keys, calibration, queries, request.first, request.end)

    def _ints(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def _row(self, request, place):
        request.chosen = self._ints(np.full((LAYERS + 1, request.keep), UNSET))
        request.scores = torch.full((LAYERS + 1, request.end), -77.0)
        if self.device.type == "cuda":
            request.scores = request.scores.cuda() if request.picks else request.scores.pin_memory()
        return Row(
            self._ints(request.pages),
            request.queries,
            request.scores,
            request.chosen,
            place,
            request.length,
            request.first,
            request.end,
            request.keep,
            request.summarised,
            len(request.asked),
            request.picks,
        )
