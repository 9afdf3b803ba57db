"""From vLLM's KV-cache config to groups and shares. 0.32 gives a group's policy by the class of its
spec, and 0.35 by a manager class with parameters."""

import math
from collections.abc import Mapping
from typing import Any

from ucm._core import Layout, Part
from ucm._errors import BadInputError
from ucm._transfer.pages import KVCaches, Pages, tensors_of
from ucm._transfer.path import Share
from ucm.integration.vllm._groups import Geometry, Group, Kind

# By exact name: a subclass has rules of its own for which blocks mean what.
_KINDS = {
    "FullAttentionSpec": Kind.FULL,
    "MLAAttentionSpec": Kind.FULL,
    "FullAttentionManager": Kind.FULL,
    "SlidingWindowSpec": Kind.WINDOW,
    "SlidingWindowMLASpec": Kind.WINDOW,
    "SlidingWindowManager": Kind.WINDOW,
    "ChunkedLocalAttentionSpec": Kind.CHUNK,
    "ChunkedLocalAttentionManager": Kind.CHUNK,
    "MambaSpec": Kind.STATE,
    "MambaManager": Kind.STATE,
}
# Others may pack a page across its heads, whatever its tensor's shape says.
_BACKENDS_BY_HEAD = {
    "CPUAttentionBackend",
    "FlashAttentionBackend",
    "FlashInferBackend",
    "TritonAttentionBackend",
}
_DTYPES_BY_HEAD = {"auto", "float16", "bfloat16", "fp8", "fp8_e4m3", "fp8_e5m2"}


def _specs(group: Any) -> Mapping[str, Any]:
    """By layer. A pipeline stage may have none of a group's layers."""
    spec = getattr(group, "kv_cache_spec", group)
    return getattr(spec, "kv_cache_specs", None) or dict.fromkeys(group.layer_names, spec)


def _policies(group: Any) -> list[tuple[str, Any]]:
    """Each one's name and parameters."""
    if hasattr(group, "manager_config"):
        return [(group.manager_cls.__name__, group.manager_config.params)]
    return [(type(spec).__name__, spec) for spec in _specs(group).values() or [group.kv_cache_spec]]


def unsupported_kinds(kv_cache_config: Any) -> set[str]:
    found = set()
    for number, group in enumerate(kv_cache_config.kv_cache_groups):
        unknown = {name for name, _ in _policies(group)} - _KINDS.keys()
        if not unknown and number not in kv_cache_config.prefix_cacheable_group_ids:
            unknown.add("KV-cache groups that vLLM keeps out of its own prefix cache or transfers")
        if any(getattr(spec, "non_causal", False) for spec in _specs(group).values()):
            unknown.add("non-causal attention")
        found |= unknown
    return found


def _group(number: int, group: Any) -> Group:
    name, policy = _policies(group)[0]
    span = 0
    if _KINDS[name] is Kind.WINDOW:
        span = policy.sliding_window + policy.extra_retained_tokens
    elif _KINDS[name] is Kind.CHUNK:
        span = policy.attention_chunk_size
    specs = getattr(group, "distinct_specs", None) or [spec for _, spec in _policies(group)]
    return Group(
        number,
        _KINDS[name],
        getattr(group, "kv_cache_spec", group).block_size,
        span,
        compressed=any(spec.tokens_per_state > 1 for spec in specs),
    )


def geometry(vllm_config: Any, kv_cache_config: Any, chunk_tokens: int) -> Geometry:
    groups = [_group(*each) for each in enumerate(kv_cache_config.kv_cache_groups)]
    return Geometry(groups, chunk_tokens, vllm_config.num_prefill_lookahead_tokens)


def _replicas(group: Any, ranks: int) -> int:
    """How many tensor-parallel ranks in a row hold the same KV, as all do with MLA."""
    shards = (getattr(spec, "max_tp_shards", None) or ranks for spec in _specs(group).values())
    return math.gcd(ranks, *(max(1, ranks // count) for count in shards))


def parts_of_rank(vllm_config: Any, kv_cache_config: Any) -> dict[Part, bool]:
    """The rank's part of each group that it has layers of, and whether it is the first holder."""
    parallel = vllm_config.parallel_config
    ranks = parallel.tensor_parallel_size
    rank = parallel.rank % ranks
    stage_start, _ = vllm_config.model_config.get_layers_start_end_indices(parallel)
    parts = {}
    for number, group in enumerate(kv_cache_config.kv_cache_groups):
        if group.layer_names:
            replicas = _replicas(group, ranks)
            heads = max(getattr(spec, "num_kv_heads", 1) for spec in _specs(group).values())
            first_head, total_heads = rank // replicas * heads, ranks // replicas * heads
            part = Part(number, stage_start, len(group.layer_names), first_head, heads, total_heads)
            parts[part] = rank % replicas == 0
    return parts


def caches_by_group(kv_caches: KVCaches, kv_cache_config: Any) -> list[KVCaches]:
    groups = kv_cache_config.kv_cache_groups
    grouped = {name for group in groups for name in group.layer_names}
    if missing := grouped - kv_caches.keys():
        raise BadInputError(f"vLLM gave UCM no KV cache for {min(missing)}")
    if len(groups) == 1:
        return [kv_caches]
    known = {tensor.data_ptr() for name in grouped for tensor in tensors_of(name, kv_caches[name])}
    for name in kv_caches.keys() - grouped:  # fine if it reads another layer's cache
        if any(tensor.data_ptr() not in known for tensor in tensors_of(name, kv_caches[name])):
            raise BadInputError(f"UCM does not understand the KV cache of {name}: it has no group")
    return [{name: kv_caches[name] for name in group.layer_names} for group in groups]


def _heads_are_runs(caches: KVCaches, vllm_config: Any, num_blocks: int, part: Part) -> bool:
    """Whether each page is the rank's heads in order, packed as any other TP size would."""
    layers = vllm_config.compilation_config.static_forward_context
    backends = {getattr(layers.get(name), "attn_backend", type).__name__ for name in caches}
    tensors = [tensor for name, cache in caches.items() for tensor in tensors_of(name, cache)]
    return (
        backends <= _BACKENDS_BY_HEAD
        and vllm_config.cache_config.cache_dtype in _DTYPES_BY_HEAD
        and all(
            each.ndim == 4
            and each.shape[:2] == (num_blocks, part.heads)
            and each[0].is_contiguous()
            for each in tensors
        )
    )


def share(
    caches: KVCaches, vllm_config: Any, kv_cache_config: Any, part: Part, record_blocks: int
) -> Share:
    pages = Pages(caches, kv_cache_config.num_blocks)
    specs = _specs(kv_cache_config.kv_cache_groups[part.group])
    for name, spec in specs.items():
        tensors = tensors_of(name, caches[name])
        shown = sum(tensor.nbytes for tensor in tensors) // pages.num_blocks
        if shown < spec.real_page_size_bytes:  # scales may trail the values, for instance
            raise BadInputError(
                f"UCM does not understand the KV cache of {name}: its tensors show {shown} of "
                f"a page's {spec.real_page_size_bytes} bytes"
            )
    by_head = _heads_are_runs(caches, vllm_config, pages.num_blocks, part)
    return Share(pages, Layout(pages.shards, [part], record_blocks, by_head))
