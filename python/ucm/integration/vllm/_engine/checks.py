"""The engines that the connector refuses."""

from collections.abc import Iterable, Mapping
from typing import Any

import vllm.envs

from ucm._errors import BadInputError
from ucm._prefix.groups import Geometry
from ucm.integration.vllm._engine import compat, kv_config


def _refuse(found: Iterable[str]) -> None:
    if names := "; ".join(dict.fromkeys(found)):
        raise BadInputError(
            f"UCM does not support {names}: start vLLM without --kv-transfer-config"
        )


def check_supported(vllm_config: Any, kv_cache_config: Any) -> None:
    if kv_cache_config is None:
        raise BadInputError(
            "UCM was given no kv_cache_config, as by the UCMConnectorV1 wrapper of an older "
            "vLLM-Ascend: upgrade that, or set kv_connector_module_path to "
            "ucm.integration.vllm.ucm_connector"
        )
    model, parallel = vllm_config.model_config, vllm_config.parallel_config
    found = list(kv_config.obstacles(kv_cache_config))
    if parallel.prefill_context_parallel_size > 1:
        found.append("prefill context parallelism")
    # Each rank then has a scheduler of its own, and lookups end at different steps on each.
    if parallel.distributed_executor_backend == "external_launcher" and parallel.world_size > 1:
        found.append("the external launcher with several ranks")
    # It drops the reports of all stages but the last.
    has_older_ray = not getattr(vllm.envs, "VLLM_USE_RAY_V2_EXECUTOR_BACKEND", True)
    if has_older_ray and parallel.use_ray and parallel.pipeline_parallel_size > 1:
        found.append("pipeline parallelism with VLLM_USE_RAY_V2_EXECUTOR_BACKEND=0")
    # Pure Mamba models count as unsupported too, but vLLM caches them if it is told to.
    is_pure_mamba = model.is_attention_free and not model.pooler_config
    if not model.is_prefix_caching_supported and not is_pure_mamba:
        found.append("models whose prefixes vLLM itself does not cache, as with mean pooling")
    if model.is_diffusion:
        found.append("diffusion models")
    _refuse(found)


def check_states(vllm_config: Any, geometry: Geometry) -> None:
    if geometry.has_states and not vllm_config.cache_config.enable_prefix_caching:
        raise BadInputError(
            "with its prefix cache off, vLLM keeps no Mamba or gated-delta state for UCM to save: "
            "start it with --enable-prefix-caching"
        )
    # Its own cache then files a later state under the prompt's end, and UCM would keep the damage.
    unit = vllm_config.cache_config.prefix_match_unit or geometry.step_tokens
    if (
        geometry.has_states
        and unit < geometry.step_tokens
        and vllm_config.scheduler_config.async_scheduling
        and compat.minor_version() == "0.31"
    ):
        raise BadInputError(
            "vLLM 0.31 can restore a wrong recurrent state with --prefix-match-unit: "
            "upgrade vLLM, remove that flag, or add --no-async-scheduling"
        )


def check_layers(layers: Mapping[str, Any]) -> None:
    _refuse(["non-causal attention"] if compat.has_non_causal_layer(layers) else [])


def check_wrapped(geometry: Geometry) -> None:
    """For a connector inside a wrapper that passes on only the older part of vLLM's API."""
    if not geometry.recovers_by_block:
        raise BadInputError(
            "a wrapper around UCM, such as vLLM-Ascend's UCMConnectorV1, cannot report a failed "
            "load of a hybrid or sliding-window model: set kv_connector_module_path to "
            "ucm.integration.vllm.ucm_connector, which leaves the wrapper out"
        )
