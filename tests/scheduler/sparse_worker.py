"""A scripted worker with attention layers, which check the table that each row is given:

- a dense row reads all of its blocks, in order
- a sparse row reads distinct blocks of its own, with its first among them and its latest last
- KV that follows a sparse step bears a stain, which no other request and no save may meet
- what lies past a row's end was once KV, or is zero
"""

import copy
import dataclasses
import errno
import sys
from types import SimpleNamespace

import numpy as np
import torch
from vllm.forward_context import override_forward_context
from vllm.v1.attention.backends.flash_attn import FlashAttentionMetadata
from vllm.v1.attention.backends.triton_attn import TritonAttentionMetadata

from tests.scheduler.engine import unwrapped
from tests.scheduler.late_path import LateTransfer
from tests.scheduler.worker import Cache, ScriptedWorker

BLOCK, HEAD_SIZE, QUERY_HEADS = 16, 16, 4
_FINITE = 0x3FFF_BFFF_BFFF_BFFE  # as four halves, with the lowest bit free for the stain
_SCATTER = 0x5851_F42D_4C95_7F2D
_PADDING = 3  # tokens and rows, as for a graph's size


class FiniteCache(Cache):
    def right(self, script, positions, weights):
        return super().right(script, positions, weights) * _SCATTER & _FINITE


class _Impl:
    metadata_class = None
    sliding_window, alibi_slopes, kv_sharing_target_layer_name = (-1, -1), None, None
    scale = HEAD_SIZE**-0.5

    def __init__(self, heads, read):
        self.num_heads, self._read = heads, read

    def do_kv_cache_update(self, layer, key, value, kv_cache, slot_mapping):
        kv_cache[slot_mapping // BLOCK, :, slot_mapping % BLOCK] = torch.cat((key, value), -1)

    def forward(self, layer, query, key, value, kv_cache, attn_metadata, output, output_scale=None):
        if attn_metadata is not None:
            self._read(attn_metadata)
        return output.copy_(query)


class FlashAttentionImpl(_Impl):
    metadata_class = FlashAttentionMetadata


class TritonAttentionImpl(_Impl):
    metadata_class, chunk_lookback = TritonAttentionMetadata, -1


class _LateCopy(LateTransfer):
    """It reads the blocks at once, and tells of that late."""

    def __init__(self, task, polls):
        super().__init__(lambda _: task.results(), polls)
        self.finish = task.finish
        task.wait()


class _LateLoad(LateTransfer):
    def __init__(self, work, polls, worker):
        super().__init__(work, polls)
        self._worker = worker

    def results(self):
        if self._results is None and self._worker.is_in_mid_life:
            self._worker.engine.counts["waits for slots"] += 1
        return super().results()


class _LateTicket:
    """The seed says when a round is over, and the retrieval thread's pace does not."""

    def __init__(self, ticket, worker):
        self.result = ticket.result
        self._polls_left = worker.engine.chance.randint(*worker.engine.round_delays)

    def done(self):
        self._polls_left -= 1
        return self._polls_left < 0


class _LateCache:
    """Stands between a preset and its store."""

    def __init__(self, store, worker):
        self._store, self._worker, self._engine = store, worker, worker.engine
        self.stats = store.stats
        self.loads_under_way, self.copy_polls = 0, None

    def offload(self, *arguments):
        self._engine.counts["copies"] += 1
        return _LateCopy(self._store.offload(*arguments), self.copy_polls or self._polls())

    def load(self, layout, blocks, memory):
        words = self._worker.caches[memory.first_shard].words
        block_ids = (memory.addresses[:, 0] - words.ctypes.data) // words.strides[0]

        def spoil(which):
            words[which] = ~np.arange(words.shape[-1])

        def work(_):
            self.loads_under_way -= 1
            results = self._store.load(layout, blocks, memory).results()
            self._engine.counts["slot loads"] += 1
            if self._engine.chance.random() < self._engine.slot_failures:
                bad = self._engine.chance.randrange(len(results))
                results[bad] = -errno.EIO
                spoil(block_ids[bad])
                self._worker.failed_slots.add(int(block_ids[bad]))
                self._engine.counts["failed slot loads"] += 1
            return results

        spoil(block_ids)
        self.loads_under_way += 1
        return _LateLoad(work, self._polls(), self._worker)

    def _polls(self):
        return self._engine.chance.randint(*self._engine.slot_delays)


class Worker(ScriptedWorker):
    """UCM wraps this class in place of vLLM's."""

    cache_class = FiniteCache
    model_runner = SimpleNamespace(requests="requests", input_batch="batch")
    late_cache = None
    is_in_mid_life = False  # no request ends in this step

    def get_supported_kv_cache_layouts(self):
        return [self.engine.layout]

    def _connect(self, config, tensors):
        self.failed_slots = set()
        self.config.compilation_config = copy.copy(self.config.compilation_config)
        self.layers = self.config.compilation_config.static_forward_context = {}
        self._heads = QUERY_HEADS // self.config.parallel_config.tensor_parallel_size
        for cache in self.caches:
            impl = self.engine.impl(self._heads, lambda own, cache=cache: self._read(cache, own))
            self.layers[cache.name] = SimpleNamespace(impl=impl, kv_cache=tensors[cache.name])
        # From 0.35 on, a GPU's cache is registered before the config learns its final size.
        self.config.cache_config = copy.copy(self.config.cache_config)
        self.config.cache_config.num_gpu_blocks += self.engine.blocks_given_back
        super()._connect(config, tensors)
        super().sleep()
        if selector := getattr(self.method, "_selector", None):
            start = selector._kernels.start_selecting
            selector._kernels.start_selecting = lambda *round_: _LateTicket(start(*round_), self)
            if offload := selector.offload:
                self.late_cache = offload._store = _LateCache(offload._store, self)

    @property
    def methods(self):
        return unwrapped(self.connector)._methods

    @property
    def method(self):
        return self.methods.sparse

    def sleep(self, level=1):
        assert not self.late_cache or not self.late_cache.loads_under_way, "its memory is gone"
        super().sleep(level)

    def execute_model(self, scheduler_output):
        ends = scheduler_output.finished_req_ids or scheduler_output.preempted_req_ids
        self.is_in_mid_life = not ends
        with torch.inference_mode():
            output = super().execute_model(scheduler_output)
        self.is_in_mid_life = False
        return output

    def _admit(self, name, *arguments):
        super()._admit(name, *arguments)
        request = self._requests[name]
        request.name, request.first_stained = name, sys.maxsize

    def _forward(self, step, hooks):
        runs = [self._run_of(step, name) for name in step.num_scheduled_tokens]
        if runs:
            self._rows = self.engine.chance.sample(runs, len(runs))
            self._pass()
        return [self._sample(*run) for run in runs]

    def _pass(self):
        shared, slots = self._metadata()
        self._held = {each.name: self.engine.blocks_held(each.name) for each, _, _ in self._rows}
        table, lengths = shared.block_table.clone(), shared.seq_lens.clone()
        context = SimpleNamespace(
            attn_metadata=dict.fromkeys(self.layers, shared),
            slot_mapping=dict.fromkeys(self.layers, slots),
        )
        shape = (len(slots), self._heads, HEAD_SIZE)
        seeded = torch.Generator().manual_seed(self.engine.chance.getrandbits(32))
        with override_forward_context(context):
            for cache in self.caches:
                for run in self._rows:
                    self._write(cache, *run)
                if cache.name in self.engine.unhooked:
                    continue
                self.connector.wait_for_layer_load(cache.name)
                layer, query = self.layers[cache.name], torch.randn(shape, generator=seeded).half()
                self.output = torch.zeros_like(query)
                tensors = (query, query, query, layer.kv_cache)
                layer.impl.forward(layer, *tensors, shared, output=self.output, output_scale=None)
        assert all(each is shared for each in context.attn_metadata.values())
        assert torch.equal(shared.block_table, table)
        assert torch.equal(shared.seq_lens, lengths)
        for request, end, _ in self._rows:
            if request.first_stained < end:
                for cache in self.caches:
                    new = np.arange(request.computed, end)
                    cache.words[cache.places(request.tables[0], new)] |= 1

    def _metadata(self):
        width = self.config.model_config.max_model_len // BLOCK
        table = np.zeros((len(self._rows) + _PADDING, width), np.int32)
        slots, starts = [], [0]
        for row, (request, end, _) in zip(table, self._rows, strict=False):
            row[: len(request.tables[0])] = request.tables[0]
            positions = np.arange(request.computed, end)
            slots += (row[positions // BLOCK] * BLOCK + positions % BLOCK).tolist()
            starts.append(len(slots))
        lengths = [end for _, end, _ in self._rows]
        kind = self.engine.impl.metadata_class
        fields = dict.fromkeys(field.name for field in dataclasses.fields(kind)) | {
            "num_actual_tokens": len(slots),
            "max_seq_len": max(lengths),
            "query_start_loc": torch.tensor(starts + starts[-1:] * _PADDING, dtype=torch.int32),
            "seq_lens": torch.tensor(lengths + [0] * _PADDING, dtype=torch.int32),
            "block_table": torch.from_numpy(table),
            "scheduler_metadata": "planned for the whole lengths",
        }
        return kind(**fields), torch.tensor(slots + [-1] * _PADDING)

    def _read(self, cache, metadata):
        lengths, table = metadata.seq_lens.tolist(), metadata.block_table.numpy()
        assert metadata.block_table.dtype == metadata.seq_lens.dtype == torch.int32
        for (request, end, _), length, row in zip(self._rows, lengths, table, strict=False):
            block_ids = row[: -(-length // BLOCK)].tolist()
            held = self._held[request.name]
            assert held.issuperset(block_ids), "a block that is not its own"
            if length == end:
                assert block_ids == request.tables[0][: len(block_ids)]
            else:
                assert end == request.computed + 1, "a prompt is sparse"
                assert metadata.scheduler_metadata is None
                request.first_stained = min(request.first_stained, request.computed)
                self.engine.counts["sparse rows"] += 1
            if not request.is_spoilt:
                self._check(cache, request, end, length, block_ids, held)

    def _check(self, cache, request, end, length, block_ids, held):
        positions = np.arange(end)
        right = cache.right(request.script, positions, self.engine.weights)
        right[request.first_stained : request.computed] |= 1
        words = cache.words[block_ids].swapaxes(1, 2)
        words = words.reshape(-1, *words.shape[2:])
        number_of = {word: number for number, word in enumerate(right[::BLOCK, 0, 0].tolist())}
        numbers = [number_of.get(word, 0) for word in words[::BLOCK, 0, 0].tolist()]
        read = (np.array(numbers)[:, None] * BLOCK + np.arange(BLOCK)).ravel()[:length]
        is_whole = read.max() == read[-1] == end - 1 and len(set(numbers)) == len(numbers)
        if not (is_whole and 0 in numbers and (words[:length] == right[read]).all()):
            assert held & (self.failed_blocks | self.failed_slots), "wrong KV"
            request.is_spoilt = True
            return
        assert (words[length:] == words[length:, :, :1]).all(), "leftovers that are not KV"
        self.engine.attended[request.name, end, cache.name] = sorted(numbers)
