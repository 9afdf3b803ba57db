"""Blend in the scheduler: what a request is offered, and the workers' work in each step.

To vLLM a blend is an asynchronous load: the request has its blocks, and waits.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from vllm.v1.core.sched.interface import PauseState

from ucm._errors import StoreError
from ucm._ids import as_words, tenant_tag
from ucm._metrics import registry
from ucm._prefix.messages import printable
from ucm._rate_limit import warn_limited
from ucm._settings.sparse.presets import NEVER
from ucm.integration.vllm._engine import compat, transfer_params
from ucm.integration.vllm._identity.chains import salt_extras
from ucm.integration.vllm._patches.extra_blocks import ExtraBlocks
from ucm.integration.vllm._sparse.blend.chunk_prefills import ChunkPrefills
from ucm.integration.vllm._sparse.blend.chunks import Chunk, ChunkStore, Prompt
from ucm.integration.vllm._sparse.blend.messages import BlendSpec, Loaded, NewBlend, Piece, StepPlan
from ucm.integration.vllm._sparse.blend.separators import Finder
from ucm.logger import init_logger

logger = init_logger(__name__)


@dataclass
class _Blend:
    request: Any
    spec: BlendSpec
    chunks: list[Chunk | None]  # of each piece
    missed: list[Chunk]
    extra_blocks: int = 0
    reports_due: int = 0  # of the workers' loads
    failed: set[int] = field(default_factory=set)
    tokens_left: int = 0

    def add(self, piece: Piece, chunk: Chunk | None) -> None:
        self.spec.pieces.append(piece)
        self.chunks.append(chunk)

    @property
    def loaded_blocks(self) -> int:
        return max((each.first_block + len(each.blocks) for each in self.spec.pieces), default=0)


class Planner:
    def __init__(
        self, vllm_config: Any, manager: Any, cache: ChunkStore, find_ends: Finder, ratio: float
    ) -> None:
        self._cache = cache
        self._find_ends = find_ends
        self._ratio = ratio
        self._workers: int = vllm_config.parallel_config.world_size
        self._extra = ExtraBlocks(manager, self._extra_blocks_for, lambda *_: None)
        self._prefills = ChunkPrefills(cache, vllm_config.model_config.max_model_len)
        self._prompts: dict[str, Prompt | None] = {}  # of those that wait to be admitted
        self._offers: dict[str, _Blend] = {}
        self._blends: dict[str, _Blend] = {}
        self._exact_tokens: dict[str, int] = {}
        self._plan = StepPlan()
        self._scheduler: Any = None
        self._step_tokens = 0

    def match(self, request: Any, local_tokens: int, prefix_tokens: int) -> int | None:
        """The tokens after vLLM's own that a blend would give; None to be asked again. The prefix
        cache has those up to `prefix_tokens`."""
        request_id = request.request_id
        self._offers.pop(request_id, None)
        self._exact_tokens.pop(request_id, None)
        try:
            if not (prompt := self._prompt_of(request)):
                return 0
            chunks = [each for each in prompt.chunks if self._is_of_use(each, prefix_tokens)]
            if chunks and (self._prefills.are_ahead_of(request, chunks) or not prompt.look_up()):
                return None
        except StoreError as error:
            warn_limited(logger, "look up error, counted as a miss: %s", error)
            return 0
        offer = self._offers[request_id] = self._offer(
            request, prompt, chunks, range(local_tokens, prefix_tokens)
        )
        return offer.spec.end - local_tokens

    def admit(self, request: Any, tokens: int, blocks: Any) -> bool:
        """Whether those tokens come of a blend."""
        request_id = request.request_id
        prompt, blend = self._prompts.pop(request_id, None), self._offers.pop(request_id, None)
        if not (prompt and blend):
            return False
        self._prefills.want(request, blend.missed)
        spec = blend.spec
        if not (tokens and spec.pieces):
            return False
        blend.reports_due, self._blends[request_id] = self._workers, blend
        registry.update("blended_tokens", tokens)
        self._exact_tokens[request_id] = min(each.start for each in spec.pieces if each.shift)
        self._plan.new_blends[request_id] = NewBlend(
            spec,
            prompt.words[spec.start : spec.end],
            [*blocks.get_block_ids()[0], *self._extra.pages(request_id)],
        )
        return True

    def exact_tokens(self, request_id: str) -> int:
        return self._exact_tokens.get(request_id, NEVER)

    def after_step(self, scheduler: Any) -> None:
        if not self._scheduler:
            self._scheduler, self._step_tokens = scheduler, scheduler.max_num_scheduled_tokens
        self._prefills.start_due(scheduler)

    def take_plan(self, scheduled_tokens: int) -> StepPlan | None:
        """Blends get what the step's own tokens leave, and half of the next if they need it."""
        is_paused = self._scheduler and self._scheduler.pause_state == PauseState.PAUSED_ALL
        room = 0 if is_paused else self._step_tokens - scheduled_tokens
        for request_id, blend in list(self._blends.items()):
            if room > 0 and not blend.reports_due:
                tokens = self._plan.tokens[request_id] = min(room, blend.tokens_left)
                room -= tokens
                blend.tokens_left -= tokens
                if not blend.tokens_left:
                    self._end(request_id)
        if self._scheduler:
            left = sum(blend.tokens_left for blend in self._blends.values())
            reserved = min(left, self._step_tokens // 2)
            self._scheduler.max_num_scheduled_tokens = self._step_tokens - reserved
        if not self._blends and not self._plan.ends:
            return None
        plan, self._plan = self._plan, StepPlan()
        plan.engine_is_idle = not (scheduled_tokens or plan.tokens)
        return plan

    def note_loads(self, answers: Iterable[Loaded]) -> None:
        for request_id, failed in answers:
            if blend := self._blends.get(request_id):
                blend.failed.update(failed)
                blend.reports_due -= 1
                if not blend.reports_due:
                    self._start_mixing(request_id, blend)

    def forget(self, request_id: str) -> None:
        self._prefills.note_end(request_id)
        for each in (self._prompts, self._offers, self._exact_tokens):
            each.pop(request_id, None)
        if request_id in self._blends:
            self._end(request_id)

    def _prompt_of(self, request: Any) -> Prompt | None:
        request_id = request.request_id
        prompt = self._prompts.get(request_id)
        is_stale = prompt and prompt.namespace != self._cache.namespace()
        if is_stale or request_id not in self._prompts:
            prompt = self._prompts[request_id] = None
            if _may_blend(request) and not self._prefills.owns(request_id):
                words = as_words(request.all_token_ids, 0, request.num_prompt_tokens)
                if ends := self._find_ends(words):
                    tag = tenant_tag(request.cache_salt)
                    prompt = Prompt(self._cache, words, ends, salt_extras(request), tag)
                    self._prompts[request_id] = prompt
        return prompt

    def _is_of_use(self, chunk: Chunk, prefix_tokens: int) -> bool:
        """A true prefix hits only to the end of a record. The little that it leaves of its last
        chunk is computed, so that a prompt that was seen before stays exact."""
        if not 0 < chunk.start < prefix_tokens:
            return chunk.end > prefix_tokens
        record_tokens = self._cache.layout.record_blocks * self._cache.block_tokens
        return chunk.end - prefix_tokens >= record_tokens

    def _offer(self, request: Any, prompt: Prompt, chunks: list[Chunk], prefix: range) -> _Blend:
        """One with no pieces leaves the request to the prefix cache."""
        size, last = (self._cache.block_tokens, request.num_tokens - 1)  # vLLM computes the last
        missed = [each for each in chunks if not each.is_stored]
        hits = [each for each in chunks if each.is_stored and max(each.start, prefix.stop) < last]
        nothing = _Blend(request, BlendSpec(prefix.start, prefix.start, [], 0), [], missed)
        if not any(each.start for each in hits):
            return nothing
        end = min(hits[-1].end, last)
        blend = _Blend(request, BlendSpec(prefix.start, end, [], self._ratio), [], missed)
        if prefix:
            blocks = prompt.chain.cut(prefix.start // size, prefix.stop // size)
            blend.add(Piece(blocks, blocks.position, prefix.start, prefix.stop, 0), None)
        for chunk in hits:
            start = max(chunk.start, prefix.stop)
            blocks = chunk.blocks.cut((start - chunk.start) // size, len(chunk.blocks))
            first_block = max(-(-start // size), blend.loaded_blocks)
            blend.add(Piece(blocks, first_block, start, min(chunk.end, end), chunk.start), chunk)
        blend.extra_blocks = blend.loaded_blocks - -(-end // size)
        if -(-request.num_tokens // size) + blend.extra_blocks > self._extra.pool_blocks:
            warn_limited(logger, "a request is not blended: the KV cache has no room to spare")
            return nothing
        return blend

    def _extra_blocks_for(self, request_id: str, _: int) -> int:
        return self._offers[request_id].extra_blocks if request_id in self._offers else 0

    def _start_mixing(self, request_id: str, blend: _Blend) -> None:
        self._plan.failures[request_id] = blend.failed
        self._prefills.want(blend.request, filter(None, (blend.chunks[n] for n in blend.failed)))
        spec = blend.spec.without(blend.failed)
        blend.tokens_left = spec.compared + spec.recomputed
        logger.info(
            "request_id: %s, blending %d chunks: %d tokens reused, %d computed",
            printable(request_id),
            sum(bool(piece.shift) for piece in spec.pieces),
            spec.end - spec.start - spec.recomputed,
            spec.recomputed,
        )

    def _end(self, request_id: str) -> None:
        del self._blends[request_id]
        self._extra.free(request_id)
        self._plan.ends.append(request_id)


def _may_blend(request: Any) -> bool:
    is_text = request.prompt_embeds is None and not request.resumable
    return (
        is_text
        and compat.may_load(request)
        and transfer_params.allows_blend(transfer_params.of_request(request))
    )
