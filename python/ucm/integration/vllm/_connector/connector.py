"""vLLM's KV connector API, passed on to `scheduler_side` and `ucm._prefix.worker`."""

import os
import socket
from collections import Counter
from collections.abc import Collection, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorRole,
    KVConnectorTransferResults,
    KVConnectorWorkerMetadata,
    SupportsHMA,
)
from vllm.distributed.parallel_state import is_local_first_rank

from ucm import _ids, _vllm_versions
from ucm._core import Part, Settings, Store
from ucm._errors import BadInputError, StoreError
from ucm._inspection.upkeep import Upkeep
from ucm._metrics import registry
from ucm._prefix.messages import Plan, Report, WorkerInfo
from ucm._prefix.worker.worker import Worker
from ucm._rate_limit import warn_limited
from ucm._settings.config import config_of, read_config
from ucm._settings.store import log_unneeded, lossy_codec, without_cache
from ucm._transfer.choice import open_path
from ucm._transfer.pages import KVCaches
from ucm.integration.vllm._connector import connector_stats
from ucm.integration.vllm._connector.scheduler_side import SchedulerSide
from ucm.integration.vllm._connector.sparse_methods import SparseMethods
from ucm.integration.vllm._engine import checks, compat, internals, kv_config
from ucm.integration.vllm._engine.start_up import stopping_start_up
from ucm.integration.vllm._identity import model_digest, namespaces
from ucm.integration.vllm._patches import batch_slots, multi_connector, weight_calls
from ucm.logger import _without_secrets, init_logger
from ucm.store._views.view import View
from ucm.store.pipeline.connector import UcmPipelineStore

logger = init_logger(__name__)

# vLLM's names for the tiers. It has none for a remote store.
_HIT_SOURCES = {"Cache": "host", "Posix": "disk", "NFS": "disk", "DS3FS": "disk"}


@dataclass
class _Handshake(KVConnectorHandshakeMetadata):
    info: WorkerInfo


@dataclass
class _StepMetadata(KVConnectorMetadata):
    plan: Plan


@dataclass
class _WorkerMetadata(KVConnectorWorkerMetadata):
    reports: list[Report]

    def aggregate(self, other: Any) -> "_WorkerMetadata":
        return _WorkerMetadata(self.reports + other.reports)


def _with_room_to_copy(settings: Settings) -> Settings:
    """vLLM's CPU worker binds its thread to one core, and our threads would inherit that."""
    if len(os.sched_getaffinity(0)) > 1 or "cpu_affinity_cores" in dict(settings):
        return settings
    try:
        cores = os.sched_getaffinity(os.getppid())
    except OSError:
        return settings
    return [*settings, ("cpu_affinity_cores", ",".join(map(str, cores)))]


class UCMDirectConnector(KVConnectorBase_V1, SupportsHMA):
    """A persistent prefix cache. Whole blocks are loaded and saved beside the engine's steps."""

    _use_layerwise: ClassVar[bool | None] = False  # None follows the setting

    @stopping_start_up()
    def __init__(
        self, vllm_config: Any, role: KVConnectorRole, kv_cache_config: Any = None
    ) -> None:
        _vllm_versions.check_version(compat.minor_version())
        super().__init__(vllm_config, role, kv_cache_config)
        is_scheduler = role == KVConnectorRole.SCHEDULER
        self._config = config_of(vllm_config)
        if self._use_layerwise is not None:
            chosen = {"use_layerwise": self._use_layerwise}
            options = self._config.options.model_copy(update=chosen)
            self._config = replace(self._config, options=options)
        checks.check_supported(vllm_config, kv_cache_config)
        options = self._config.options
        self._geometry = kv_config.geometry(vllm_config, kv_cache_config, options.chunk_tokens)
        checks.check_states(vllm_config, self._geometry)
        self._methods = SparseMethods(vllm_config, self._config, self._geometry, is_scheduler)
        multi_connector.wrap()
        self._is_lossy = lossy_codec(self._config.store) is not None
        if is_scheduler and not options.static_weights:
            weight_calls.prepare()
        self._hands_off = True
        self._must_wait = False  # the request that was matched last
        # vLLM's default fails the request instead.
        self._kv_transfer_config.kv_load_failure_policy = "recompute"
        self.launch_config = self._config.given
        self.kv_caches: KVCaches = {}
        self.store: UcmPipelineStore | None = None
        self._parts: dict[Part, bool] = {}
        self._handshake: _Handshake | None = None
        self._worker: Worker | None = None
        self._upkeep: Upkeep | None = None
        self._host = socket.gethostname()
        self._hosts_to_hash = frozenset[str]()
        self._digest: Future[bytes] | None = None
        self._side: SchedulerSide | None = None  # until the workers' handshake, all is a miss
        self._stats = connector_stats.Source(vllm_config, self._config, is_scheduler)
        self._takes_metrics = True  # in the latest step
        if is_scheduler:
            self._log_settings()

    @classmethod
    @stopping_start_up()
    def get_required_kvcache_layout(cls, vllm_config: Any) -> str | None:
        # The earliest call that sees the settings, and it comes once rather than on every rank.
        config = config_of(vllm_config)
        Store([*without_cache(config.store), ("device", "none")]).close()
        model_digest.start_hashing(vllm_config, config.options)  # the workers have just read them
        return None if vllm_config.model_config.use_mla else "LBHNC"  # a head is one run of bytes

    @classmethod
    def requires_piecewise_for_cudagraph(cls, extra_config: dict[str, Any]) -> bool:
        """A graph that holds attention is replayed without a sparse method's hooks."""
        with stopping_start_up():
            return read_config(extra_config).sparse is not None

    @classmethod
    @stopping_start_up()
    def only_restores_canonical_kv(cls, kv_transfer_config: Any) -> bool:
        """A load gives whole pages as vLLM wrote them, or zeros, but for these features."""
        config = read_config(kv_transfer_config.kv_connector_extra_config)
        return not (config.sparse or config.blend or lossy_codec(config.store))

    @classmethod
    def requests_sliding_window_replay(cls, kv_transfer_config: Any) -> bool:
        """DeepSeek-V4 would rebuild its windows only approximately, so they are stored."""
        return False

    @classmethod
    def supports_sleep_mode(cls, kv_transfer_config: Any) -> bool:
        """The pages keep their addresses, and no device knows of them between transfers."""
        return True

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> connector_stats.Stats:
        return connector_stats.Stats(data or {})

    @classmethod
    @stopping_start_up()
    def build_prom_metrics(
        cls, vllm_config: Any, *more: Any, **options: Any
    ) -> connector_stats.Sink:
        return connector_stats.Sink(vllm_config, *more, **options)

    def get_kv_connector_stats(self) -> connector_stats.Stats | None:
        return self._stats.take() if self._takes_metrics else None

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    @property
    def has_unordered_loads(self) -> bool:
        """In any role. Loads follow the model's stream, and a drafter may have another."""
        return True

    @property
    def supports_transfer_polling(self) -> bool:
        """A report may then come with an earlier step's output, which a sparse method's may not."""
        return not self._methods.all

    @property
    def supports_load_range(self) -> bool:
        """A load must end where a record does, and another connector's hit may end anywhere."""
        return False

    def generate_hash(
        self, block_size: int, token_ids: Sequence[int], parent_block_hash_value: bytes
    ) -> list[bytes]:
        """The ids of the whole blocks in `token_ids`, chained from a parent id."""
        hash_name = self._config.options.hash
        return _ids.split_ids(
            _ids.block_ids(parent_block_hash_value, token_ids, block_size, hash_name=hash_name)
        )

    def shutdown(self) -> None:
        self._stats.close()
        self._methods.close()
        if self._upkeep:
            self._upkeep.close()
        if self._side:
            self._side.close()
        if self._worker:
            self._worker.close()
        elif self.store:
            self.store.close()

    def _log_settings(self) -> None:
        if self._config.file:
            logger.info("Loaded UCM config from %s", self._config.file)
        logger.info("Using UCM with config: %s", _without_secrets(self._config.given))
        log_unneeded(self._config.unneeded)
        for warning in self._config.warnings:
            logger.warning("%s", warning)
        if (version := compat.minor_version()) not in _vllm_versions.TESTED_VERSIONS:
            logger.warning("UCM is tested on vLLM %s, not on %s", _vllm_versions.RANGE, version)

    # The scheduler's side.

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[tuple[int, int], Any]) -> None:
        self._take_handshakes(metadata.values())

    def set_xfer_handshake_metadata(self, metadata: dict[int, Any]) -> None:
        self._take_handshakes(metadata.values())

    def _leave_hand_offs_to(self, connector: str) -> None:
        logger.info("%s moves KV from prefill to decode, so UCM only caches", connector)
        self._hands_off = False

    @stopping_start_up()
    def _join_other_connectors(self) -> None:
        if self._is_lossy:
            raise BadInputError(
                "compression is lossy, and another connector would share that KV with engines "
                "that expect it exact: use UCM alone, or set compression to lossless"
            )

    @stopping_start_up()
    def _take_handshakes(self, handshakes: Collection[Any]) -> None:
        if self._side:  # they come again after a sleep
            return
        if not all(isinstance(handshake, _Handshake) for handshake in handshakes):
            raise StoreError(
                "vLLM gave UCM another connector's handshake: use UCM alone, or in vLLM's own "
                "MultiConnector"
            )
        if self._kv_cache_manager is None:
            checks.check_wrapped(self._geometry)
        store = Store([*self._config.store, ("device", "none")])
        self._side = SchedulerSide(
            self._vllm_config,
            self._kv_cache_manager,
            self._config,
            self._geometry,
            store,
            [handshake.info for handshake in handshakes],
            self._methods.all,
            hands_off=self._hands_off,
        )
        self._stats.before_taking = self._side.update_metrics
        self._methods.bind_scheduler(self._kv_cache_manager, self._side, store)
        batch_slots.reserve_for(self._side.loading, self._vllm_config, self._kv_cache_manager)
        view = View(store, self._side.layouts[0], "none")
        self.store = UcmPipelineStore._over(view, self.launch_config)

    def on_new_request(self, request: Any) -> None:
        if self._side:
            self._side.arrive(request)
        else:
            registry.update("missed_tokens", request.num_prompt_tokens, "unusable")
        self._methods.arrive(request)

    def may_load_async(self, request: Any) -> bool:
        return True

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        if not self._side:
            warn_limited(logger, "nothing is cached: the workers' handshake has not reached UCM")
            return 0, False
        tokens, must_wait = self._side.match(request, num_computed_tokens)
        if tokens is None or self._side.tracker.reason_not_to_cache:
            return tokens, False
        blended = self._methods.match(request, num_computed_tokens, num_computed_tokens + tokens)
        self._must_wait = must_wait if blended == 0 else blended is not None
        return tokens if blended == 0 else blended, self._must_wait

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        if self._side:
            if num_external_tokens and self._must_wait:
                self._side.loading.add(request.request_id)
            is_blend = self._methods.admit(request, blocks, num_external_tokens)
            self._side.admit(request, 0 if is_blend else num_external_tokens, blocks.get_block_ids)

    def get_external_cache_hit_sources(
        self, request: Any, num_external_tokens: int
    ) -> dict[Any, int]:
        hit_stats = self._side and self._side.scheduler.hit_stats
        by_tier = hit_stats.loading_by_tier(request.request_id) if hit_stats else {}
        sources: Counter[str] = Counter()
        for tier, tokens in (by_tier or {"": num_external_tokens}).items():
            sources[_HIT_SOURCES.get(tier, "external_unspecified")] += tokens
        return {compat.cache_hit_source(name): count for name, count in sources.items() if count}

    def build_connector_meta(self, scheduler_output: Any) -> KVConnectorMetadata:
        if not self._side:
            return _StepMetadata(Plan())
        # First, so that no save is planned from a block that a sparse method takes away.
        sparse, blend = self._methods.plan(scheduler_output)
        plan = self._side.plan(scheduler_output)
        plan.sparse, plan.blend = sparse, blend
        self._takes_metrics = plan.takes_metrics
        return _StepMetadata(plan)

    def update_connector_output(self, connector_output: Any) -> None:
        if not self._side:
            return
        if metadata := connector_output.kv_connector_worker_meta:
            for report in metadata.reports:
                self._side.scheduler.note(report)
                self._side.tracker.note_digests(report.weights_digests)
            self._methods.note(metadata.reports)
        for request_id in connector_output.finished_recving or ():
            self._side.end_load(request_id)

    def request_finished(
        self, request: Any, block_ids: list[int]
    ) -> tuple[bool, dict[str, Any] | None]:
        return self.request_finished_all_groups(request, (block_ids,))

    def request_finished_all_groups(
        self, request: Any, block_ids: tuple[list[int], ...]
    ) -> tuple[bool, dict[str, Any] | None]:
        if not self._side:
            return False, None
        params = self._side.finish(request, block_ids)
        self._methods.finish(request.request_id)
        return False, params

    def has_pending_push_work(self) -> bool:
        """vLLM takes events and metrics only in a step, and an engine with no work makes none."""
        side = self._side
        if not self._takes_metrics or (side and side.events and side.events.are_coming()):
            return True
        return bool(side and side.scheduler.saves.are_under_way())

    def take_events(self) -> list[Any]:
        """vLLM calls this for each step's output, even one that has nothing from a connector."""
        if self._side:
            self._side.scheduler.planner.steps.end()
        return self._side.events.take() if self._side and self._side.events else []

    def has_pending_block_frees(self) -> bool:
        return bool(self._side and self._side.will_free_blocks())

    def reset_cache(self) -> bool:
        """What is stored stays right for as long as the weights stay the same."""
        if self._side:
            self._side.tracker.note_connector_reset()
        return True

    # A worker's side.

    @stopping_start_up()
    def register_kv_caches(self, kv_caches: KVCaches) -> None:
        self.kv_caches = kv_caches
        config = self._kv_cache_config
        self._parts = kv_config.parts_of_rank(self._vllm_config, config)
        checks.check_layers(self._vllm_config.compilation_config.static_forward_context)
        caches = kv_config.caches_by_group(kv_caches, config)
        shares = {
            part.group: kv_config.share(
                caches[part.group],
                self._vllm_config,
                config,
                part,
                self._geometry.record_blocks[part.group],
            )
            for part in self._parts
        }
        if not shares:
            raise StoreError("a pipeline stage has no KV cache: use fewer stages")
        if self._upkeep:
            self._upkeep.close()
        self._upkeep = Upkeep(self._config)
        path = open_path(
            list(shares.values()),
            _with_room_to_copy(self._config.store),
            torch_only=self._config.options.transfer_path == "torch",
        )
        if is_local_first_rank():
            self._upkeep.start()
        else:
            self._upkeep.close()
        if self._is_lossy and not any(each.layout.can_be_quantised() for each in shares.values()):
            logger.warning("compression is lossy, but only bf16 and fp16 attention KV is quantised")
        to_save = {part.group for part, is_first in self._parts.items() if is_first}
        options = self._config.options
        self._worker = Worker(
            path,
            shares,
            to_save,
            by_layer=options.use_layerwise and self._geometry.recovers_by_block,
            hand_off_timeout=options.hand_off_timeout_ms / 1000,
        )
        view = View(path.store, shares[min(shares)].layout, path.device, path.device_id)
        self.store = UcmPipelineStore._over(view, self.launch_config)
        self._methods.bind_caches(kv_caches, config.num_blocks, self._worker, self.store)

    def unregister_kv_caches(self) -> None:
        """Before vLLM unmaps the pages, to sleep or to make room for new weights."""
        if self._worker:
            self._worker.drain()

    @stopping_start_up()
    def get_handshake_metadata(self) -> KVConnectorHandshakeMetadata | None:
        # vLLM asks again on waking, when the memory of the layers' scales may not be mapped yet.
        if self._worker and not self._handshake:
            self._handshake = _Handshake(self._worker_info(self._worker))
        return self._handshake

    def _worker_info(self, worker: Worker) -> WorkerInfo:
        layers = self._vllm_config.compilation_config.static_forward_context
        return WorkerInfo(
            list(self._parts),
            [list(group.layer_names) for group in self._kv_cache_config.kv_cache_groups],
            namespaces.page_formats(self.kv_caches, layers)
            + kv_config.token_splits(self._vllm_config),
            namespaces.kv_scales(self.kv_caches, layers),
            {part: worker.shares[part.group].pages.shards for part in self._parts},
            self._host,
            worker.path.loads_take_turns,
            {part: worker.shares[part.group].layout.heads_are_runs for part in self._parts},
        )

    def bind_connector_metadata(self, connector_metadata: Any) -> None:
        super().bind_connector_metadata(connector_metadata)
        if self._worker and self._worker.layers:
            self._worker.layers.begin_pass()
        self._hosts_to_hash = connector_metadata.plan.hosts_to_hash
        self._takes_metrics = connector_metadata.plan.takes_metrics
        self._methods.begin_step(connector_metadata.plan)
        if self._worker:  # vLLM has zeroed its new blocks, and calls `start_load_kv` after the pass
            self._worker.start_loads(connector_metadata.plan)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        if self._worker:
            plan = self._get_connector_metadata().plan
            if by_layer := {name: load for name, load in plan.loads.items() if load.by_layer}:
                has_hooks = internals.calls_layer_hooks(self._vllm_config, forward_context)
                self._worker.load_by_layer(by_layer, has_hooks=has_hooks)

    def wait_for_layer_load(self, layer_name: str) -> None:
        if self._worker and self._worker.layers:
            self._worker.layers.before_layer(layer_name)

    def finish_forward(self) -> None:
        if self._worker:
            self._worker.end_pass()
        self._methods.end_step()

    def save_kv_layer(
        self, layer_name: str, kv_layer: Any, attn_metadata: Any, **kwargs: Any
    ) -> None:
        """Saves take whole blocks, so they also work where graph replay skips this hook."""

    def wait_for_save(self) -> None:
        if self._worker:
            self._worker.start_saves()

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        self.finish_forward()  # vLLM's older runner does not
        ended = self._worker.ended_loads(finished_req_ids) if self._worker else {}
        failed = {request_id for request_id, succeeded in ended.items() if not succeeded}
        return KVConnectorTransferResults(
            finished_recving={*ended, *self._methods.take_ended_blends()},
            failed_recving=set() if self._geometry.recovers_by_block else failed,
        )

    def get_finished(self, finished_req_ids: set[str]) -> tuple[None, set[str]]:
        """For wrappers that do not know `get_transfer_results`."""
        return None, self.get_transfer_results(finished_req_ids).finished_recving

    def get_block_ids_with_load_errors(self) -> set[int]:
        bad_blocks = self._worker.take_bad_blocks() if self._worker else set()
        return bad_blocks if self._geometry.recovers_by_block else set()

    def build_connector_worker_meta(self) -> KVConnectorWorkerMetadata | None:
        own = self._worker.take_report() if self._worker else None
        reports = [
            report
            for report in (own, self._digest_report(), *self._methods.take_reports())
            if report
        ]
        return _WorkerMetadata(reports) if reports else None

    def _digest_report(self) -> Report | None:
        if self._host not in self._hosts_to_hash:
            return None
        self._digest = digest = self._digest or model_digest.digest_here(self._vllm_config)
        return Report(weights_digests={self._host: digest.result()}) if digest.done() else None


class UCMLayerWiseConnector(UCMDirectConnector):
    """The same, but a request whose hit is in Cache computes each layer as soon as it lands."""

    _use_layerwise = True


class UCMConnector(UCMDirectConnector):
    """The name that users give vLLM. It is either of the two, as `use_layerwise` says."""

    _use_layerwise = None

    @property
    def connector(self) -> UCMDirectConnector:
        """Where upstream keeps the connector that it chose."""
        return self
