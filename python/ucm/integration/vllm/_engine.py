"""What the connector needs to know of an engine's shape, and the shapes that it refuses."""

from collections.abc import Sequence
from typing import Any

from ucm._core import Part
from ucm._errors import BadInputError

TESTED_VERSION = "0.32"
_OLDEST_VERSION = (0, 32)
# Those that keep every block of a request, each a function of its prefix alone.
_WHOLE_PREFIX_SPECS = {"FullAttentionSpec", "MLAAttentionSpec"}


def _layer_specs(group: Any) -> list[Any]:
    # vLLM 0.32 has one spec for the group, which may wrap one for each layer.
    spec = getattr(group, "kv_cache_spec", group)
    return list(spec.kv_cache_specs.values()) if hasattr(spec, "kv_cache_specs") else [spec]


def _unsupported_kinds(group: Any) -> set[str]:
    specs = _layer_specs(group)
    if hasattr(group, "manager_cls"):  # later versions name the policy apart from the pages
        kinds = {group.manager_cls.__name__} - {"FullAttentionManager"}
    else:
        kinds = {type(spec).__name__ for spec in specs} - _WHOLE_PREFIX_SPECS
    if any(getattr(spec, "non_causal", False) for spec in specs):
        kinds.add("non-causal attention")
    return kinds


def check_version(version: str) -> None:
    parts = version.split(".")
    if all(map(str.isdigit, parts)) and tuple(map(int, parts)) < _OLDEST_VERSION:
        raise BadInputError(f"UCM needs vLLM 0.32 or later, not {version}: upgrade vLLM")


def check_supported(vllm_config: Any, kv_cache_config: Any) -> None:
    if kv_cache_config is None:
        raise BadInputError("UCM needs a third argument, kv_cache_config, as vLLM 0.32 passes it")
    parallel, groups = vllm_config.parallel_config, kv_cache_config.kv_cache_groups
    found = sorted(kind for group in groups for kind in _unsupported_kinds(group))
    if len(groups) != 1:
        found.append(f"{len(groups)} KV-cache groups")
    if parallel.pipeline_parallel_size > 1:
        found.append("pipeline parallelism")
    if parallel.decode_context_parallel_size > 1 or parallel.prefill_context_parallel_size > 1:
        found.append("context parallelism")
    # Each rank then has a scheduler of its own, and lookups end at different steps on each.
    if parallel.distributed_executor_backend == "external_launcher" and parallel.world_size > 1:
        found.append("the external launcher with several ranks")
    if not vllm_config.model_config.is_prefix_caching_supported:
        found.append("models whose prefixes vLLM itself does not cache, as with mean pooling")
    if getattr(vllm_config.model_config, "is_diffusion", False):
        found.append("diffusion models")
    if found:
        raise BadInputError(
            f"UCM does not support {', '.join(found)}: start vLLM without --kv-transfer-config"
        )


def block_tokens(kv_cache_config: Any) -> int:
    return int(_layer_specs(kv_cache_config.kv_cache_groups[0])[0].block_size)


def part_of_rank(kv_cache_config: Any, rank: int, ranks: int) -> tuple[Part, bool]:
    """The rank's share of each block, and whether it is the first of the ranks that hold it."""
    group = kv_cache_config.kv_cache_groups[0]
    replicas = getattr(kv_cache_config, "kv_tp_replicas", 1)
    heads = max(spec.num_kv_heads for spec in _layer_specs(group))
    part = Part(
        layers=len(group.layer_names),
        first_head=rank // replicas * heads,
        heads=heads,
        total_heads=ranks // replicas * heads,
    )
    return part, rank % replicas == 0


class HeldBlocks:
    """Keeps blocks from reuse while they are saved, past their request's end or preemption."""

    def __init__(self, block_pool: Any) -> None:
        self._pool = block_pool

    def hold(self, block_ids: Sequence[int]) -> None:
        self._pool.touch([self._pool.blocks[number] for number in block_ids])

    def release(self, block_ids: Sequence[int]) -> None:
        # Tail first, which is the order in which vLLM's own cache then evicts them.
        self._pool.free_blocks([self._pool.blocks[number] for number in reversed(block_ids)])
