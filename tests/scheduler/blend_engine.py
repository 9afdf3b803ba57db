"""The sparse engine with Blend, whose workers check what was loaded and then write the outcome.

Blended KV bears the stain that `sparse_worker` looks for in saves and in other requests.
"""

import sys
from unittest import mock

import numpy as np

from tests.scheduler import sparse_worker
from tests.scheduler.script import VOCABULARY, Script
from tests.scheduler.sparse_engine import SparseEngine
from tests.scheduler.sparse_worker import BLOCK
from ucm.integration.vllm._sparse.blend import method
from ucm.integration.vllm._sparse.rope import Layers

SEPARATOR = VOCABULARY - 1


class ScriptedMixer:
    def __init__(self, model, new_blend):
        self._worker, self._spec, self._table = model.layers.worker, *new_blend[::2]
        self._engine = engine = self._worker.engine
        last = self._table[(self._spec.end - 1) // BLOCK]
        tables = engine.scheduler.kv_cache_manager.get_block_ids
        (self._name,) = (each for each in engine.scheduler.requests if last in tables(each)[0])
        self._script = engine.scripts[self._name]
        assert new_blend.tokens.tolist() == self._script.prompt[slice(*self._spec[:2])]
        self._tokens_left = self._spec.compared + self._spec.recomputed

    def advance(self, tokens):
        self._tokens_left -= tokens
        assert tokens > 0 <= self._tokens_left
        if not self._tokens_left:
            for cache in self._worker.caches:
                self._check_and_write(cache)
            self._engine.counts["blends"] += 1

    def _check_and_write(self, cache):
        weights, stained = self._engine.weights, self._spec.end
        for _, first_block, start, end, shift in self._spec.pieces:
            alone, positions = Script(self._script.prompt[shift:end], 0), np.arange(start, end)
            places = positions - start + first_block * BLOCK + (start - shift) % BLOCK
            found = cache.words[cache.places(self._table, places)]
            assert places[0] >= start
            assert cache.holds(found, alone, positions - shift, weights), "a wrong chunk"
            stained = min(stained, start if shift else stained)
        positions = np.arange(*self._spec[:2])
        outcome = cache.right(self._script, positions, weights)
        outcome[positions >= stained] |= 1
        cache.words[cache.places(self._table, positions)] = outcome
        self._worker.blended[self._name] = stained if stained < self._spec.end else sys.maxsize


class Worker(sparse_worker.Worker):
    def _connect(self, config, tensors):
        super()._connect(config, tensors)
        self.blended = {}
        self.methods.blend._layers.worker = self

    def execute_model(self, scheduler_output):
        with mock.patch.object(method, "Mixer", ScriptedMixer):
            return super().execute_model(scheduler_output)

    def _admit(self, name, *arguments):
        super()._admit(name, *arguments)
        self._requests[name].first_stained = self.blended.pop(name, sys.maxsize)


class BlendEngine(SparseEngine):
    worker = Worker

    def __init__(self, workspace, options=None, decoding=None, **arguments):
        methods = {"Blend": options or {"separator": [SEPARATOR]}, **(decoding or {})}
        with mock.patch.object(Layers, "open_attention"):
            super().__init__(workspace, methods, worker_cls=f"{__name__}.Worker", **arguments)
        self._add_request, self._schedule = self.scheduler.add_request, self.scheduler.schedule
        self.scheduler.add_request = self._add_or_build
        self.scheduler.schedule = self._schedule_within_budget
        self._budget = self.scheduler.max_num_scheduled_tokens

    def drain(self):
        super().drain()
        planner = self.ucm._methods.blend.planner
        assert not any((planner._prompts, planner._offers, planner._blends, planner._exact_tokens))
        assert not any((planner._prefills._wanted, planner._prefills._unfinished))
        assert self.scheduler.max_num_scheduled_tokens == self._budget
        for blend in (worker.methods.blend for worker in self.workers):
            assert not any((blend._new_blends, blend._mixers, blend._loads._transfers))

    def _add_or_build(self, request):
        if (name := request.request_id) not in self.scripts:
            self.scripts[name] = Script(request.prompt_token_ids, 1)
            self.requests[name] = request
            self._name_blocks(name)
            self.live.add(name)
            self.counts["prefills"] += 1
        self._add_request(request)

    def _schedule_within_budget(self, *arguments):
        step = self._schedule(*arguments)
        plan = getattr(step.kv_connector_metadata, "metadata", [step.kv_connector_metadata])[0].plan
        own = sum(plan.blend.tokens.values()) if plan.blend else 0
        assert step.total_num_scheduled_tokens + own <= self._budget
        return step
