"""A preset in the scheduler: which requests are sparse, and which blocks they hold."""

import enum
import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from ucm import _native
from ucm._ids import tenant_tag
from ucm._metrics import registry
from ucm._prefix.messages import printable
from ucm._rate_limit import warn_limited
from ucm._settings.sparse.presets import NEVER, Budget, Settings
from ucm.integration.vllm._patches.extra_blocks import ExtraBlocks
from ucm.logger import init_logger
from ucm.sparse._messages import Copy, Decode, Move, OffloadReport, StepPlan
from ucm.sparse._model import summary_pages

logger = init_logger(__name__)

_STEPS_BETWEEN_COPIES = 64


class _Stage(enum.Enum):
    RESIDENT = enum.auto()
    COPYING = enum.auto()
    PINNED = enum.auto()
    OFFLOADED = enum.auto()


@dataclass
class _Sequence:
    number: int
    pages_sent: int = 0
    steps: int = 0
    stage: _Stage = _Stage.RESIDENT
    copies_at_step: int = 0
    reports_due: int = 0
    all_pinned: bool = True


class Planner:
    def __init__(
        self, settings: Settings, model: _native.SparseModel, manager: Any, workers: int
    ) -> None:
        self._settings = settings
        self._model = model
        self._block_tokens: int = model.block_tokens
        self._workers = workers
        self._extra = ExtraBlocks(manager, self._pages_wanted, self._end_sequence)
        self._numbers = itertools.count()
        self._prompt_tokens: dict[str, int] = {}
        self._requests: dict[str, Any] = {}  # from their first admission on
        self._sequences: dict[str, _Sequence] = {}
        self._failed: set[str] = set()
        self._plan = StepPlan()
        self._sparse: list[tuple[Any, Budget]] = []
        self._dirty_pages: list[int] = []
        self._admitted: set[str] = set()  # in this step

    def add(self, request_id: str, prompt_tokens: int) -> None:
        self._prompt_tokens[request_id] = prompt_tokens

    def forget(self, request_id: str) -> None:
        self._prompt_tokens.pop(request_id, None)
        self._requests.pop(request_id, None)
        self._failed.discard(request_id)

    def note_admission(self, request: Any) -> None:
        self._requests[request.request_id] = request
        self._admitted.add(request.request_id)

    def exact_tokens(self, request: Any) -> int:
        if request.resumable:  # more of its prompt may follow, which needs every block
            return NEVER
        return self._settings.exact_tokens(request.num_prompt_tokens, self._block_tokens)

    def attended_tokens(self, request: Any) -> int | None:
        budget = self._budget(request)
        return budget and request.num_computed_tokens + 1 - budget.dropped * self._block_tokens

    def make_sparse(self, request: Any) -> None:
        if budget := self._budget(request):
            self._sparse.append((request, budget))

    def take_plan(self, has_pass: bool) -> StepPlan:
        if len(self._sparse) >= self._settings.min_batch():
            for request, budget in self._sparse:
                self._decode(request, budget)
        # Any other step may come while the engine sleeps, with its KV memory unmapped.
        if has_pass or self._admitted:
            self._plan.pages_to_clear, self._dirty_pages = self._dirty_pages, []
        plan, self._plan = self._plan, StepPlan()
        self._sparse, self._admitted = [], set()
        return plan

    def note_copies(self, answers: Iterable[OffloadReport]) -> None:
        sequences = {seq.number: seq for seq in self._sequences.values()}
        for number, is_pinned in answers:
            if seq := sequences.get(number):
                seq.reports_due -= 1
                seq.all_pinned &= is_pinned
                if not seq.reports_due:
                    self._end_copy(seq)

    def note_failures(self, request_ids: Iterable[str]) -> None:
        """They stay resident from now on, or a lasting fault would preempt them for ever."""
        self._failed.update(self._prompt_tokens.keys() & request_ids)

    def _budget(self, request: Any) -> Budget | None:
        request_id, tokens = request.request_id, request.num_computed_tokens + 1
        is_decoding = tokens >= request.num_tokens and not request.resumable
        if not is_decoding:
            return None
        budget = self._settings.budget(request.num_prompt_tokens, tokens, self._block_tokens)
        if budget and len(self._extra.pages(request_id)) < summary_pages(self._model, budget.end):
            warn_limited(logger, "a request is dense: the KV cache has no room for its summaries")
            return None
        return budget

    def _pages_wanted(self, request_id: str, tokens: int) -> int:
        """From a prefill's last step on, so that other requests cannot take the room first. Any
        earlier, a resumed request could take blocks that its later tokens need, for ever."""
        prompt_tokens = self._prompt_tokens.get(request_id, NEVER)
        request = self._requests.get(request_id)
        has_more_prompt = request and (tokens < request.num_tokens or request.resumable)
        if tokens < prompt_tokens or has_more_prompt:
            return 0
        tokens = max(tokens, prompt_tokens + 1)
        budget = self._settings.budget(prompt_tokens, tokens, self._block_tokens)
        pages = summary_pages(self._model, budget.end) if budget else 0
        return pages if pages - (-tokens // self._block_tokens) <= self._extra.pool_blocks else 0

    def _decode(self, request: Any, budget: Budget) -> None:
        request_id, position = request.request_id, request.num_computed_tokens
        if request_id not in self._sequences:
            # A copy comes before the pass, which may yet compute or load a new request's hit.
            copies_at_step = int(request_id in self._admitted)
            self._sequences[request_id] = _Sequence(
                next(self._numbers), copies_at_step=copies_at_step
            )
            blocks = position // self._block_tokens + 1
            logger.info(
                "request_id: %s, attending to %d of %d blocks",
                printable(request_id),
                blocks - budget.dropped,
                blocks,
            )
        seq, pages = self._sequences[request_id], self._extra.pages(request_id)
        block, offset = divmod(position, self._block_tokens)
        (block_id,) = self._extra.block_ids(request_id, block, block + 1)
        slot = block_id * self._block_tokens + offset
        self._plan.decodes.append(
            Decode(seq.number, request_id, position + 1, slot, budget, pages[seq.pages_sent :])
        )
        seq.pages_sent = len(pages)
        registry.update("sparse_blocks", block + 1 - budget.dropped, "attended")
        registry.update("sparse_blocks", budget.dropped, "skipped")
        if self._settings.offload and request_id not in self._failed:
            self._offload(request_id, seq, budget)
        seq.steps += 1

    def _offload(self, request_id: str, seq: _Sequence, budget: Budget) -> None:
        spares = self._settings.spare_slots(budget.keep)
        if spares >= budget.dropped:
            return
        if seq.stage is _Stage.RESIDENT and seq.steps >= seq.copies_at_step:
            seq.stage, seq.reports_due, seq.all_pinned = (_Stage.COPYING, self._workers, True)
            tag = tenant_tag(self._requests[request_id].cache_salt)
            self._plan.copies[seq.number] = Copy(
                self._extra.block_ids(request_id, *budget[:2]), tag
            )
        elif seq.stage is _Stage.PINNED:
            block_ids = self._extra.block_ids(request_id, *budget[:2])
            if slot_ids := self._extra.exchange(request_id, *budget[:2], budget.keep + spares):
                seq.stage = _Stage.OFFLOADED
                self._plan.moves[seq.number] = Move(block_ids, slot_ids)
                registry.update("sparse_freed_blocks", len(block_ids) - len(slot_ids))
                logger.info(
                    "request_id: %s, offloaded %d blocks, with %d slots and %d blocks of summaries",
                    printable(request_id),
                    len(block_ids),
                    len(slot_ids),
                    seq.pages_sent,
                )

    def _end_copy(self, seq: _Sequence) -> None:
        seq.stage = _Stage.PINNED if seq.all_pinned else _Stage.RESIDENT
        if not seq.all_pinned:
            seq.copies_at_step = seq.steps + _STEPS_BETWEEN_COPIES
            self._plan.releases.append(seq.number)

    def _end_sequence(self, request_id: str, pages: list[int]) -> None:
        if seq := self._sequences.pop(request_id, None):
            self._plan.ended.append(seq.number)
            self._dirty_pages += pages[: seq.pages_sent]
