"""A preset in the scheduler: which requests are sparse, and which blocks they hold."""

import enum
import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from ucm import _native
from ucm._metrics import registry
from ucm._prefix.messages import printable
from ucm._rate_limit import warn_limited
from ucm._settings.sparse.presets import NEVER, Budget, Settings
from ucm.integration.vllm._patches.extra_blocks import Loans
from ucm.logger import init_logger
from ucm.sparse._messages import Decode, Move, Orders, Parked
from ucm.sparse._model import summary_pages

logger = init_logger(__name__)

_STEPS_BETWEEN_PARKS = 64


class _Stage(enum.Enum):
    RESIDENT = enum.auto()
    PARKING = enum.auto()
    PINNED = enum.auto()
    OFFLOADED = enum.auto()


@dataclass
class _Life:
    number: int
    pages_sent: int = 0
    steps: int = 0
    stage: _Stage = _Stage.RESIDENT
    parks_at_step: int = 0
    answers_due: int = 0
    all_pinned: bool = True


class Planner:
    def __init__(
        self, settings: Settings, model: _native.SparseModel, manager: Any, workers: int
    ) -> None:
        self._settings = settings
        self._model = model
        self._block_tokens: int = model.block_tokens
        self._workers = workers
        self._loans = Loans(manager, self._pages_wanted, self._end_life)
        self._numbers = itertools.count()
        self._prompt_tokens: dict[str, int] = {}
        self._requests: dict[str, Any] = {}  # from their first admission on
        self._lives: dict[str, _Life] = {}
        self._failed: set[str] = set()
        self._orders = Orders()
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

    def take_orders(self, has_pass: bool) -> Orders:
        if len(self._sparse) >= self._settings.least_batch():
            for request, budget in self._sparse:
                self._decode(request, budget)
        # Any other step may come while the engine sleeps, with its KV memory unmapped.
        if has_pass or self._admitted:
            self._orders.pages_to_clear, self._dirty_pages = self._dirty_pages, []
        orders, self._orders = self._orders, Orders()
        self._sparse, self._admitted = [], set()
        return orders

    def note_parks(self, answers: Iterable[Parked]) -> None:
        lives = {life.number: life for life in self._lives.values()}
        for number, is_pinned in answers:
            if life := lives.get(number):
                life.answers_due -= 1
                life.all_pinned &= is_pinned
                if not life.answers_due:
                    self._end_park(life)

    def note_failures(self, request_ids: Iterable[str]) -> None:
        """They stay resident from now on, or a lasting fault would preempt them for ever."""
        self._failed.update(self._prompt_tokens.keys() & request_ids)

    def _budget(self, request: Any) -> Budget | None:
        request_id, tokens = request.request_id, request.num_computed_tokens + 1
        is_decoding = tokens >= request.num_tokens and not request.resumable
        if not is_decoding:
            return None
        budget = self._settings.budget(request.num_prompt_tokens, tokens, self._block_tokens)
        if budget and len(self._loans.pages(request_id)) < summary_pages(self._model, budget.end):
            warn_limited(logger, "a request is dense: the KV cache has no room for its summaries")
            return None
        return budget

    def _pages_wanted(self, request_id: str, tokens: int) -> int:
        """From a prefill's last step on, so that other requests cannot take the room first. Any
        earlier, a resumed request could borrow blocks that its later tokens need, for ever."""
        prompt_tokens = self._prompt_tokens.get(request_id, NEVER)
        request = self._requests.get(request_id)
        if tokens < prompt_tokens or (
            request and (tokens < request.num_tokens or request.resumable)
        ):
            return 0
        tokens = max(tokens, prompt_tokens + 1)
        budget = self._settings.budget(prompt_tokens, tokens, self._block_tokens)
        pages = summary_pages(self._model, budget.end) if budget else 0
        return pages if pages - (-tokens // self._block_tokens) <= self._loans.pool_blocks else 0

    def _decode(self, request: Any, budget: Budget) -> None:
        request_id, position = request.request_id, request.num_computed_tokens
        if request_id not in self._lives:
            # A park comes before the pass, which may yet compute or load a new request's hit.
            parks_at_step = int(request_id in self._admitted)
            self._lives[request_id] = _Life(next(self._numbers), parks_at_step=parks_at_step)
            blocks = position // self._block_tokens + 1
            logger.info(
                "request_id: %s, attending to %d of %d blocks",
                printable(request_id),
                blocks - budget.dropped,
                blocks,
            )
        life, pages = self._lives[request_id], self._loans.pages(request_id)
        block, offset = divmod(position, self._block_tokens)
        (block_id,) = self._loans.block_ids(request_id, block, block + 1)
        slot = block_id * self._block_tokens + offset
        self._orders.decodes.append(
            Decode(life.number, request_id, position + 1, slot, budget, pages[life.pages_sent :])
        )
        life.pages_sent = len(pages)
        registry.note("sparse_blocks", block + 1 - budget.dropped, "attended")
        registry.note("sparse_blocks", budget.dropped, "skipped")
        if self._settings.offload and request_id not in self._failed:
            self._offload(request_id, life, budget)
        life.steps += 1

    def _offload(self, request_id: str, life: _Life, budget: Budget) -> None:
        spares = self._settings.spare_slots(budget.keep)
        if spares >= budget.dropped:
            return
        if life.stage is _Stage.RESIDENT and life.steps >= life.parks_at_step:
            life.stage, life.answers_due, life.all_pinned = _Stage.PARKING, self._workers, True
            self._orders.parks[life.number] = self._loans.block_ids(request_id, *budget[:2])
        elif life.stage is _Stage.PINNED:
            block_ids = self._loans.block_ids(request_id, *budget[:2])
            if slot_ids := self._loans.exchange(request_id, *budget[:2], budget.keep + spares):
                life.stage = _Stage.OFFLOADED
                self._orders.moves[life.number] = Move(block_ids, slot_ids)
                registry.note("sparse_freed_blocks", len(block_ids) - len(slot_ids))
                logger.info(
                    "request_id: %s, offloaded %d blocks, with %d slots and %d blocks of summaries",
                    printable(request_id),
                    len(block_ids),
                    len(slot_ids),
                    life.pages_sent,
                )

    def _end_park(self, life: _Life) -> None:
        life.stage = _Stage.PINNED if life.all_pinned else _Stage.RESIDENT
        if not life.all_pinned:
            life.parks_at_step = life.steps + _STEPS_BETWEEN_PARKS
            self._orders.unparks.append(life.number)

    def _end_life(self, request_id: str, pages: list[int]) -> None:
        if life := self._lives.pop(request_id, None):
            self._orders.ended.append(life.number)
            self._dirty_pages += pages[: life.pages_sent]
