"""vLLM's requests and steps, translated for `_scheduler`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import vllm.envs

from ucm._config import Options
from ucm._core import Layout, Store
from ucm.integration.vllm import _engine, _namespace
from ucm.integration.vllm._chains import Chains, RequestChain
from ucm.integration.vllm._groups import Geometry
from ucm.integration.vllm._messages import Greeting, Plan
from ucm.integration.vllm._parking import Parking
from ucm.integration.vllm._saves import Saves
from ucm.integration.vllm._scheduler import Scheduler


class SchedulerSide:
    def __init__(
        self,
        vllm_config: Any,
        manager: Any,
        options: Options,
        geometry: Geometry,
        store: Store,
        greetings: Sequence[Greeting],
    ) -> None:
        """`manager` is vLLM's KVCacheManager, or None inside a wrapper that hides it."""
        self._vllm_config = vllm_config
        self._manager = manager
        self._geometry = geometry
        self._chains = Chains(vllm_config, options, geometry.id_tokens)
        self._requests: dict[str, Any] = {}
        # An engine in its caller's process stops with its last request. Blocks that were still held
        # then would fail a reset or a sleep.
        can_hold = manager is not None and vllm.envs.VLLM_ENABLE_V1_MULTIPROCESSING
        self._held = _engine.HeldBlocks(manager.block_pool) if can_hold else None

        parts = sorted({part for greeting in greetings for part in greeting.parts})
        self.layouts = [
            Layout(parts=[part for part in parts if part.group == number], record_blocks=blocks)
            for number, blocks in enumerate(geometry.record_blocks)
        ]
        pool_blocks = vllm_config.cache_config.num_gpu_blocks - 1  # one is the null block
        self.scheduler = Scheduler(
            store,
            self.layouts,
            geometry,
            Saves(self._held, len(greetings), max(pool_blocks // 2, 2 * self._blocks_of_a_step())),
            Parking(
                geometry,
                pool_blocks,
                vllm_config.max_in_flight_tokens,
                vllm_config.num_speculative_tokens,
            ),
            namespace=_namespace.engine_namespace(vllm_config, options, greetings),
            lookup_timeout=options.lookup_timeout_ms / 1000,
        )

    def match(self, request: Any, local_tokens: int) -> int | None:
        request_id = request.request_id
        if request_id not in self._requests:
            self._requests[request_id] = request
            chain = RequestChain(self._chains, self.scheduler.namespace, request)
            self.scheduler.add(request_id, chain, request.num_prompt_tokens)
        return self.scheduler.match(request_id, request.num_tokens, local_tokens)

    def plan(self, step: Any) -> Plan:
        block_state = step.kv_connector_block_state
        for request_id, states in block_state.boundary_state_offloads.items():
            for state in states:
                if self._state_is_there(request_id, *state):
                    self.scheduler.save_state(request_id, *state)
        for request_id, scheduled in step.num_scheduled_tokens.items():
            if request := self._requests.get(request_id):
                tables = partial(block_state.get_block_ids, request_id)
                computed = request.num_computed_tokens + scheduled
                self.scheduler.advance(request_id, self._certain(request, computed), tables)
                # What is not held cannot be saved after its request's end.
                if not self._held and _is_last_step(request, computed):
                    self.scheduler.save_rest(request_id, self._certain(request, computed), tables)
        plan = self.scheduler.take_plan()
        # A pipeline has empty steps between full ones, and data-parallel ranks wait for each other.
        plan.engine_is_idle = (
            not step.num_scheduled_tokens
            and not self.scheduler.has_running_requests()
            and self._vllm_config.parallel_config.data_parallel_size == 1
        )
        return plan

    def finish(self, request: Any, tables: Sequence[list[int]]) -> None:
        if self._requests.pop(request.request_id, None) and self._held:
            computed = request.num_computed_tokens - request.num_in_flight_tokens
            certain = self._certain(request, computed)
            self.scheduler.save_rest(request.request_id, certain, lambda: tables)
        self.scheduler.forget(request.request_id)

    def will_free_blocks(self) -> bool:
        return bool(self._held and self._held.some_will_be_free())

    def change_namespace(self, namespace: bytes) -> None:
        self.scheduler.change_namespace(namespace)
        self._requests.clear()

    def _blocks_of_a_step(self) -> int:
        tokens: int = self._vllm_config.scheduler_config.max_num_batched_tokens
        tokens += self._geometry.record_tokens
        return sum(tokens // group.block_tokens for group in self._geometry.groups)

    def _state_is_there(self, request_id: str, group: int, block_id: int, tokens: int) -> bool:
        request, config = self._requests.get(request_id), self._vllm_config
        # Earlier stages learn which drafts were accepted, and copy the state, some steps later.
        is_late = config.speculative_config and config.parallel_config.pipeline_parallel_size > 1
        if not request or (is_late and tokens >= request.num_prompt_tokens):
            return False
        # A state from an earlier step may be offered after its block was freed and given out.
        is_own = block_id in self._manager.get_block_ids(request_id)[group]
        return is_own and self._manager.block_pool.blocks[block_id].block_hash_num_tokens == tokens

    def _certain(self, request: Any, computed: int) -> int:
        """vLLM counts draft tokens as computed until it rejects them, but never lists them. And a
        drafter's KV is final only once the tokens that it looks ahead to are known."""
        return int(max(0, min(computed, request.num_tokens - self._geometry.lookahead)))


def _is_last_step(request: Any, computed: int) -> bool:
    return bool(computed + 1 >= request.num_prompt_tokens + request.max_tokens)
