"""Each request's way through lookup, load, run and save. It knows nothing of vLLM."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from ucm._core import Blocks, Layout, Store, Task, leading_successes
from ucm._errors import StoreError
from ucm.integration.vllm._messages import Move, Plan, Report, printable
from ucm.logger import init_logger

logger = init_logger(__name__)

# A local disk answers well within this, which spares the request a whole step of the engine.
_LOOKUP_PATIENCE = 0.002
# While a request waits for room, others may store its prefix.
_LOOKUP_LIFETIME = 1.0


class Chain(Protocol):
    def ids(self, tokens: int) -> bytes | None:
        """The ids of the cacheable blocks among the first `tokens`; None until they are known."""


class BlockPool(Protocol):
    def hold(self, block_ids: Sequence[int]) -> None: ...

    def release(self, block_ids: Sequence[int]) -> None: ...


@dataclass
class _Request:
    chain: Chain
    prompt_tokens: int
    used_at_ns: int = field(default_factory=time.time_ns)

    lookup: Task | None = None
    lookup_started: float = 0.0
    ids: bytes = b""
    hits: int | None = None  # leading blocks that are stored
    total_blocks: int = 0
    local_blocks: int = 0

    may_load: bool = True
    # Until then the engine counts tokens as computed that are still loading, by us or by others.
    running: bool = False
    saved: int = 0  # leading blocks that are stored or on their way
    save_due: int = 0  # the count of computed tokens at which there is more to save


@dataclass
class _Save:
    request_id: str
    block_ids: list[int]
    workers_left: int


class Scheduler:
    def __init__(
        self,
        store: Store,
        layout: Layout,
        pool: BlockPool,
        *,
        namespace: bytes,
        block_tokens: int,
        workers: int,
        max_held_blocks: int,
        lookup_timeout: float,
    ) -> None:
        self.namespace = namespace
        self._store = store
        self._layout = layout
        self._pool = pool
        self._block_tokens = block_tokens
        self._workers = workers
        self._max_held_blocks = max_held_blocks
        self._lookup_timeout = lookup_timeout
        self._requests: dict[str, _Request] = {}
        self._saves: dict[int, _Save] = {}
        self._saves_started = 0
        self._held_blocks = 0
        self._plan = Plan()

    def add(self, request_id: str, chain: Chain, prompt_tokens: int) -> None:
        self._requests[request_id] = _Request(chain, prompt_tokens)

    def match(self, request_id: str, tokens: int, local_tokens: int) -> int | None:
        """How many tokens can be loaded after those that the engine has; None to be asked again."""
        request = self._requests.get(request_id)
        if request is None:
            return 0
        request.running = False
        request.total_blocks = tokens // self._block_tokens
        request.local_blocks = local_tokens // self._block_tokens
        if not request.may_load:
            return 0
        try:
            self._look_up(request, tokens)
        except StoreError as error:
            logger.warning("look up error, counted as a miss: %s", error)
            del self._requests[request_id]
            return 0
        if request.hits is None:
            return None
        # The engine samples from the last token, so it must compute that one. Where it is
        # a whole block, the load must still end with its record; vLLM then
        # steps back by itself.
        most = tokens - 1 if self._block_tokens > 1 else tokens
        return max(0, min(request.hits * self._block_tokens, most) - local_tokens)

    def admit(self, request_id: str, load_tokens: int, block_ids: Callable[[], list[int]]) -> None:
        """The request has its blocks: to load into, or else to run."""
        request = self._requests.get(request_id)
        if request is None:
            return
        hits, request.hits, request.lookup = request.hits, None, None
        request.lookup_started = 0.0
        if hits is None:
            return
        request.saved, request.save_due = hits, 0
        first = request.local_blocks
        end = first - (-load_tokens // self._block_tokens)
        logger.info(
            "request_id: %s, total_blocks_num: %d, hit hbm: %d, hit external: %d",
            printable(request_id),
            request.total_blocks,
            first,
            end - first,
        )
        if load_tokens:
            blocks = self._blocks(request, request.ids).cut(first, end)
            self._plan.loads[request_id] = Move(blocks, block_ids()[first:end])

    def advance(
        self, request_id: str, computed: int, block_ids: Callable[[str], list[int]]
    ) -> None:
        """Saves what is due once this step is over, when `computed` tokens will have their KV."""
        request = self._requests.get(request_id)
        if request is None:
            return
        request.running = True
        if computed < request.save_due:
            return
        record_tokens = self._block_tokens * self._layout.record_blocks
        # The prompt ends a record of its own, so that the same prompt hits in full.
        prompt_end = request.prompt_tokens - request.prompt_tokens % self._block_tokens
        ends = [prompt_end] if computed >= prompt_end else []
        ends.append(computed - computed % record_tokens)
        if all(self._save(request_id, request, end, block_ids) for end in ends):
            request.save_due = ends[-1] + record_tokens
            if computed < prompt_end:
                request.save_due = min(request.save_due, prompt_end)

    def save_rest(
        self, request_id: str, computed: int, block_ids: Callable[[str], list[int]]
    ) -> None:
        """For a request that ends: its last whole blocks make a short record."""
        request = self._requests.get(request_id)
        if request and request.running:
            self.advance(request_id, computed, block_ids)
            self._save(request_id, request, computed, block_ids)

    def forget(self, request_id: str) -> None:
        self._requests.pop(request_id, None)

    def take_plan(self) -> Plan:
        plan, self._plan = self._plan, Plan()
        return plan

    def note(self, report: Report) -> None:
        for request_id, first_bad in report.failed_loads:
            if request := self._requests.get(request_id):
                request.may_load = False  # or one bad record could keep it waiting for ever
                request.saved, request.save_due = min(request.saved, first_bad), 0
        for number in report.saves:
            save = self._saves[number]
            save.workers_left -= 1
            if save.workers_left == 0:
                del self._saves[number]
                self._held_blocks -= len(save.block_ids)
                self._pool.release(save.block_ids)

    def has_saves(self) -> bool:
        return bool(self._saves)

    def will_free_blocks(self) -> bool:
        return any(save.request_id not in self._requests for save in self._saves.values())

    def change_namespace(self, namespace: bytes) -> None:
        """Requests that hold KV from before are forgotten, so none of it is saved from now on."""
        self.namespace = namespace
        self._requests.clear()

    def _blocks(self, request: _Request, ids: bytes) -> Blocks:
        return Blocks(ids, used_at_ns=request.used_at_ns, namespace=self.namespace)

    def _look_up(self, request: _Request, tokens: int) -> None:
        """Moves the request's lookup on. An older answer stands until there is a new one."""
        now = time.monotonic()
        is_stale = request.hits is not None and now > request.lookup_started + _LOOKUP_LIFETIME
        if request.lookup is None and (request.hits is None or is_stale):
            ids = request.chain.ids(tokens)
            request.lookup_started = request.lookup_started or now
            if ids is None and now < request.lookup_started + self._lookup_timeout:
                return
            request.ids, request.lookup_started = ids or b"", now
            request.used_at_ns = time.time_ns()
            request.lookup = self._store.lookup_prefix(
                self._layout, self._blocks(request, request.ids)
            )
            request.lookup.wait(_LOOKUP_PATIENCE)
        if request.lookup is None:
            return
        if now > request.lookup_started + self._lookup_timeout:
            request.lookup.cancel()  # what it has found so far still counts
        if request.lookup.wait(0):
            request.hits, request.lookup = leading_successes(request.lookup.results()), None

    def _save(
        self, request_id: str, request: _Request, tokens: int, block_ids: Callable[[str], list[int]]
    ) -> bool:
        """Saves the whole blocks among the first `tokens`. False if some must wait."""
        if tokens // self._block_tokens <= request.saved:
            return True
        ids = request.chain.ids(tokens)
        if ids is None:
            return False
        blocks = self._blocks(request, ids)
        record_blocks = self._layout.record_blocks
        first = request.saved - request.saved % record_blocks
        room = self._max_held_blocks - self._held_blocks
        end = min(len(blocks), first + room - room % record_blocks)
        if end > request.saved:
            held = block_ids(request_id)[first:end]
            self._pool.hold(held)
            self._held_blocks += len(held)
            self._saves_started += 1
            self._saves[self._saves_started] = _Save(request_id, held, self._workers)
            self._plan.saves[self._saves_started] = Move(blocks.cut(first, end), held)
            request.saved = end
        return request.saved >= len(blocks)
