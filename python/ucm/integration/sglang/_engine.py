"""What the back end needs to know of a running SGLang, which tells it only keys and pages."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from sglang.srt.constants import GPU_MEMORY_TYPE_WEIGHTS
from sglang.srt.managers.req import Req
from sglang.srt.managers.scheduler_components.weight_updater import SchedulerWeightUpdaterManager
from sglang.srt.mem_cache.hybrid_cache.hybrid_cache_controller import HybridCacheController
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache
from sglang.srt.mem_cache.utils import get_storage_hash_str
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.runtime_context import get_parallel

from ucm._errors import BadInputError
from ucm._hooks import run_around, run_before
from ucm._ids import tenant_tag
from ucm._metrics import registry
from ucm._settings.config import ConnectorConfig
from ucm._settings.store import log_unneeded
from ucm.integration.sglang._chains import Tenants
from ucm.integration.sglang._config import config_from
from ucm.integration.sglang._identity import (
    Identity,
    adapter_digest,
    identify,
    weights_digest,
)
from ucm.integration.sglang._versions import TESTED_VERSION, minor_version
from ucm.logger import init_logger

logger = init_logger(__name__)

_ADAPTER_MARK = "|ucm-adapter "


@dataclass
class Engine:
    config: ConnectorConfig
    identity: Identity | None = None  # None while nothing may be cached
    served_name: str = ""
    is_first_on_host: bool = True
    tenants: Tenants = field(default_factory=Tenants)

    def stop_caching(self, reason: str) -> None:
        logger.warning("UCM neither saves nor loads KV until the server restarts: %s", reason)
        registry.update("cache_impaired", 1, "unusable")
        self.identity = None


_running: Engine | None = None


def running() -> Engine:
    if not _running:
        raise BadInputError(
            "UCM did not see this server load its weights, so it cannot tell whose KV it holds: "
            "name UCM in the server's flags, and add ucm to SGLANG_PLUGINS if that is set"
        )
    return _running


def _watch_weights(engine: Engine) -> None:
    def on_update(_runner: Any) -> None:
        if engine.identity:
            engine.stop_caching("the weights are being replaced")

    def release(original: Any, updater: Any, request: Any) -> Any:
        frees_weights = not request.tags or GPU_MEMORY_TYPE_WEIGHTS in request.tags
        flags = updater.tp_worker.model_runner.server_args
        if frees_weights and flags.enable_memory_saver and not flags.enable_weights_cpu_backup:
            engine.stop_caching("the weights are being freed")
        return original(updater, request)

    run_before(ModelRunner, "weight_update_scope", on_update)
    run_around(SchedulerWeightUpdaterManager, "release_memory_occupation", release)


def _watch_chains(engine: Engine) -> None:
    def note(key: Any, page_size: int) -> None:
        if len(key) >= page_size:
            (first,) = get_storage_hash_str(key[:page_size], page_size=page_size)
            engine.tenants.note(first, tenant_tag(key.request_cache_salt))

    def insert(original: Any, cache: Any, params: Any) -> Any:
        head = params.key[: cache.page_size + 1]  # a copy, since the next call changes it
        note(head.maybe_to_bigram_view(cache.tree_core.is_eagle)[0], cache.page_size)
        return original(cache, params)

    def prefetch(original: Any, controller: Any, *given: Any, **options: Any) -> Any:
        _, key, last_hash, *_ = given
        if last_hash is None:
            note(key, controller.page_size)
        return original(controller, *given, **options)

    parse = HybridCacheController.parse_storage_backend_extra_config

    def with_prefix_keys(flag: str | None) -> tuple[Any, ...]:
        return *parse(flag)[:-1], True

    run_around(UnifiedRadixCache, "insert", insert)
    run_before(UnifiedRadixCache, "reset", lambda _: engine.tenants.clear())
    run_around(HybridCacheController, "submit_prefetch", prefetch)
    HybridCacheController.parse_storage_backend_extra_config = staticmethod(with_prefix_keys)


def name_adapters_by_content(runner: Any) -> None:
    """SGLang ends a request's `extra_key` with its adapter's id, which is random or made from a
    path. A client may send any `extra_key`, so one that looks marked is marked again."""

    def mark(original: Any, request: Any, *given: Any, **options: Any) -> None:
        original(request, *given, **options)
        adapters = runner.lora_manager.loras if runner.lora_manager else {}
        if adapter := adapters.get(request.lora_id):
            if not hasattr(adapter, "ucm_digest"):
                adapter.ucm_digest = adapter_digest(adapter, runner.server_args)
            own = request.extra_key.removesuffix(request.lora_id)
            request.extra_key = own + _ADAPTER_MARK + adapter.ucm_digest
        elif _ADAPTER_MARK in (request.extra_key or ""):
            request.extra_key += _ADAPTER_MARK

    run_around(Req, "__init__", mark)


def _identify(engine: Engine, runners: list[Any], started_ns: int) -> None:
    options = engine.config.options
    digest = weights_digest(runners, options, started_ns)
    # A rank's KV also depends on the weights of the others, which may be on other hosts.
    digests = get_parallel().world_group.all_gather_object(digest)
    if reason := next((each for each in digests if isinstance(each, str)), None):
        engine.stop_caching(reason)
    elif not isinstance(digest, bytes) or len(set(digests)) > 1:
        engine.stop_caching("the hosts' weight files differ")
    elif runners[0].server_args.trust_mm_content_hashes and not options.trust_media_uuids:
        engine.stop_caching("--trust-mm-content-hashes is on, but trust_media_uuids is not")
    else:
        registry.update("cache_impaired", 0, "unusable")
        engine.identity = identify(runners, engine.config, digest)


def start(scheduler: Any, extra_config: Mapping[str, Any], load_model: Callable[[], None]) -> None:
    global _running
    if minor_version() != TESTED_VERSION:
        logger.warning("UCM is tested with SGLang %s, not %s", TESTED_VERSION, minor_version())
    engine, started_ns = Engine(config_from(extra_config)), time.time_ns()
    for warning in engine.config.warnings:
        logger.warning("%s", warning)
    log_unneeded(engine.config.unneeded)
    _watch_weights(engine)
    _watch_chains(engine)
    load_model()
    workers = filter(None, (scheduler.tp_worker, scheduler.draft_worker))
    runners = [runner for worker in workers for _, runner in worker.weight_update_runners()]
    name_adapters_by_content(runners[0])
    _identify(engine, runners, started_ns)
    world, flags = get_parallel().world_group, runners[0].server_args
    engine.served_name = flags.served_model_name or flags.model_path
    engine.is_first_on_host = world.rank_in_group % max(world.world_size // flags.nnodes, 1) == 0
    _running = engine
