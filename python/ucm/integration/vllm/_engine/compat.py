"""All that differs between the supported versions of vLLM. It asks for features, not numbers."""

import contextlib
import importlib
import importlib.util
from collections.abc import Mapping, Sequence
from typing import Any

import vllm


def minor_version() -> str:
    return ".".join(vllm.__version__.split(".")[:2])


# KV-cache groups. From 0.35 on a group names its manager; before, the class of its spec implies it.

_MANAGERS_BY_SPEC = {
    "ChunkedLocalAttentionSpec": "ChunkedLocalAttentionManager",
    "CircularBufferSpec": "CircularBufferManager",
    "CrossAttentionSpec": "CrossAttentionManager",
    "FullAttentionSpec": "FullAttentionManager",
    "HiSparseHotSpec": "HiSparseHotManager",
    "HiSparseResidentSpec": "HiSparseDeviceManager",
    "KpoolTailSpec": "CircularBufferManager",
    "MLAAttentionSpec": "FullAttentionManager",
    "MambaSpec": "MambaManager",
    "RSWASpec": "RSWAManager",
    "SinkFullAttentionSpec": "SinkFullAttentionManager",
    "SlidingWindowMLASpec": "SlidingWindowManager",
    "SlidingWindowSpec": "SlidingWindowManager",
}


def specs(group: Any) -> Mapping[str, Any]:
    """By layer. A pipeline stage may have none of a group's layers."""
    spec = getattr(group, "kv_cache_spec", group)
    return getattr(spec, "kv_cache_specs", None) or dict.fromkeys(group.layer_names, spec)


def specs_of_all_stages(kv_cache_config: Any, index: int) -> Sequence[Any]:
    groups = getattr(kv_cache_config, "global_kv_cache_groups", ())  # from 0.36 on
    group = (groups or kv_cache_config.kv_cache_groups)[index]
    return getattr(group, "distinct_specs", None) or list(specs(group).values())


def managers(group: Any) -> list[tuple[str, Any]]:
    """The name and the parameters of each one that the group's layers ask for."""
    if hasattr(group, "manager_config"):
        return [(group.manager_cls.__name__, group.manager_config.params)]
    found = [(type(spec).__name__, spec) for spec in specs(group).values() or [group.kv_cache_spec]]
    return [(_MANAGERS_BY_SPEC.get(name, name), spec) for name, spec in found]


def block_size(group: Any) -> int:
    """The tokens of a block on one rank."""
    return int(getattr(group, "kv_cache_spec", group).block_size)


def is_dcp_sharded(group: Any) -> bool:
    return bool(getattr(group, "kv_cache_spec", group).dcp_sharded)


def has_non_causal_spec(group: Any) -> bool:
    """Until 0.34. Later ones have only `has_non_causal_layer`."""
    return any(getattr(spec, "non_causal", False) for spec in specs(group).values())


def has_non_causal_layer(layers: Mapping[str, Any]) -> bool:
    bases = (base for layer in layers.values() for base in type(layer).__mro__)
    return any(base.__name__ == "PrefillPrefixLMAttention" for base in bases)


# Recurrent states.


def checkpoint_block(step: Any, index: int, request_id: str) -> int | None:
    """From 0.36 on, a prompt's state may be written in mid-step, to a block outside its table."""
    by_group = getattr(step, "mamba_prefill_checkpoints", None) or {}
    _, block_id = by_group.get(index, {}).get(request_id, (0, None))
    return None if block_id is None else int(block_id)


def last_decoded_state(manager: Any, index: int, request: Any) -> int | None:
    """From 0.35 on, vLLM keeps the state at the end of an answer's last whole block, and offers it
    to no connector. Gives its place in the table of a request that ends."""
    group = manager.coordinator.single_type_managers[index]
    if not getattr(group, "keep_decode_resume_state", False):
        return None
    computed = max(0, request.num_computed_tokens - request.num_in_flight_tokens)
    place: int | None = group._decode_resume_block_idx(
        request.request_id, computed, request.num_prompt_tokens
    )
    return place


# Requests. 0.34 replaced a switch with a limit.


def appended_blocks(step: Any) -> list[Sequence[list[int]]]:
    """For each running request that got any, by table. Older runners list resumed requests too."""
    cached = step.scheduled_cached_reqs
    resumed = getattr(cached, "resumed_req_ids", ())
    pairs = zip(cached.req_ids, cached.new_block_ids, strict=True)
    return [tables for request_id, tables in pairs if tables and request_id not in resumed]


def may_load(request: Any) -> bool:
    names = ("skip_reading_prefix_cache", "skip_reading_external_kv")
    return not any(getattr(request, name, False) for name in names)


def skip_own_cache(request: Any, *, skips: bool) -> None:
    if hasattr(request, "prefix_cache_hit_limit"):
        request.prefix_cache_hit_limit = 0 if skips else None
    else:
        request.skip_reading_prefix_cache = skips


def is_tensorized(lora_request: Any) -> bool:
    """0.31 can read an adapter's weights from another place than its path."""
    return bool(getattr(lora_request, "tensorizer_config_dict", None))


# Connectors.


def passes_on_each_handshake(multi_connector_module: Any) -> bool:
    """Until 0.34, MultiConnector gives all its connectors the handshake of the first."""
    return hasattr(multi_connector_module, "MultiKVConnectorHandshakeMetadata")


def cache_hit_source(name: str) -> Any:
    """From 0.32 on, which is the first to ask."""
    return _first_module("vllm.v1.metrics.cache_hit_source").CacheHitSource(name)


# Modules that have moved or gone.


def frontend_arguments() -> Any:
    places = ("vllm.entrypoints.common.cli_args", "vllm.entrypoints.launchers.cli_args")
    return _first_module(*places).BaseFrontendArgs


def cpu_kernels() -> Any:
    return _first_module("vllm._cpu_ops", "vllm._custom_ops")


def scheduler_carries_drafts() -> bool:
    """Until 0.33."""
    return importlib.util.find_spec("vllm.v1.spec_decode.custom_class_proposer") is not None


def _first_module(*names: str) -> Any:
    """Of those that exist. The newest name comes first."""
    for name in names[:-1]:
        with contextlib.suppress(ModuleNotFoundError):
            return importlib.import_module(name)
    return importlib.import_module(names[-1])
