"""SGLang runs `register` in each of its processes. A server that does not name UCM is left alone."""

from collections.abc import Callable
from typing import Any

BACKEND = {
    "backend_name": "unifiedcache",
    "module_path": "ucm.integration.sglang.unifiedcache_store",
    "class_name": "UnifiedCacheStore",
}


def _load_model(original: Callable[[Any], None], scheduler: Any) -> None:
    from sglang.srt.runtime_context import get_memory

    if get_memory().hicache_storage_backend != "dynamic":
        return original(scheduler)

    from sglang.srt.mem_cache.hybrid_cache.hybrid_cache_controller import HybridCacheController

    flag = get_memory().hicache_storage_backend_extra_config
    extra_config = HybridCacheController.parse_storage_backend_extra_config(flag)[0]
    if extra_config.get("module_path") != BACKEND["module_path"]:
        return original(scheduler)

    from ucm.integration.sglang._engine import start

    return start(scheduler, extra_config, lambda: original(scheduler))


def register() -> None:
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    target = "sglang.srt.managers.scheduler.Scheduler.init_model_worker"
    HookRegistry.register(target, _load_model, HookType.AROUND)
