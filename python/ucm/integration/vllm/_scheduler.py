"""Each request's way through lookup, load, run and save. It knows nothing of vLLM."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from ucm._core import Blocks, Layout, Store
from ucm._errors import StoreError
from ucm._rate_limit import warn_limited
from ucm.integration.vllm._groups import Geometry, Group, Kind
from ucm.integration.vllm._messages import Move, Plan, Report, printable
from ucm.integration.vllm._parking import Parking
from ucm.integration.vllm._saves import Saves
from ucm.integration.vllm._search import Hit, Search
from ucm.logger import init_logger

logger = init_logger(__name__)

# While a request waits for room, others may store its prefix.
_LOOKUP_LIFETIME = 1.0
# Stands in a block table for what the engine has dropped, or never had.
NULL_BLOCK = 0

# Gives a request's block table in each group. It is called only when needed, since it copies them.
Tables = Callable[[], Sequence[list[int]]]


class Chain(Protocol):
    def ids(self, tokens: int) -> bytes | None:
        """The ids of the cacheable blocks among the first `tokens`; None until they are known."""


@dataclass
class _Request:
    chain: Chain | None
    prompt_end: int  # where a load of the same prompt would end
    saved: list[int]  # for each group, the leading blocks that are stored, on their way, or gone
    used_at_ns: int = field(default_factory=time.time_ns)

    search: Search | None = None
    search_started: float = 0.0
    hit: Hit | None = None
    tokens: int = 0  # at the latest match, as is the next
    local_tokens: int = 0

    may_load: bool = True
    # Until then the engine counts tokens as computed that are still loading, by us or by others.
    running: bool = False
    save_due: int = 0  # the count of computed tokens at which there is more to save


class Scheduler:
    def __init__(
        self,
        store: Store,
        layouts: Sequence[Layout],
        geometry: Geometry,
        saves: Saves,
        parking: Parking,
        *,
        namespace: bytes,
        lookup_timeout: float,
    ) -> None:
        self.namespace = namespace
        self.saves = saves
        self._parking = parking
        self._store = store
        self._layouts = layouts
        self._geometry = geometry
        self._lookup_timeout = lookup_timeout
        self._requests: dict[str, _Request] = {}
        self._loads: dict[str, list[Move]] = {}
        # Those that drop blocks come first: when room is short, the others can wait.
        self._groups_of_pages = sorted(
            (group for group in geometry.groups if group.kind is not Kind.STATE),
            key=lambda group: group.kind is Kind.FULL,
        )

    def add(self, request_id: str, chain: Chain, prompt_tokens: int) -> None:
        self.forget(request_id)
        saved = [0] * len(self._geometry.groups)
        self._requests[request_id] = _Request(chain, self._geometry.reusable(prompt_tokens), saved)

    def match(self, request_id: str, tokens: int, local_tokens: int) -> int | None:
        """How many tokens can be loaded after those that the engine has; None to be asked again."""
        request = self._requests.get(request_id)
        if request is None:
            return 0
        request.running = False
        request.tokens, request.local_tokens = tokens, local_tokens
        if not request.may_load:
            return 0
        try:
            self._look_up(request)
        except StoreError as error:
            warn_limited(logger, "look up error, counted as a miss: %s", error)
            del self._requests[request_id]
            return 0
        if request.hit is None:
            return None
        claimed = self._geometry.claim(request.hit.tokens, tokens)
        if claimed <= local_tokens:
            return 0
        has_room = self._parking.has_room(self._parking.needs(tokens, claimed))
        return claimed - local_tokens if has_room else None

    def admit(self, request_id: str, load_tokens: int, tables: Tables) -> None:
        """The request has its blocks: to load into, or else to run."""
        request = self._requests.get(request_id)
        if request is None:
            return
        hit, request.hit, request.search, request.search_started = request.hit, None, None, 0.0
        if hit is None:
            return
        request.saved, request.save_due = list(hit.saved), 0
        step = self._geometry.step_tokens
        logger.info(
            "request_id: %s, total_blocks_num: %d, hit hbm: %d, hit external: %d",
            printable(request_id),
            request.tokens // step,
            request.local_tokens // step,
            -(-load_tokens // step),
        )
        if load_tokens:
            claimed = request.local_tokens + load_tokens
            self._parking.park(request_id, self._parking.needs(request.tokens, claimed))
            self._loads[request_id] = self._moves_to_load(request, hit, claimed, tables())

    def advance(self, request_id: str, computed: int, tables: Tables) -> None:
        """Saves what is due once this step is over, when `computed` tokens will have their KV."""
        request = self._requests.get(request_id)
        if request is None:
            return
        request.running = True
        self._parking.leave(request_id)
        if computed < request.save_due:
            return
        sizes = map(self._record_tokens, self._groups_of_pages)
        next_ends = [computed - computed % size + size for size in sizes]
        # The prompt ends a record of its own, so that the same prompt hits in full.
        if computed < request.prompt_end:
            next_ends.append(request.prompt_end)
        elif not self._save(request, request.prompt_end, tables):
            return
        if self._save(request, computed, tables, whole_records=True):
            request.save_due = min(next_ends, default=0)

    def save_rest(self, request_id: str, computed: int, tables: Tables) -> None:
        """For a request that ends: its last whole blocks make a short record."""
        request = self._requests.get(request_id)
        if request and request.running:
            self.advance(request_id, computed, tables)
            self._save(request, self._geometry.align(computed), tables)

    def save_state(self, request_id: str, number: int, block_id: int, tokens: int) -> None:
        """Once this step is over, the block holds a group's recurrent state after `tokens`."""
        request, geometry = self._requests.get(request_id), self._geometry
        group = geometry.groups[number]
        end = tokens // group.block_tokens
        is_state = group.kind is Kind.STATE
        if not request or not is_state or request.saved[number] == end or self.saves.room < 1:
            return
        chain = self._chain(request, tokens)
        if chain is not None and geometry.covered(chain) == tokens:
            self.saves.plan(Move(number, geometry.cut(chain, group, end - 1, end), [block_id]))

    def forget(self, request_id: str) -> None:
        self._requests.pop(request_id, None)
        self._parking.leave(request_id)

    def has_running_requests(self) -> bool:
        return any(request.running for request in self._requests.values())

    def take_plan(self) -> Plan:
        self._parking.end_step()
        loads, self._loads = self._loads, {}
        return Plan(loads, self.saves.take_planned(), self.saves.hold_blocks)

    def note(self, report: Report) -> None:
        for request_id, number, first_bad in report.failed_loads:
            if request := self._requests.get(request_id):
                request.may_load = False  # or one bad record could keep it waiting for ever
                request.saved[number] = min(request.saved[number], first_bad)
                request.save_due = 0
        for number in report.saves:
            self.saves.note_end(number)

    def change_namespace(self, namespace: bytes) -> None:
        """Until they are added again, today's requests load and save nothing more."""
        self.namespace = namespace
        for request in self._requests.values():
            request.chain = request.search = None
            request.hit = request.hit and _bound_to_fail(request.hit)

    def _chain(self, request: _Request, tokens: int) -> Blocks | None:
        try:
            ids = request.chain.ids(tokens) if request.chain else b""
        except StoreError as error:
            warn_limited(logger, "a request is not cached: %s", error)
            ids = b""
        return None if ids is None else Blocks(ids, 0, request.used_at_ns, self.namespace)

    def _record_tokens(self, group: Group) -> int:
        return self._geometry.record_blocks[group.number] * group.block_tokens

    def _look_up(self, request: _Request) -> None:
        """Moves the request's search on. An older answer stands until there is a new one."""
        now = time.monotonic()
        is_stale = request.hit is not None and now > request.search_started + _LOOKUP_LIFETIME
        if request.search is None and (request.hit is None or is_stale):
            request.used_at_ns = time.time_ns()
            chain = self._chain(request, request.tokens)
            request.search_started = request.search_started or now
            if chain is None and now < request.search_started + self._lookup_timeout:
                return
            request.search_started = now
            request.search = Search(
                self._store, self._layouts, self._geometry, chain or Blocks(b""), request.tokens
            )
        if request.search and (
            hit := request.search.poll(give_up=now > request.search_started + self._lookup_timeout)
        ):
            request.hit, request.search = hit, None

    def _moves_to_load(
        self, request: _Request, hit: Hit, claimed: int, tables: Sequence[list[int]]
    ) -> list[Move]:
        geometry = self._geometry
        if claimed != geometry.claim(hit.tokens, request.tokens) and not geometry.keeps_all:
            hit = _bound_to_fail(hit)  # a state is good only at its own place
        moves = []
        for group, table in zip(geometry.groups, tables, strict=True):
            end = -(-claimed // group.block_tokens)
            first = _after_last_null(table, request.local_tokens // group.block_tokens, end)
            if first < end:
                blocks = geometry.cut(hit.chain, group, first, end)
                moves.append(Move(group.number, blocks, table[first:end]))
        return moves

    def _save(
        self, request: _Request, tokens: int, tables: Tables, *, whole_records: bool = False
    ) -> bool:
        """Saves the blocks among the first `tokens`. False if some must wait."""
        geometry = self._geometry

        def end_of(group: Group, tokens: int) -> int:
            odd_tokens = tokens % self._record_tokens(group) if whole_records else 0
            return (tokens - odd_tokens) // group.block_tokens

        due = [
            group
            for group in self._groups_of_pages
            if end_of(group, tokens) > request.saved[group.number]
        ]
        if not due:
            return True
        chain = self._chain(request, tokens)
        if chain is None:
            return False
        if len(chain) < tokens // geometry.id_tokens:  # the rest can never be cached
            tokens, whole_records = geometry.covered(chain), False
        table_of = tables()
        for group in due:
            self._save_group(request, chain, group, end_of(group, tokens), table_of[group.number])
        return all(request.saved[group.number] >= end_of(group, tokens) for group in due)

    def _save_group(
        self, request: _Request, chain: Blocks, group: Group, wanted: int, table: list[int]
    ) -> None:
        saved = request.saved[group.number]
        record_blocks = self._geometry.record_blocks[group.number]
        first = _after_last_null(table, saved - saved % record_blocks, wanted)
        first += -first % record_blocks
        end = min(wanted, first + self.saves.room - self.saves.room % record_blocks)
        if end > max(first, saved):
            for run in self._geometry.useful_runs(group, first, end):
                blocks = self._geometry.cut(chain, group, run.start, run.stop)
                self.saves.plan(Move(group.number, blocks, table[run.start : run.stop]))
        request.saved[group.number] = max(saved, end)


def _bound_to_fail(hit: Hit) -> Hit:
    """An offer cannot be taken back, but the engine recomputes what fails to load."""
    return replace(hit, chain=Blocks(bytes(len(hit.chain.ids))))


def _after_last_null(table: list[int], first: int, end: int) -> int:
    run = table[first:end]
    return first + len(run) - run[::-1].index(NULL_BLOCK) if NULL_BLOCK in run else first
