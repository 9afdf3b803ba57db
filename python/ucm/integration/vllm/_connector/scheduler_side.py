"""vLLM's requests and steps, translated for `ucm._prefix.scheduler`."""

import math
import secrets
import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import vllm.envs

from ucm._core import Layout, Store
from ucm._inspection.erasure_logs import Erasures, ErasureWatch
from ucm._inspection.lost_hits import leave_note
from ucm._inspection.purges import PurgeWatch
from ucm._native import ID_BYTES
from ucm._prefix.groups import Geometry
from ucm._prefix.messages import Plan, WorkerInfo
from ucm._prefix.scheduler.hand_off import HandOffs
from ucm._prefix.scheduler.load_admission import LoadAdmission
from ucm._prefix.scheduler.load_planner import local_layouts, make_load_planner
from ucm._prefix.scheduler.pins import Pins
from ucm._prefix.scheduler.prefill_speed import MIN_CHUNK_TOKENS
from ucm._prefix.scheduler.saves import Saves
from ucm._prefix.scheduler.scheduler import Scheduler
from ucm._prefix.scheduler.trace import TraceRecorder
from ucm._prefix.scheduler.visits import Visits
from ucm._settings.config import ConnectorConfig
from ucm._settings.store import lossy_codec
from ucm.integration.vllm._connector import kv_events
from ucm.integration.vllm._connector.hidden_hits import HiddenHits
from ucm.integration.vllm._connector.operator_calls import OperatorCalls
from ucm.integration.vllm._connector.retention import Retention
from ucm.integration.vllm._connector.states import States
from ucm.integration.vllm._engine import compat, internals, replicas, transfer_params
from ucm.integration.vllm._identity import namespaces
from ucm.integration.vllm._identity.chains import Chains, RequestChain
from ucm.integration.vllm._identity.description import describe_engine, with_weights
from ucm.integration.vllm._identity.tracker import NamespaceTracker
from ucm.integration.vllm._patches import layerwise_steps, step_ends
from ucm.logger import init_logger

if TYPE_CHECKING:
    from ucm.sparse.base import UcmSparseBase

logger = init_logger(__name__)

# A step waits while those that it leaves in the queue are hashed, so a long queue takes several.
_PREFETCHES_A_STEP = 16
_PREFETCH_TOKENS_A_STEP = 1 << 17
_METRICS_PERIOD = 1.0  # seconds, while the engine computes or loads


class SchedulerSide:
    def __init__(
        self,
        vllm_config: Any,
        manager: Any,
        config: ConnectorConfig,
        geometry: Geometry,
        store: Store,
        workers: Sequence[WorkerInfo],
        methods: Sequence["UcmSparseBase"],
        *,
        hands_off: bool,
    ) -> None:
        """`manager` is vLLM's KVCacheManager, or None inside a wrapper that hides it."""
        self._hands_off = hands_off
        self._config, options = config, config.options
        self._methods = methods
        variant = b"".join(method._kv_variant() for method in methods)
        self._note = describe_engine(vllm_config, config, geometry, workers, variant)
        variant += (lossy_codec(config.store) or "").encode()
        self._vllm_config = vllm_config
        self._manager = manager
        self._geometry = geometry
        self._chains = Chains(vllm_config, options, geometry.id_tokens)
        self._requests: dict[str, Any] = {}
        self._arrivals: dict[str, Any] = {}  # neither admitted nor prefetched yet
        self.loading: set[str] = set()  # those that vLLM holds back until a load ends
        self._metrics_due = math.inf
        self._own_hits = HiddenHits()
        # An engine in its caller's process stops with its last request. Blocks that were still held
        # then would fail a reset or a sleep.
        can_hold = manager is not None and vllm.envs.VLLM_ENABLE_V1_MULTIPROCESSING
        self._held = internals.HeldBlocks(manager.block_pool) if can_hold else None

        self.layouts = [_layout(workers, *each) for each in enumerate(geometry.record_blocks)]
        pool_blocks = vllm_config.cache_config.num_gpu_blocks - 1  # one is the null block
        planner = make_load_planner(
            options, geometry, store, workers, vllm_config.max_concurrent_batches
        )
        pinned_layouts = local_layouts(geometry, workers)
        self.scheduler = Scheduler(
            store,
            self.layouts,
            geometry,
            Saves(self._held, len(workers), max(pool_blocks // 2, 2 * self._blocks_of_a_step())),
            LoadAdmission(
                geometry,
                pool_blocks,
                vllm_config.max_in_flight_tokens,
                vllm_config.num_speculative_tokens,
            ),
            planner,
            HandOffs(geometry, store.tiers, workers, options.hand_off_timeout_ms / 1000),
            Pins(store, planner.cost, pinned_layouts, config.clients, replicas.local_engines()),
            namespace=secrets.token_bytes(ID_BYTES),  # nothing is stored under it
            options=options,
        )
        tokens_a_step = 1 + vllm_config.num_speculative_tokens
        self._visits = Visits(tokens_a_step, may_be_late=self.scheduler.saves_can_wait)
        self._retention = Retention(self.scheduler)
        self._operator_calls = OperatorCalls(self.scheduler, self._chains, store.tiers)
        self._states = States(vllm_config, manager, geometry, self.scheduler)
        self._layerwise = self._wrap_steps(store, workers) if options.use_layerwise else None
        self.events = kv_events.if_wanted(vllm_config, manager, geometry, store, self.layouts)
        self._trace = None
        if options.enable_record_traces:
            self._trace = TraceRecorder(options.trace_directory, options.trace_capacity, geometry)
        self._purged: deque[bytes | None] = deque()  # tenants, or None for all
        self._started_ns = time.time_ns()
        self._erasures = ErasureWatch(config.store, self._on_erasure, at_home=True)
        self._purges = PurgeWatch(config.store, self._on_purge)
        self.tracker = NamespaceTracker(
            vllm_config,
            manager,
            namespaces.engine_namespace(vllm_config, options, workers, variant),
            self._change_namespace,
            hosts=set() if options.weights_id else {each.host for each in workers},
            static_weights=options.static_weights,
        )
        self.tracker.adopt_first()

    def arrive(self, request: Any) -> None:
        """Nothing is done before the next step is planned, which may well admit it."""
        if not self.scheduler.has_running_requests():
            self.tracker.note_pause()
        self._retention.arrive(request)
        if self.scheduler.planner.prefetcher and compat.may_load(request):
            self._arrivals[request.request_id] = request

    def match(self, request: Any, local_tokens: int) -> tuple[int | None, bool]:
        """The tokens to load, and whether the request must wait for them."""
        self.tracker.before_work()
        self._notice_purge()
        request_id = self._add(request)
        self._own_hits.show(request)
        tokens = self.scheduler.match(request_id, request.num_tokens, local_tokens)
        if self._own_hit_is_too_long(request, local_tokens):
            self._own_hits.hide(request)
            return None, False
        if tokens is not None and self._geometry.has_states:
            self._states.ask_for(request, local_tokens + tokens)
        if not self._layerwise:
            return tokens, bool(tokens)
        by_layer = bool(tokens) and self.scheduler.can_load_by_layer(request_id)
        self._layerwise.offered = request_id if by_layer else None
        return tokens, bool(tokens) and not by_layer

    def admit(self, request: Any, tokens: int, tables: Callable[[], Sequence[list[int]]]) -> None:
        request_id = request.request_id
        self._arrivals.pop(request_id, None)
        self._visits.forget(request_id)
        self.tracker.note_admission()
        by_layer = bool(self._layerwise and self._layerwise.offered == request_id)
        self.scheduler.admit(request_id, tokens, tables, by_layer=by_layer)

    def plan(self, step: Any) -> Plan:
        loads = self.scheduler.take_loads()
        by_layer = {request_id: load for request_id, load in loads.items() if load.by_layer}
        if self._layerwise:
            self._layerwise.offered = None
            for request_id, load in by_layer.items():
                (spec,) = load.specs
                request = self._requests[request_id]
                self._layerwise.begin(step, request, spec.blocks.position, spec.block_ids)
        if self.events:
            self.events.notice_reset()
        if step.num_scheduled_tokens:
            self.tracker.before_work()
        if purged := self.scheduler.purged_blocks:
            for tables in compat.appended_blocks(step):
                purged.note_allocated(tables)
        self._notice_purge()
        self._plan_saves(step)
        self._prefetch()
        self._own_hits.end_step()
        saves = self.scheduler.saves
        # A pipeline has empty steps between full ones, and data-parallel ranks wait for each other.
        is_idle = (
            not step.num_scheduled_tokens
            and not self.scheduler.has_running_requests()
            and self._vllm_config.parallel_config.data_parallel_size == 1
        )
        chunks = [] if by_layer else self._prefills(step)
        self.scheduler.planner.steps.begin(chunks, step.total_num_scheduled_tokens)
        plan = Plan(loads, saves.take_planned(), saves.hold_blocks, is_idle)
        plan.takes_metrics = self._takes_metrics(step)
        plan.hosts_to_hash = frozenset(self.tracker.unconfirmed_hosts)
        if plan.saves and self._vllm_config.lora_config:
            running = filter(None, map(self._requests.get, step.num_scheduled_tokens))
            plan.adapter_files = self._chains.adapters.files_of(r.lora_request for r in running)
        return plan

    def end_load(self, request_id: str) -> None:
        self.loading.discard(request_id)
        self.scheduler.planner.forget(request_id)

    def finish(self, request: Any, tables: Sequence[list[int]]) -> dict[str, Any] | None:
        """Gives the `kv_transfer_params` of its answer."""
        request_id = request.request_id
        self._notice_purge()
        certain = self._certain(request, request.num_computed_tokens - request.num_in_flight_tokens)
        if self.events:
            self.events.finish(request, certain)
        if request_id in self._requests and self._held:
            self.scheduler.save_rest(request_id, certain, lambda: tables)
            self._states.save_last(request, certain)
        if self._trace:
            lengths = request.num_prompt_tokens, request.num_tokens - request.num_prompt_tokens
            self._trace.finish(request_id, request.arrival_time, *lengths)
        params = transfer_params.of_request(request)
        ticket, pinned = self.scheduler.ticket(request_id), self._retention.finish(request, params)
        self._forget(request)
        return transfer_params.answer(params, ticket, pinned, hands_off=self._hands_off)

    def will_free_blocks(self) -> bool:
        return bool(self._held and self._held.some_will_be_free())

    def update_metrics(self, is_idle: bool) -> None:
        if is_idle:  # a step would do this
            self.tracker.adopt_first()
        self.scheduler.hit_stats.savings.count(self.scheduler.planner.steps.prefill)

    def close(self) -> None:
        if self._trace:
            self._trace.close()
        self._purges.close()
        self._erasures.close()
        self.scheduler.pins.close()
        if prefetcher := self.scheduler.planner.prefetcher:
            prefetcher.close()
        if self.events:
            self.events.close()

    def _forget(self, request: Any) -> None:
        """The one way out, whether the request ended, failed or was aborted."""
        request_id = request.request_id
        self._requests.pop(request_id, None)
        self._arrivals.pop(request_id, None)
        self._visits.forget(request_id)
        self.loading.discard(request_id)
        self._own_hits.show(request)
        self._states.forget(request_id)
        self.scheduler.forget(request_id)

    def _on_purge(self, used_before_ns: int) -> None:
        """On another thread, because an idle engine runs nothing and the purge waits for pins."""
        self._purged.append(None)
        self.scheduler.pins.release_all(made_before_ns=used_before_ns)

    def _on_erasure(self, erasures: Erasures) -> None:
        """On another thread too."""
        tags = {tag for tag, at in erasures.items() if at >= self._started_ns}
        self._purged.extend(tags)
        self.scheduler.pins.release_if(lambda pin: pin.holder.tag in tags)

    def _notice_purge(self) -> None:
        while self._purged:
            pool_blocks = self._vllm_config.cache_config.num_gpu_blocks
            self.scheduler.note_purge(pool_blocks, self._purged.popleft())

    def _change_namespace(self, identity: namespaces.Identity) -> None:
        is_first = self._purges.namespace is None
        self._purges.namespace = namespace = identity.namespace
        self.scheduler.change_namespace(namespace)
        self.scheduler.hit_stats.is_private = not identity.weights
        self._requests.clear()
        note = with_weights(self._note, identity.weights, self._config.options)
        leave_note(self._config.store, namespace, note, explains=is_first)

    def _add(self, request: Any) -> str:
        request_id: str = request.request_id
        if request_id not in self._requests:
            self._requests[request_id] = request
            chain = RequestChain(self._chains, self.scheduler.namespace, request)
            kv_role, tokens = (
                self._vllm_config.kv_transfer_config.kv_role,
                request.num_prompt_tokens,
            )
            params = transfer_params.of_request(request)
            role = transfer_params.hand_off_role(params, kv_role, tokens)
            if not self._hands_off or (
                role and not role.hands_off and not compat.may_load(request)
            ):
                role = None
            options = transfer_params.request_options(params, hands_off=self._hands_off)
            is_own = isinstance(request, internals.OwnRequest)
            is_short = request.num_tokens < self._config.options.persist_token_threshold
            reason = self.tracker.reason_not_to_cache
            if reason or (is_short and not is_own):
                role, options = None, transfer_params.UNCACHED
            self.scheduler.add(
                request_id,
                chain,
                tokens,
                role,
                options,
                is_own=is_own,
                reason=reason or "opted_out",
            )
            if self.events:
                self.events.add(request_id, chain)
            if self._trace and options.saves and not is_own:
                self._trace.add(request_id, chain)
        return request_id

    def _own_hit_is_too_long(self, request: Any, local_tokens: int) -> bool:
        """For a hand-off: it may start within a window's record, or pass the last state."""
        longest = self.scheduler.longest_hit(request.request_id)
        if longest >= request.num_tokens or not local_tokens or not compat.may_load(request):
            return False
        return internals.own_hit(self._manager, request) > longest

    def _plan_saves(self, step: Any) -> None:
        self._states.save_offered(step, self._requests)
        for request_id in self._visits.of_next_step(step.num_scheduled_tokens):
            if request := self._requests.get(request_id):
                self._advance(request, step)

    def _advance(self, request: Any, step: Any) -> None:
        request_id = request.request_id
        computed = request.num_computed_tokens + step.num_scheduled_tokens[request_id]
        certain = self._certain(request, computed)
        tables = partial(step.kv_connector_block_state.get_block_ids, request_id)
        if self._geometry.has_states:
            self._states.advance(request, computed)
        self.scheduler.advance(request_id, certain, tables)
        if self.events:
            self.events.advance(request, certain)
        if not self._held:  # what is not held cannot be saved after its request's end
            if _is_last_step(request, computed):
                self.scheduler.save_rest(request_id, certain, tables)
        elif certain >= request.num_prompt_tokens:
            self._visits.skip(
                request_id,
                self.scheduler.tokens_to_next_save(request_id, certain) - (computed - certain),
            )

    def _takes_metrics(self, step: Any) -> bool:
        """An engine that can hold blocks can also be kept stepping until they are taken."""
        if not (self._held and (step.num_scheduled_tokens or self.loading)):
            self._metrics_due = math.inf  # so that they delay no first token after a rest
            return True
        now = time.monotonic()
        is_due = now >= self._metrics_due
        if is_due or self._metrics_due == math.inf:
            self._metrics_due = now + _METRICS_PERIOD
        return is_due

    def _prefetch(self) -> None:
        tokens = 0
        for _ in range(min(len(self._arrivals), _PREFETCHES_A_STEP)):
            request = self._arrivals.pop(next(iter(self._arrivals)))
            # A new adapter is first read when its request's turn comes, as the workers do.
            is_known = not request.lora_request or self._chains.adapters.knows(request.lora_request)
            if is_known and not request.num_computed_tokens:  # it may be admitted already
                local_tokens = internals.own_hit(self._manager, request)
                self.scheduler.prefetch(self._add(request), request.num_tokens, local_tokens)
            tokens += request.num_tokens
            if tokens >= _PREFETCH_TOKENS_A_STEP:
                return

    def _prefills(self, step: Any) -> list[range]:
        if step.total_num_scheduled_tokens - len(step.num_scheduled_tokens) < MIN_CHUNK_TOKENS - 1:
            return []
        return [
            range(request.num_computed_tokens, request.num_computed_tokens + tokens)
            for request_id, tokens in step.num_scheduled_tokens.items()
            if tokens >= MIN_CHUNK_TOKENS and (request := self._requests.get(request_id))
        ]

    def _wrap_steps(
        self, store: Store, workers: Sequence[WorkerInfo]
    ) -> layerwise_steps.LayerwiseSteps | None:
        scheduler_class = self._vllm_config.scheduler_config.get_scheduler_cls()
        if not self._geometry.recovers_by_block:
            obstacle = "the model has windows, states or several KV-cache groups"
        elif "Cache" not in store.tiers:
            obstacle = "the store has no Cache"
        elif any(info.loads_take_turns for info in workers):
            obstacle = "on the torch path a whole batch would wait for other requests' loads"
        elif not self._held:  # a step's saves must wait until its loads are known to have worked
            obstacle = "blocks cannot be held in a wrapper or with VLLM_ENABLE_V1_MULTIPROCESSING=0"
        elif not step_ends.wrap(scheduler_class, self._manager):
            obstacle = "UCM does not know how this scheduler could recompute a failed layer"
        else:
            logger.info("Init UCMLayerWiseConnector.")
            return layerwise_steps.LayerwiseSteps(
                self._manager, self._geometry.step_tokens, self.scheduler.planner.forget
            )
        logger.warning("use_layerwise has no effect, and blocks load whole: %s", obstacle)
        return None

    def _blocks_of_a_step(self) -> int:
        tokens: int = self._vllm_config.scheduler_config.max_num_batched_tokens
        tokens += self._geometry.record_tokens
        return sum(tokens // group.block_tokens for group in self._geometry.groups)

    def _certain(self, request: Any, computed: int) -> int:
        """vLLM counts draft tokens as computed until it rejects them, but never lists them. And a
        drafter's KV is final only once the tokens that it looks ahead to are known."""
        if self._layerwise and self._layerwise.is_unconfirmed(request):
            return 0
        for method in self._methods:
            computed = min(computed, method.exact_tokens(request))
        return int(max(0, min(computed, request.num_tokens - self._geometry.lookahead)))


def _layout(workers: Sequence[WorkerInfo], group: int, record_blocks: int) -> Layout:
    """For lookups of what all ranks hold of a group."""
    by_head = {
        part: info.heads_are_runs.get(part, False)
        for info in workers
        for part in info.parts
        if part.group == group
    }
    return Layout((), sorted(by_head), record_blocks, all(by_head.values()))


def _is_last_step(request: Any, computed: int) -> bool:
    return bool(computed + 1 >= request.num_prompt_tokens + request.max_tokens)
