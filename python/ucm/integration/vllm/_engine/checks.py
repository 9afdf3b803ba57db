"""The engines that the connector refuses, and its hold on an engine's blocks."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import vllm.envs
from vllm.v1.request import Request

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


class OwnRequest(Request):
    """One that UCM has queued. Its name would not tell, since clients choose theirs."""


def own_hit(manager: Any, request: Any) -> int:
    """The tokens that vLLM's prefix cache has now. Its public call would also send KV events."""
    find = getattr(getattr(manager, "coordinator", None), "find_longest_cache_hit", None)
    return int(find(request.block_hashes, request.num_tokens - 1)[1]) if find else 0


def calls_layer_hooks(vllm_config: Any, forward_context: Any) -> bool:
    """Whether the coming pass runs attention from Python. A graph that is replayed does not."""
    if getattr(forward_context, "attn_metadata", None) is None:
        return False
    mode = forward_context.cudagraph_runtime_mode.name
    splits = vllm_config.compilation_config.splitting_ops_contain_attention()
    return bool(mode == "NONE" or (mode == "PIECEWISE" and splits))


class HeldBlocks:
    """Keeps blocks from reuse while they are saved, whatever becomes of their request."""

    def __init__(self, block_pool: Any) -> None:
        self._pool = block_pool
        self._holds: Counter[int] = Counter()  # however many, they are one reference in the pool

    def hold(self, block_ids: Sequence[int]) -> None:
        self._pool.touch([self._pool.blocks[n] for n in block_ids if n not in self._holds])
        self._holds.update(block_ids)

    def release(self, block_ids: Sequence[int]) -> None:
        self._holds.subtract(block_ids)
        # Tail first, which is the order in which vLLM's own cache then evicts them.
        free = [number for number in reversed(block_ids) if not self._holds[number]]
        for number in free:
            del self._holds[number]
        self._pool.free_blocks([self._pool.blocks[number] for number in free])

    def some_will_be_free(self) -> bool:
        return any(self._pool.blocks[number].ref_cnt == 1 for number in self._holds)
