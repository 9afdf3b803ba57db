"""Checks at start for what UCM will need of vLLM only once requests come."""

import inspect
import pkgutil
from typing import Any

import vllm

from ucm import _vllm_versions
from ucm.integration.vllm._engine import compat

_CONNECTOR = "vllm.distributed.kv_transfer.kv_connector.v1.base"
# Names joined by | are alternatives. The connector's are calls that UCM relies on getting.
_ATTRIBUTES = {
    f"{_CONNECTOR}:KVConnectorBase_V1": """bind_connector_metadata bind_kv_cache_manager
        build_connector_meta build_connector_worker_meta get_block_ids_with_load_errors
        get_handshake_metadata get_num_new_matched_tokens get_transfer_results
        has_pending_push_work register_kv_caches reset_cache set_xfer_handshake_metadata_pp_aware
        start_load_kv update_connector_output update_state_after_alloc wait_for_save""",
    f"{_CONNECTOR}:KVConnectorTransferResults": "failed_recving finished_recving",
    f"{_CONNECTOR}:SupportsHMA": "request_finished_all_groups",
    "vllm.lora.request:LoRARequest": "load_inplace lora_int_id lora_name lora_path",
    "vllm.multimodal.inputs:MultiModalFeatureSpec": "data identifier mm_hash mm_position modality",
    "vllm.multimodal.inputs:MultiModalKwargsItem": "get_data",
    "vllm.multimodal.inputs:PlaceholderRange": "length offset",
    "vllm.v1.core.block_pool:BlockPool": "blocks free_blocks hash_block_size kv_event_queue touch",
    "vllm.v1.core.kv_cache_coordinator:KVCacheCoordinator": """find_longest_cache_hit
        single_type_managers""",
    "vllm.v1.core.kv_cache_manager:KVCacheBlocks": "get_block_ids",
    "vllm.v1.core.kv_cache_manager:KVCacheManager": """block_pool coordinator get_block_ids
        reset_prefix_cache""",
    "vllm.v1.core.kv_cache_utils:KVCacheBlock": "block_hash_num_tokens ref_cnt",
    "vllm.v1.core.sched.output:KVConnectorBlockState": "boundary_state_offloads get_block_ids",
    "vllm.v1.core.sched.output:SchedulerOutput": """kv_connector_block_state num_scheduled_tokens
        scheduled_cached_reqs total_num_scheduled_tokens""",
    "vllm.v1.core.sched.output:CachedRequestData": "new_block_ids req_ids",
    "vllm.v1.core.sched.scheduler:Scheduler": "kv_cache_manager max_num_active_reqs",
    "vllm.v1.engine.core:EngineCore": """batch_queue collective_rpc model_executor
        request_block_hasher""",
    "vllm.v1.engine.core_client:AsyncMPClient": """_call_utility_async add_request_async
        core_engines""",
    "vllm.v1.executor.abstract:Executor": """collective_rpc get_kv_connector_handshake_metadata
        is_sleeping sleep wake_up""",
    "vllm.v1.outputs:KVConnectorOutput": "finished_recving kv_connector_worker_meta",
    "vllm.v1.request:Request": """all_token_ids block_hashes cache_salt kv_hints
        kv_transfer_params lora_request max_tokens pooling_params sampling_params session_id
        arrival_time
        mm_features num_computed_tokens num_in_flight_tokens
        num_prompt_tokens num_tokens prompt_embeds prompt_is_token_ids request_id resumable
        shared_prefix_boundary skip_reading_prefix_cache|skip_reading_external_kv""",
}


def _names_of(kind: Any) -> set[str]:
    """With those that only its instances have."""
    constructors = (vars(base).get("__init__") for base in kind.__mro__)
    codes = (getattr(inspect.unwrap(each), "__code__", None) for each in constructors if each)
    fields = getattr(kind, "__dataclass_fields__", ())
    return {*dir(kind), *fields, *(name for code in codes if code for name in code.co_names)}


def check_vllm() -> None:
    _vllm_versions.check_version(compat.minor_version())
    for place, wanted in _ATTRIBUTES.items():
        kind = pkgutil.resolve_name(place)
        names = _names_of(kind)
        for name in wanted.split():
            if names.isdisjoint(name.split("|")):
                raise _vllm_versions.unrecognised(vllm.__version__, f"no {kind.__name__}.{name}")


def check_connector(connector: Any) -> None:
    """It must have each hook that vLLM requires, and take the arguments that vLLM gives."""
    if missing := sorted(connector.__abstractmethods__):
        raise _vllm_versions.unrecognised(vllm.__version__, f"a new hook, {missing[0]}")
    theirs = [base for base in connector.__mro__ if base.__module__ == _CONNECTOR]
    for name, hook in (each for base in theirs for each in vars(base).items()):
        if inspect.isfunction(hook):
            given = inspect.signature(hook).parameters.values()
            try:
                inspect.signature(getattr(connector, name)).bind(
                    *(each for each in given if each.kind is each.POSITIONAL_OR_KEYWORD),
                    **{each.name: each for each in given if each.kind is each.KEYWORD_ONLY},
                )
            except TypeError:
                cause = f"other arguments of {name}"
                raise _vllm_versions.unrecognised(vllm.__version__, cause) from None
