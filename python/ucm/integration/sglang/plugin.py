"""SGLang runs `register` in each of its processes. A server that names no UCM is left alone."""

from collections.abc import Callable
from typing import Any

from ucm.integration.sglang._versions import check_version

BACKEND = {
    "backend_name": "unifiedcache",
    "module_path": "ucm.integration.sglang.unifiedcache_store",
    "class_name": "UnifiedCacheStore",
}


def _extra_config(flags: Any) -> dict[str, Any]:
    if getattr(flags, "hicache_storage_backend", None) != "dynamic":
        return {}
    from sglang.srt.mem_cache.hybrid_cache.hybrid_cache_controller import HybridCacheController

    flag = flags.hicache_storage_backend_extra_config
    return dict(HybridCacheController.parse_storage_backend_extra_config(flag)[0])


def _load_model(original: Callable[[Any], None], scheduler: Any) -> None:
    extra_config = _extra_config(scheduler.server_args)
    if extra_config.get("module_path") != BACKEND["module_path"]:
        return original(scheduler)
    check_version()
    from ucm.integration.sglang._engine import start

    return start(scheduler, extra_config, lambda: original(scheduler))


def register() -> None:
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    target = "sglang.srt.managers.scheduler.Scheduler.init_model_worker"
    HookRegistry.register(target, _load_model, HookType.AROUND)
