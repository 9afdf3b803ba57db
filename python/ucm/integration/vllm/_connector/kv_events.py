"""vLLM's KV events for what the store holds of the full-attention groups."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from vllm.distributed.kv_events import AllBlocksCleared, BlockRemoved, BlockStored
from vllm.v1.core import kv_cache_utils

from ucm._core import Blocks, Layout, Store
from ucm._errors import StoreError
from ucm._prefix.groups import Geometry, Group, Kind
from ucm._prefix.scheduler.record_watcher import RecordWatcher, Removed, Run, Stored
from ucm._prefix.scheduler.request import Chain
from ucm.logger import init_logger

logger = init_logger(__name__)


@dataclass(frozen=True)
class _Details:
    tokens: list[int]
    extra_keys: list[Any] | None
    adapter: Any


@dataclass
class _Request:
    chain: Chain
    published: int = 0  # the tokens that the watcher has heard of


def _extra_keys(request: Any, starts: range) -> list[Any] | None:
    has_embeddings = request.prompt_embeds is not None
    if not (request.mm_features or request.lora_request or request.cache_salt or has_embeddings):
        return [None] * len(starts)
    found, media = [], 0
    for start in starts:
        keys, media = kv_cache_utils.generate_block_hash_extra_keys(
            request, start, start + starts.step, media
        )
        found.append(keys)
    published: list[Any] | None = kv_cache_utils.to_event_extra_keys(found)
    return published


class Events:
    def __init__(
        self, manager: Any, geometry: Geometry, store: Store, layouts: Sequence[Layout]
    ) -> None:
        self._manager = manager
        self._geometry = geometry
        self._store = store
        self._layouts = layouts
        self._requests: dict[str, _Request] = {}
        self._watcher = RecordWatcher(store, layouts)

    def add(self, request_id: str, chain: Chain) -> None:
        self._requests[request_id] = _Request(chain)

    def advance(self, request: Any, computed: int) -> None:
        """A prompt's blocks are published while its answer is still being generated."""
        state = self._requests.get(request.request_id)
        prompt_end = self._geometry.reusable(request.num_prompt_tokens)
        if state and state.published < prompt_end <= computed:
            self._publish(request, state, prompt_end)

    def finish(self, request: Any, computed: int) -> None:
        self.advance(request, computed)
        state, end = self._requests.pop(request.request_id, None), self._geometry.align(computed)
        if state and state.published < end:
            self._publish(request, state, end)

    def notice_reset(self) -> None:
        """Routers take vLLM's own reset to clear every tier, so all must be published anew."""
        if AllBlocksCleared in map(type, self._manager.block_pool.kv_event_queue):
            self._watcher.close()
            self._watcher = RecordWatcher(self._store, self._layouts)

    def are_coming(self) -> bool:
        return self._watcher.has_changes_soon()

    def take(self) -> list[Any]:
        return [
            self._stored(change) if isinstance(change, Stored) else self._removed(change)
            for change in self._watcher.take_changes()
        ]

    def close(self) -> None:
        self._watcher.close()

    def _publish(self, request: Any, state: _Request, end: int) -> None:
        try:
            chain = Blocks(state.chain.ids(end) or b"")
        except StoreError:  # the scheduler has warned of it
            chain = Blocks(b"")
        hashed = len(request.block_hashes) * self._manager.block_pool.hash_block_size
        covered = min(self._geometry.covered(chain), self._geometry.align(hashed))
        for group in self._geometry.groups:
            if group.kind is Kind.FULL and state.published < covered:
                self._watcher.expect(self._run(request, chain, group, state.published, covered))
        state.published = end

    def _run(self, request: Any, chain: Blocks, group: Group, published: int, tokens: int) -> Run:
        size, record_blocks = group.block_tokens, self._geometry.record_blocks[group.number]
        first, end = published // size // record_blocks * record_blocks, tokens // size
        stride = size // self._manager.block_pool.hash_block_size
        hashes = request.block_hashes[max(first, 1) * stride - 1 : end * stride : stride]
        handles = list(map(kv_cache_utils.maybe_convert_block_hash, hashes))
        starts = range(first * size, end * size, size)
        details = _Details(
            request.all_token_ids[starts.start : starts.stop],
            _extra_keys(request, starts),
            request.lora_request,
        )
        return Run(
            group.number,
            self._geometry.cut(chain, group, first, end).ids,
            handles[bool(first) :],
            handles[0] if first else None,
            [*range(record_blocks, end - first, record_blocks), end - first],
            details,
        )

    def _stored(self, change: Stored) -> Any:
        run, first, end = change.run, change.blocks.start, change.blocks.stop
        details, size = run.details, self._geometry.groups[run.group].block_tokens
        assert isinstance(details, _Details)
        table = self._geometry.groups[run.group].table
        kind, _ = self._manager.kv_cache_event_metadata[table]
        return BlockStored(
            block_hashes=run.handles[first:end],
            parent_block_hash=run.handles[first - 1] if first else run.parent,
            token_ids=details.tokens[first * size : end * size],
            block_size=size,
            lora_id=details.adapter and details.adapter.adapter_id,
            medium=change.medium.name,
            lora_name=details.adapter and details.adapter.name,
            extra_keys=details.extra_keys and details.extra_keys[first:end],
            group_idx=table,
            kv_cache_spec_kind=kind,
        )

    def _removed(self, change: Removed) -> Any:
        table = self._geometry.groups[change.group].table
        return BlockRemoved(change.handles, change.medium.name, table)


def if_wanted(
    vllm_config: Any, manager: Any, geometry: Geometry, store: Store, layouts: Sequence[Layout]
) -> Events | None:
    config = vllm_config.kv_events_config
    if not (config and config.enable_kv_cache_events):
        return None
    if manager is None:
        logger.warning("UCM sends no KV events from inside a wrapper, which hides vLLM's pool")
        return None
    return Events(manager, geometry, store, layouts)
