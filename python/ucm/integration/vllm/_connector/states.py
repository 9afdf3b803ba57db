"""Has vLLM keep the recurrent states that a later request could start from, and saves them."""

from collections.abc import Mapping
from typing import Any

from ucm._prefix.groups import Geometry, Group, Kind
from ucm._prefix.messages import NULL_BLOCK
from ucm._prefix.scheduler.scheduler import Scheduler
from ucm.integration.vllm._engine import compat


class States:
    def __init__(
        self, vllm_config: Any, manager: Any, geometry: Geometry, scheduler: Scheduler
    ) -> None:
        self._manager = manager
        self._scheduler = scheduler
        self._step_tokens = geometry.step_tokens
        self._cache_config = vllm_config.cache_config
        self._block_size = vllm_config.cache_config.block_size
        self._groups = {group.table: group for group in geometry.groups if group.kind is Kind.STATE}
        self._stops: dict[str, list[int]] = {}  # those after the one that vLLM has been told of
        # Earlier stages learn which drafts were accepted, and copy the state, some steps later.
        stages = vllm_config.parallel_config.pipeline_parallel_size
        self._answers_are_late = bool(vllm_config.speculative_config) and stages > 1

    def ask_for(self, request: Any, start: int) -> None:
        """After a match. vLLM ends a step and keeps a state at `shared_prefix_boundary`, which it
        has just set from its own cache alone."""
        # Up to 0.32, vLLM's CPU build puts its default back here once the engine is up. Steps would
        # then end within blocks, and leave no state or one from the wrong place.
        self._cache_config.block_size = self._block_size
        fork, prompt_end = self._scheduler.wanted_states(request.request_id)
        # Its own state for a prompt may lie within a block, if it matches parts of blocks; or after
        # the last token, where the same prompt cannot start.
        is_elsewhere = (
            self._manager.block_pool.hash_block_size < self._step_tokens
            or request.num_prompt_tokens % self._step_tokens == 0
        )
        stops = {request.shared_prefix_boundary, fork, prompt_end * is_elsewhere}
        self._set_boundary(request, [stop for stop in sorted(stops) if stop > start])

    def advance(self, request: Any, computed: int) -> None:
        """Before the scheduler hears of a step that takes the request to `computed` tokens."""
        request_id, start = request.request_id, request.num_computed_tokens
        if self._scheduler.wants_first_state(request_id, start):  # vLLM does not offer it
            tables = self._manager.get_block_ids(request_id)
            for group in self._groups.values():
                block_id = tables[group.table][start // group.block_tokens - 1]
                self._save_if_cached(request, group, block_id, start)
        if request_id in self._stops and computed >= request.shared_prefix_boundary:
            self._set_boundary(request, self._stops[request_id])

    def save_offered(self, step: Any, requests: Mapping[str, Any]) -> None:
        for request_id, offers in step.kv_connector_block_state.boundary_state_offloads.items():
            for table, block_id, tokens in offers if request_id in requests else ():
                # One from an earlier step may be offered after its block was freed and given out.
                is_own = block_id in self._manager.get_block_ids(request_id)[table]
                if is_own or block_id == compat.checkpoint_block(step, table, request_id):
                    group = self._groups[table]
                    self._save_if_cached(requests[request_id], group, block_id, tokens)

    def save_last(self, request: Any, certain: int) -> None:
        """For a request that ends, so that the next turn hits its answer."""
        request_id, end = request.request_id, certain - certain % self._step_tokens
        for group in self._groups.values() if end and not self._answers_are_late else ():
            place = end // group.block_tokens - 1
            table = self._manager.get_block_ids(request_id)[group.table]
            if place >= len(table) or table[place] == NULL_BLOCK:
                continue
            if place == compat.last_decoded_state(self._manager, group.table, request):
                self._scheduler.save_state(request_id, group.number, table[place], end)
            else:  # vLLM drops the offers of a request that ends
                self._save_if_cached(request, group, table[place], end)

    def forget(self, request_id: str) -> None:
        self._stops.pop(request_id, None)

    def _set_boundary(self, request: Any, stops: list[int]) -> None:
        self.forget(request.request_id)
        if stops:
            request.shared_prefix_boundary = stops[0]
        if stops[1:]:
            self._stops[request.request_id] = stops[1:]

    def _save_if_cached(self, request: Any, group: Group, block_id: int, tokens: int) -> None:
        is_late = self._answers_are_late and tokens >= request.num_prompt_tokens
        if (
            not is_late
            and self._manager.block_pool.blocks[block_id].block_hash_num_tokens == tokens
        ):
            self._scheduler.save_state(request.request_id, group.number, block_id, tokens)
