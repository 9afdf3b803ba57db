"""From vLLM's KV-cache config to groups and shares."""

import math
from collections.abc import Iterator
from typing import Any

from ucm._core import Layout, Part
from ucm._errors import BadInputError
from ucm._prefix.groups import Geometry, Group, Kind
from ucm._transfer.pages import KVCaches, Pages, tensors_of
from ucm._transfer.path import Share
from ucm.integration.vllm._engine import compat
from ucm.integration.vllm._engine.shard_shapes import shard_shape

# vLLM's cache managers, by exact name: a subclass has rules of its own for which blocks mean what.
SERVED = {
    "FullAttentionManager": Kind.FULL,
    "SlidingWindowManager": Kind.WINDOW,
    "ChunkedLocalAttentionManager": Kind.CHUNK,
    "MambaManager": Kind.STATE,
    "CircularBufferManager": Kind.RING,
}
_HISPARSE = "HiSparse, whose pages move between the device and a host pool of its own"
REFUSED = {
    "CrossAttentionManager": "cross-attention, whose KV is the encoder's and not the prompt's",
    "DFlashSlidingWindowManager": "a DFlash drafter's window, which exists only at a prompt's end",
    "HiSparseDeviceManager": _HISPARSE,
    "HiSparseHostManager": _HISPARSE,
    "HiSparseHotManager": _HISPARSE,
    "HiSparseSourceManager": _HISPARSE,
    "RSWAManager": "RSWA, whose KV depends on where the prompt ends",
    "SinkFullAttentionManager": "static attention sinks, whose blocks belong to no request",
}
# Others may pack a page across its heads, whatever its tensor's shape says.
_BACKENDS_BY_HEAD = {
    "CPUAttentionBackend",
    "FlashAttentionBackend",
    "FlashInferBackend",
    "TritonAttentionBackend",
}
_DTYPES_BY_HEAD = {"auto", "float16", "bfloat16", "fp8", "fp8_e4m3", "fp8_e5m2"}


def obstacles(kv_cache_config: Any) -> Iterator[str]:
    """What UCM cannot store, with the reason."""
    for index, group in enumerate(kv_cache_config.kv_cache_groups):
        names = {name for name, _ in compat.managers(group)}
        for name in sorted(names - SERVED.keys()):
            yield REFUSED.get(name, f"{name}, a kind of KV cache that it does not know")
        if compat.has_non_causal_spec(group):
            yield "non-causal attention"
        if names <= SERVED.keys() and index not in kv_cache_config.prefix_cacheable_group_ids:
            is_rebuilt = {SERVED[name] for name in names} <= {Kind.RING, Kind.WINDOW}
            if not (is_rebuilt and group.enable_kv_transfer):
                yield "a KV-cache group that vLLM neither lets a connector load nor rebuilds"
    if not kv_cache_config.prefix_cacheable_group_ids:
        yield "models with no KV cache that a prefix decides"


def _dcp_ranks(vllm_config: Any, group: Any) -> int:
    """With decode context parallelism, this many ranks in a row share out each block's tokens."""
    ranks: int = vllm_config.parallel_config.decode_context_parallel_size
    return ranks if compat.is_dcp_sharded(group) else 1


def _group(vllm_config: Any, kv_cache_config: Any, number: int, index: int) -> Group:
    group = kv_cache_config.kv_cache_groups[index]
    name, policy = compat.managers(group)[0]
    span = 0
    if SERVED[name] is Kind.WINDOW:
        span = policy.sliding_window + policy.extra_retained_tokens
    elif SERVED[name] is Kind.CHUNK:
        span = policy.attention_chunk_size
    specs = compat.specs_of_all_stages(kv_cache_config, index)
    return Group(
        number,
        index,
        SERVED[name],
        compat.block_size(group) * _dcp_ranks(vllm_config, group),
        span,
        compressed=any(spec.tokens_per_state > 1 for spec in specs),
    )


def geometry(vllm_config: Any, kv_cache_config: Any, chunk_tokens: int) -> Geometry:
    stored = kv_cache_config.prefix_cacheable_group_ids
    others = [index for index in range(len(kv_cache_config.kv_cache_groups)) if index not in stored]
    groups, unstored = (
        [_group(vllm_config, kv_cache_config, *each) for each in enumerate(indices)]
        for indices in (stored, others)
    )
    return Geometry(groups, unstored, chunk_tokens, vllm_config.num_prefill_lookahead_tokens)


def _stored_groups(kv_cache_config: Any) -> list[Any]:
    groups = kv_cache_config.kv_cache_groups
    return [groups[index] for index in kv_cache_config.prefix_cacheable_group_ids]


def _replicas(group: Any, ranks: int) -> int:
    """How many tensor-parallel ranks in a row hold the same heads, as all do with MLA."""
    specs = compat.specs(group).values()
    shards = (getattr(spec, "max_tp_shards", None) or ranks for spec in specs)
    return math.gcd(ranks, *(max(1, ranks // count) for count in shards))


def parts_of_rank(vllm_config: Any, kv_cache_config: Any) -> dict[Part, bool]:
    """The rank's part of each group that it has layers of, and whether it is the first holder.
    Each share of a block's tokens counts as heads of its own."""
    parallel = vllm_config.parallel_config
    ranks = parallel.tensor_parallel_size
    rank = parallel.rank % ranks
    stage_start, _ = vllm_config.model_config.get_layers_start_end_indices(parallel)
    parts = {}
    for number, group in enumerate(_stored_groups(kv_cache_config)):
        if group.layer_names:
            replicas = _replicas(group, ranks)
            shares = _dcp_ranks(vllm_config, group)
            if replicas % shares:
                replicas = shares = 1
            heads = max(getattr(spec, "num_kv_heads", 1) for spec in compat.specs(group).values())
            first_head = (rank // replicas * shares + rank % shares) * heads
            total_heads = ranks // replicas * shares * heads
            part = Part(number, stage_start, len(group.layer_names), first_head, heads, total_heads)
            parts[part] = rank % replicas < shares
    return parts


def token_splits(vllm_config: Any) -> list[str]:
    """As a page format: which of a block's tokens a rank holds, unless that is all."""
    parallel = vllm_config.parallel_config
    split = (parallel.decode_context_parallel_size, parallel.cp_kv_cache_interleave_size)
    return [f"tokens split {split}"] if split[0] > 1 else []


def caches_by_group(kv_caches: KVCaches, kv_cache_config: Any) -> list[KVCaches]:
    """Of the groups that are stored."""
    groups, stored = kv_cache_config.kv_cache_groups, _stored_groups(kv_cache_config)
    if missing := {name for group in stored for name in group.layer_names} - kv_caches.keys():
        raise BadInputError(f"vLLM gave UCM no KV cache for {min(missing)}")
    if len(groups) == 1:
        return [kv_caches]
    grouped = {name for group in groups for name in group.layer_names} & kv_caches.keys()
    known = {tensor.data_ptr() for name in grouped for tensor in tensors_of(name, kv_caches[name])}
    for name in kv_caches.keys() - grouped:  # fine if it reads another layer's cache
        if any(tensor.data_ptr() not in known for tensor in tensors_of(name, kv_caches[name])):
            raise BadInputError(f"UCM does not understand the KV cache of {name}: it has no group")
    return [{name: kv_caches[name] for name in group.layer_names} for group in stored]


def _backend(vllm_config: Any, name: str) -> str:
    layer = vllm_config.compilation_config.static_forward_context.get(name)
    return str(getattr(layer, "attn_backend", type).__name__)


def _heads_are_runs(caches: KVCaches, vllm_config: Any, num_blocks: int, part: Part) -> bool:
    """Whether each page is the rank's heads in order, packed as any other TP size would."""
    backends = {_backend(vllm_config, name) for name in caches}
    tensors = [tensor for name, cache in caches.items() for tensor in tensors_of(name, cache)]
    return (
        backends <= _BACKENDS_BY_HEAD
        and not token_splits(vllm_config)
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
    specs = compat.specs(_stored_groups(kv_cache_config)[part.group])
    for name, spec in specs.items():
        tensors = tensors_of(name, caches[name])
        shown = sum(tensor.nbytes for tensor in tensors) // pages.num_blocks
        if shown < spec.real_page_size_bytes:  # scales may trail the values, for instance
            raise BadInputError(
                f"UCM does not understand the KV cache of {name}: its tensors show {shown} of "
                f"a page's {spec.real_page_size_bytes} bytes"
            )
    by_head = _heads_are_runs(caches, vllm_config, pages.num_blocks, part)
    shapes = [
        shard_shape(
            tensors_of(name, caches[name]),
            pages.num_blocks,
            specs.get(name),
            _backend(vllm_config, name),
        )
        for name in pages.shard_of
    ]
    return Share(pages, Layout(pages.shards, [part], record_blocks, by_head, shapes))
