"""The scripted engine, with a sparse method and blocks that are large enough for one."""

from unittest import mock

import torch
from vllm.config import CUDAGraphMode

from tests.scheduler import sparse_worker
from tests.scheduler.engine import Engine
from tests.scheduler.models import Layer
from tests.scheduler.sparse_worker import BLOCK, HEAD_SIZE
from ucm.integration.vllm._patches import step_ends, worker_steps

MAX_LENGTH = 400
LAYER = Layer(block=BLOCK, page={"head_size": HEAD_SIZE, "head_size_v": HEAD_SIZE})


class SparseEngine(Engine):
    worker, block = sparse_worker.Worker, BLOCK

    def __init__(
        self,
        workspace,
        method,
        model=(LAYER,) * 4,
        *,
        impl=sparse_worker.FlashAttentionImpl,
        layout="LBHNC",
        blocks_given_back=0,
        settings=None,
        **arguments,
    ):
        torch.set_num_threads(1)  # a team would spin beside other tests
        self.impl, self.layout, self.blocks_given_back = impl, layout, blocks_given_back
        self.round_delays, self.slot_delays, self.slot_failures = (0, 0), (0, 0), 0
        self.attended = {}  # the numbers of the blocks, by request, length and layer
        defaults = {
            "settings": {"ucm_sparse_config": method, **(settings or {})},
            "hf_overrides": {"head_dim": HEAD_SIZE},
            "max_model_len": MAX_LENGTH,
            "max_num_batched_tokens": 512,
            "blocks": 100,
        }
        with mock.patch.object(worker_steps, "MODULE", self.worker.__module__):
            super().__init__(workspace, model, **defaults | arguments)
        self.graph_mode = CUDAGraphMode.NONE

    def blocks_held(self, name):
        planner = getattr(self.ucm._methods.sparse, "_planner", None)
        extra = planner and planner._extra._extra_blocks.get(name)
        slots = {block.block_id for block in extra.blocks} - set(extra.pages) if extra else set()
        return slots.union(*self.scheduler.kv_cache_manager.get_block_ids(name)) - {0}

    def blocks_in_use(self):
        return self.pool.num_gpu_blocks - 1 - self.pool.get_num_free_blocks()

    def is_offloaded(self, name):
        return 0 in self.scheduler.kv_cache_manager.get_block_ids(name)[0]

    def preempt_all(self):
        """As a reset of the prefix cache does first."""
        for request in list(self.scheduler.running):
            step_ends.discard_output(self.scheduler, request)

    def step(self):
        super().step()
        self.counts["offloaded rows"] += sum(map(self.is_offloaded, self.live))

    def drain(self):
        super().drain()
        self.assert_no_pins()
        if planner := getattr(self.ucm._methods.sparse, "_planner", None):
            assert not any((planner._sequences, planner._prompt_tokens, planner._requests))
            assert not planner._failed
            for selector in (worker.method._selector for worker in self.workers):
                assert not selector._sequences
                assert not selector._rounds
