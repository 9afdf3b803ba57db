"""Each request's way through lookup, load, run and save."""

import contextlib
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from ucm._core import Blocks, Layout, Store
from ucm._errors import StoreError
from ucm._prefix.groups import Geometry, Group, Kind
from ucm._prefix.messages import NULL_BLOCK, Load, Report, TransferSpec
from ucm._prefix.scheduler.hand_off import HandOffRole, HandOffs, HandOffSender, HandOffTicket
from ucm._prefix.scheduler.hit_stats import HitStats
from ucm._prefix.scheduler.load_admission import LoadAdmission
from ucm._prefix.scheduler.load_planner import LoadPlanner
from ucm._prefix.scheduler.pins import Pins
from ucm._prefix.scheduler.purged_blocks import PurgedBlocks
from ucm._prefix.scheduler.request import Chain, Request, RequestOptions, State
from ucm._prefix.scheduler.saves import Saves
from ucm._prefix.scheduler.search import Hit, Search
from ucm._rate_limit import warn_limited
from ucm._settings.config import Options
from ucm.logger import init_logger

logger = init_logger(__name__)

# While a request waits for room, others may store its prefix.
_LOOKUP_LIFETIME = 1.0
# A save costs a step nearly as much for one record as for several.
_ANSWER_RECORDS_A_SAVE = 4
# A long prompt is hashed only this far past the engine's own hit, if it is new by then.
_LONG_TOKENS, _HEAD_TOKENS = 16384, 1024
_IS_PURGED = (
    "a request is not saved: vLLM's own cache holds its start from before a purge. Call "
    "reset_prefix_cache, or restart vLLM"
)

# Gives all of a request's block tables. It is called only when needed, since it copies them.
Tables = Callable[[], Sequence[list[int]]]


class Scheduler:
    def __init__(
        self,
        store: Store,
        layouts: Sequence[Layout],
        geometry: Geometry,
        saves: Saves,
        admission: LoadAdmission,
        planner: LoadPlanner,
        hand_offs: HandOffs,
        pins: Pins,
        *,
        namespace: bytes,
        options: Options,
    ) -> None:
        self.namespace = namespace
        self.saves = saves
        self.planner = planner
        self.hand_offs = hand_offs
        self.pins = pins
        self.hit_stats = HitStats(geometry, store)
        # Whether a request's blocks are all still there to be saved at its end.
        self.saves_can_wait = geometry.keeps_all and saves.hold_blocks
        self.purged_blocks: PurgedBlocks | None = None
        self._admission = admission
        self._store = store
        self._layouts = layouts
        self._geometry = geometry
        self._lookup_timeout = options.lookup_timeout_ms / 1000
        self._load_threshold = options.load_tokens_threshold
        self._hit_ratio = options.hit_ratio
        self._loads_by_layer = options.use_layerwise
        self._requests: dict[str, Request] = {}
        self._loads: dict[str, Load] = {}
        # Those that drop blocks come first: when room is short, the others can wait.
        self._groups_of_pages = sorted(
            (group for group in geometry.groups if group.kind is not Kind.STATE),
            key=lambda group: group.kind is Kind.FULL,
        )

    def add(
        self,
        request_id: str,
        chain: Chain,
        prompt_tokens: int,
        role: HandOffRole | None,
        options: RequestOptions,
        *,
        is_own: bool,
        reason: str,
    ) -> None:
        """A request of UCM's own is nobody's prompt, and so neither hits nor misses. The metrics
        give `reason` for the miss of one that may not load."""
        self.forget(request_id)
        saved = [0] * len(self._geometry.groups)
        prompt_end = self._geometry.reusable(prompt_tokens)
        self._requests[request_id] = Request(
            chain, prompt_tokens, prompt_end, saved, options, reason, role, is_own
        )

    def prefetch(self, request_id: str, tokens: int, local_tokens: int) -> None:
        """For a request that must wait. Not if only for its lookup: it would then load at once."""
        request = self._requests.get(request_id)
        if not request or request.search or self._geometry.reusable(tokens) <= local_tokens:
            return
        if request.may_load and (chain := self._chain(request, tokens)):
            search = partial(self._search, chain, tokens)
            self.planner.prefetch(request_id, local_tokens, tokens, search)

    def match(self, request_id: str, tokens: int, local_tokens: int) -> int | None:
        """How many tokens can be loaded after those that the engine has; None to be asked again."""
        request = self._requests.get(request_id)
        if request is None:
            return 0
        self.hit_stats.count_load(request_id)
        if request.has_blocks:  # it was preempted, or its load failed
            request.state = State.LOOKING_UP
        request.tokens, request.local_tokens = tokens, local_tokens
        if not request.may_load:
            self._find_fork(request)
            return 0
        try:
            self._choose_head(request)
            self._look_up(request)
            if request.head and request.hit and request.hit.gap.paged >= request.head:
                request.head, request.hit, request.shared = 0, None, None
                self._look_up(request)
            self._find_fork(request)
            if request.state is State.AWAITING_HAND_OFF:
                return None
            request.chosen = request.hit
            # A decoder is there not to prefill, even where that would be faster.
            if request.hit and request.hit.matched > local_tokens and not request.wait:
                search = partial(self._search, request.hit.chain, tokens)
                waits = self.has_running_requests() and not self._loads_by_layer
                request.chosen = self.planner.choose(
                    request_id, request.hit, local_tokens, search, waits * len(self._requests)
                )
        except StoreError as error:
            warn_limited(logger, "look up error, counted as a miss: %s", error)
            self.forget(request_id)
            return 0
        if request.chosen is None:
            return None
        matched = self._geometry.matched(request.chosen.tokens, tokens)
        is_small = request.chosen.tokens - local_tokens <= self._load_threshold and not request.wait
        if matched <= local_tokens or is_small:
            return 0
        has_room = self._admission.has_room(self._admission.needs(tokens, matched))
        return matched - local_tokens if has_room else None

    def wanted_states(self, request_id: str) -> tuple[int, int]:
        """After a match: the fork and the prompt's end, each 0 unless a state is wanted there."""
        request = self._requests.get(request_id)
        return (request.fork, request.prompt_end) if request and request.options.saves else (0, 0)

    def longest_hit(self, request_id: str) -> int:
        """After a match. A longer hit would leave the engine without blocks to hand off."""
        request = self._requests.get(request_id)
        return request.sender.longest_hit if request and request.sender else sys.maxsize

    def can_load_by_layer(self, request_id: str) -> bool:
        """After a match. A whole batch would wait for the layers, so none may come from a disk."""
        request = self._requests[request_id]
        return bool(
            request.chosen
            and self._geometry.matched(request.chosen.tokens, request.tokens) < request.tokens
            and self.planner.cost.is_in_cache(request.chosen, request.local_tokens)
        )

    def admit(self, request_id: str, load_tokens: int, tables: Tables, *, by_layer: bool) -> None:
        """The request has its blocks: to load into, or else to run."""
        request = self._requests.get(request_id)
        if request is None:
            return
        hit, request.hit, request.search, request.search_started = request.hit, None, None, 0.0
        self._check_for_purged_blocks(request, hit, tables)
        if not request.has_blocks:
            request.state = State.LOADING
        offered = (
            self._geometry.matched(request.chosen.tokens, request.tokens) if request.chosen else 0
        )
        if self._hit_ratio < 1:
            offered = request.tokens  # nobody asked why the rest would miss
        chosen, request.chosen = request.chosen if load_tokens else None, None
        wait, request.wait = request.wait, None
        is_counted, request.is_counted = request.is_counted, True
        if hit is None:  # it may not load, so nobody made a lookup or waited for it
            if not is_counted:
                reason = request.reason_not_to_load
                self.hit_stats.note_no_lookup(
                    request_id, request.tokens, request.local_tokens, reason
                )
            return
        if wait:
            wait.log(request_id)
        request.saved, request.save_due = list(hit.saved), 0
        step = self._geometry.step_tokens
        self.hit_stats.log_lookup(request_id, request.tokens, request.local_tokens, load_tokens)
        if not is_counted:
            loaded = range(request.local_tokens, request.local_tokens + load_tokens)
            shared = request.shared or 0
            hit.gap.is_all_new = bool(request.head)
            self.hit_stats.note(
                request_id, request.tokens, loaded, hit, offered, shared, by_layer=by_layer
            )
        deadlines = self.planner.admit(request_id, hit, chosen, request.local_tokens)
        if chosen:
            matched = request.local_tokens + load_tokens
            self._admission.add(request_id, self._admission.needs(request.tokens, matched))
            specs = self._specs_to_load(request, chosen, matched, tables())
            self._loads[request_id] = Load(
                specs, None if wait else deadlines, by_layer, matched % step != 0
            )

    def advance(self, request_id: str, computed: int, tables: Tables) -> None:
        """Saves what is due once this step is over, when `computed` tokens will have their KV."""
        request = self._requests.get(request_id)
        if request is None:
            return
        if request.head and request.state is State.RUNNING:  # the device is busy with the head
            self._note_whole_prompt(request)
        request.state = State.RUNNING
        self.hit_stats.note_step(request_id)
        self._admission.remove(request_id)
        if not request.options.saves:
            return
        if request.sender:
            self._hand_off(request, request.sender, computed, tables)
        if 0 < request.fork <= computed:
            self._save_fork(request, tables)
        if computed < request.save_due or (request.head and self.saves_can_wait):
            return
        is_answering = self.saves_can_wait and computed >= request.prompt_end
        records = _ANSWER_RECORDS_A_SAVE if is_answering else 1
        sizes = (records * self._record_tokens(group) for group in self._groups_of_pages)
        next_ends = [computed - computed % size + size for size in sizes]
        # The prompt ends a record of its own, so that the same prompt hits in full.
        if computed < request.prompt_end:
            next_ends.append(request.prompt_end)
        elif request.save_due <= request.prompt_end and not self._save(
            request, request.prompt_end, tables
        ):
            return
        if self._save(request, computed, tables, whole_records=True):
            request.save_due = min(next_ends, default=0)

    def tokens_to_next_save(self, request_id: str, computed: int) -> int:
        """After an advance. It needs no other before those, unless it is admitted again."""
        request = self._requests.get(request_id)
        if not request or computed < request.tokens or request.sender or request.head:
            return 0
        if not request.options.saves:
            return self._geometry.record_tokens
        return 0 if request.fork else request.save_due - computed

    def save_rest(self, request_id: str, computed: int, tables: Tables) -> None:
        """For a request that ends: its last whole blocks make a short record."""
        request = self._requests.get(request_id)
        if request and request.state is State.RUNNING and request.options.saves:
            self.advance(request_id, computed, tables)
            end = self._geometry.align(computed)
            self._save(request, end, tables)
            if end > request.prompt_end and (chain := self._chain(request, end)):
                request.fork = self._shared_tokens(chain, adds=True)  # answers can start alike too
                if request.prompt_end < request.fork < end:
                    self._save_fork(request, tables)

    def save_state(self, request_id: str, number: int, block_id: int, tokens: int) -> None:
        """Once this step is over, the block holds a group's recurrent state after `tokens`."""
        request, geometry = self._requests.get(request_id), self._geometry
        group = geometry.groups[number]
        end = tokens // group.block_tokens
        if not request or group.kind is not Kind.STATE or not request.options.saves:
            return
        chain = self._chain(request, tokens)
        if chain is None or geometry.covered(chain) != tokens:
            return
        spec = TransferSpec(number, geometry.cut(chain, group, end - 1, end), [block_id])
        if request.sender and request.sender.takes_state(tokens):
            if request.sender.note_state(group, tokens):
                self.saves.plan(_handed_off(spec))
        elif request.saved[number] != end and self.saves.room:
            request.saved[number] = end
            self.saves.plan(spec)

    def wants_first_state(self, request_id: str, tokens: int) -> bool:
        """Before a step that starts at `tokens`: whether the state there is yet to be saved."""
        request = self._requests.get(request_id)
        if request and request.state is not State.RUNNING and 0 < tokens == request.fork:
            return True
        return bool(request and request.sender and request.sender.takes_state(tokens))

    def ticket(self, request_id: str) -> HandOffTicket | None:
        """For a request that ends: what is on its way to a decoder."""
        request = self._requests.get(request_id)
        return self.hand_offs.ticket(request.sender) if request and request.sender else None

    def pin(self, request_id: str) -> int:
        """For a request that ends. Gives the tokens that are being pinned."""
        request = self._requests.get(request_id)
        if not request or request.options.pin_seconds is None or request.state is not State.RUNNING:
            return 0
        chain = self._chain(request, request.prompt_end)
        if not chain or self._geometry.covered(chain) != request.prompt_end:
            return 0
        matched = self._geometry.matched(request.prompt_end, request.prompt_tokens)
        prompt = Hit(chain, request.prompt_end, matched, [], [])
        return self.pins.add(prompt, request.options.pin_seconds, self.saves.mark())

    def forget(self, request_id: str) -> None:
        """The one way out, from any state."""
        request = self._requests.pop(request_id, None)
        if request and request.state is State.RUNNING:
            self.hit_stats.count_load(request_id)
        else:
            self.hit_stats.abandon(request_id)
        self._admission.remove(request_id)
        self.planner.forget(request_id)

    def has_running_requests(self) -> bool:
        return any(request.state is State.RUNNING for request in self._requests.values())

    def take_loads(self) -> dict[str, Load]:
        """Once for each step."""
        self._admission.end_step()
        self.pins.maintain()
        loads, self._loads = self._loads, {}
        return loads

    def note(self, report: Report) -> None:
        for failure in report.failed_loads:
            self.hit_stats.note_failure(failure)
            request_id, number, first_bad = failure
            if request := self._requests.get(request_id):
                request.has_failed_to_load = True
                request.saved[number] = min(request.saved[number], first_bad)
                request.save_due = 0
        for number in report.saves:
            self.saves.note_end(number)
        for succeeded in report.hand_offs:
            self.hand_offs.note_end(succeeded=succeeded)
        self.planner.note(report)
        self.pins.maintain()

    def change_namespace(self, namespace: bytes) -> None:
        """Until they are added again, today's requests load and save nothing more."""
        self.namespace = namespace
        self.pins.release_all()
        for request_id, request in self._requests.items():
            request.chain = request.search = request.sender = request.wait = None
            if request.state is State.AWAITING_HAND_OFF:
                request.state = State.LOOKING_UP
            request.hit = request.hit and _bound_to_fail(request.hit)
            request.chosen = request.chosen and _bound_to_fail(request.chosen)
            self.planner.forget(request_id)

    def note_purge(self, pool_blocks: int, tenant: bytes | None) -> None:
        """Of one tenant, or of all."""
        self.purged_blocks = self.purged_blocks or PurgedBlocks(self._geometry, pool_blocks)
        self.purged_blocks.note_purge(tenant)
        for request in self._requests.values():
            if tenant not in (None, request.tenant):
                continue
            request.hit = request.search = None
            if request.has_blocks:
                request.stop_saving()

    def _check_for_purged_blocks(self, request: Request, hit: Hit | None, tables: Tables) -> None:
        """At an admission. A request has a second one after its load."""
        if not self.purged_blocks or (request.has_blocks and not request.options.saves):
            return
        old_tokens = self.purged_blocks.admit(tables(), request.local_tokens, request.tenant)
        stored_tokens = max(hit.tokens, hit.gap.paged) if hit else 0
        if old_tokens > stored_tokens and request.options.saves and not request.has_blocks:
            request.stop_saving()  # what follows those blocks could not hit without them
            warn_limited(logger, _IS_PURGED)

    def _chain(self, request: Request, tokens: int) -> Blocks | None:
        try:
            ids = request.chain.ids(tokens) if request.chain else b""
        except StoreError as error:
            warn_limited(logger, "a request is not cached: %s", error)
            ids = b""
        if ids is None:
            return None
        return Blocks(ids, 0, request.used_at_ns, self.namespace, tenant=request.tenant)

    def _record_tokens(self, group: Group) -> int:
        return self._geometry.record_blocks[group.number] * group.block_tokens

    def _search(
        self, chain: Blocks, tokens: int, max_tokens: int, earlier: Hit | None = None
    ) -> Search:
        return Search(
            self._store, self._layouts, self._geometry, chain, tokens, max_tokens, earlier
        )

    def _choose_head(self, request: Request) -> None:
        """Before a request's first lookup. Nothing can hit after a record that misses, so the rest
        of a new prompt need not hold up its first step."""
        if request.search_started or request.shared is not None or request.hand_off_role:
            return
        head = request.local_tokens + _HEAD_TOKENS
        head += -head % self._geometry.record_tokens
        if self._geometry.has_full and request.tokens - head >= _LONG_TOKENS:
            chain = self._chain(request, head)
            is_plain = request.chain and request.chain.cacheable_tokens >= request.tokens
            if chain and is_plain and self._shared_tokens(chain, adds=False) < head:
                request.head = head

    def _note_whole_prompt(self, request: Request) -> None:
        """For forks and eviction, which learn of a prompt from its lookup."""
        request.head = 0
        if chain := self._chain(request, request.tokens):
            self._shared_tokens(chain, adds=request.options.saves)
            with contextlib.suppress(StoreError):  # its saves will warn of the same
                self._search(chain, request.tokens, request.tokens).poll(give_up=True)

    def _look_up(self, request: Request) -> None:
        """Moves the request's search on. An older answer stands until there is a new one."""
        now = time.monotonic()
        is_waiting = request.state is State.AWAITING_HAND_OFF
        lifetime = request.wait.pause if request.wait and is_waiting else _LOOKUP_LIFETIME
        if request.search is None and (not request.hit or now > request.search_started + lifetime):
            chain = self._chain(request, request.head or request.tokens)
            request.search_started = request.search_started or now
            if chain is None and now < request.search_started + self._lookup_timeout:
                return
            request.search_started = now
            chain = chain or Blocks(b"", namespace=self.namespace)
            if role := request.hand_off_role:
                request.hand_off_role = None
                request.sender = self.hand_offs.sender(role, chain)
                request.wait = self.hand_offs.wait(role, chain)
                request.state = State.AWAITING_HAND_OFF if request.wait else State.LOOKING_UP
            most = request.sender.longest_hit if request.sender else request.tokens
            most = min(most, self._geometry.align(int(self._hit_ratio * request.tokens)))
            request.search = self._search(
                chain, request.tokens, most, request.hit if is_waiting else None
            )
        if request.search and (
            hit := request.search.poll(give_up=now > request.search_started + self._lookup_timeout)
        ):
            request.hit, request.search = hit, None
            wait = request.wait if request.state is State.AWAITING_HAND_OFF else None
            if wait and wait.ends(hit, request.local_tokens, request.search_started):
                request.state = State.LOOKING_UP

    def _shared_tokens(self, chain: Blocks, *, adds: bool) -> int:
        """With any earlier request. A request that is not stored leaves no trace of its own."""
        size = self._geometry.id_tokens
        stride = self._geometry.step_tokens // size
        return self._store.shared_blocks(chain, stride, adds=adds) * size

    def _find_fork(self, request: Request) -> None:
        if not (request.options.loads or request.options.saves):
            return
        tokens = request.head or request.tokens
        if request.shared is None and (chain := self._chain(request, tokens)) is not None:
            request.shared = self._shared_tokens(chain, adds=request.options.saves)
        stored, paged = (request.hit.tokens, request.hit.gap.paged) if request.hit else (0, 0)
        fork = min(max(request.shared or 0, request.local_tokens, paged), request.prompt_end)
        request.fork = fork if fork > stored else 0

    def _specs_to_load(
        self, request: Request, hit: Hit, matched: int, tables: Sequence[list[int]]
    ) -> list[TransferSpec]:
        geometry = self._geometry
        if matched != geometry.matched(hit.tokens, request.tokens) and not geometry.keeps_all:
            hit = _bound_to_fail(hit)  # a state is good only at its own place
        specs = []
        for group in geometry.groups:
            table, end = tables[group.table], -(-matched // group.block_tokens)
            first = _after_last_null(table, request.local_tokens // group.block_tokens, end)
            if first < end:
                blocks = geometry.cut(hit.chain, group, first, end)
                specs.append(TransferSpec(group.number, blocks, table[first:end]))
        return specs

    def _hand_off(
        self, request: Request, sender: HandOffSender, computed: int, tables: Tables
    ) -> None:
        """Whatever a tier has already, and however many blocks are held."""
        due = [(group, sender.take(group, computed)) for group in self._groups_of_pages]
        if not any(run for _, run in due):
            return
        chain, table_of = sender.chain, tables()
        for group, run in due:
            if not run:
                continue
            table = table_of[group.table]
            if NULL_BLOCK in table[run.start : run.stop]:
                request.sender = None  # so no ticket is given
                return
            blocks = self._geometry.cut(chain, group, run.start, run.stop)
            self._save_group(request, chain, group, run.start, table)  # those before the window
            spec = TransferSpec(group.number, blocks, table[run.start : run.stop])
            self.saves.plan(_handed_off(spec))
            request.saved[group.number] = max(request.saved[group.number], run.stop)

    def _save_fork(self, request: Request, tables: Tables) -> None:
        """Ends a short record there, beside the whole one that goes on with the request."""
        chain, table_of, specs = self._chain(request, request.fork), tables(), []
        if chain is None:
            return
        if request.fork != request.prompt_end and self._geometry.covered(chain) == request.fork:
            for group in self._groups_of_pages:
                end = request.fork // group.block_tokens
                first = end - end % self._geometry.record_blocks[group.number]
                block_ids = table_of[group.table][first:end]
                if block_ids and NULL_BLOCK not in block_ids:
                    blocks = self._geometry.cut(chain, group, first, end)
                    specs.append(TransferSpec(group.number, blocks, block_ids))
        if sum(len(spec.block_ids) for spec in specs) <= self.saves.room:
            request.fork = 0
            for spec in specs:
                self.saves.plan(spec)

    def _save(
        self, request: Request, tokens: int, tables: Tables, *, whole_records: bool = False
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
            self._save_group(request, chain, group, end_of(group, tokens), table_of[group.table])
        return all(request.saved[group.number] >= end_of(group, tokens) for group in due)

    def _save_group(
        self, request: Request, chain: Blocks, group: Group, wanted: int, table: list[int]
    ) -> None:
        saved = request.saved[group.number]
        record_blocks = self._geometry.record_blocks[group.number]
        first = _after_last_null(table, saved - saved % record_blocks, wanted)
        first += -first % record_blocks
        end = min(wanted, first + self.saves.room - self.saves.room % record_blocks)
        if end > max(first, saved):
            for run in self._geometry.useful_runs(group, first, end):
                blocks = self._geometry.cut(chain, group, run.start, run.stop)
                self.saves.plan(TransferSpec(group.number, blocks, table[run.start : run.stop]))
        request.saved[group.number] = max(saved, end)


def _handed_off(spec: TransferSpec) -> TransferSpec:
    return replace(spec, blocks=replace(spec.blocks, hand_off=True))


def _bound_to_fail(hit: Hit) -> Hit:
    """An offer cannot be taken back, but the engine recomputes what fails to load."""
    return replace(hit, chain=Blocks(bytes(len(hit.chain.ids))))


def _after_last_null(table: list[int], first: int, end: int) -> int:
    run = table[first:end]
    return first + len(run) - run[::-1].index(NULL_BLOCK) if NULL_BLOCK in run else first
