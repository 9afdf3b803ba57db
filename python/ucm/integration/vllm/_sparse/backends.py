"""The attention back ends that sparse methods run on: their pages, tables and limits."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
import vllm.envs
from vllm.forward_context import get_forward_context

from ucm._errors import BadInputError
from ucm._prefix.groups import Geometry
from ucm._transfer.pages import Pages
from ucm.integration.vllm._engine import compat
from ucm.sparse._kernels import Packing

_CPU = "CPUAttentionBackendImpl"
# By exact name: a subclass may read tables of its own.
_IMPLEMENTATIONS = {_CPU, "FlashAttentionImpl", "TritonAttentionImpl"}
_MARKS = 128  # that every float type holds exactly


class Shape(NamedTuple):
    block_tokens: int
    kv_heads: int
    query_heads: int
    scale: float


def refusal(what: str) -> BadInputError:
    return BadInputError(
        f"sparse methods do not support {what}: change that, or remove ucm_sparse_config"
    )


def refuse(found: Iterable[str]) -> None:
    if names := "; ".join(dict.fromkeys(found)):
        raise refusal(names)


def _obstacles_in_engine(vllm_config: Any, geometry: Geometry) -> Iterator[str]:
    model, cache = vllm_config.model_config, vllm_config.cache_config
    parallel = vllm_config.parallel_config
    if not geometry.recovers_by_block:
        yield "models with sliding windows, recurrent states or several KV-cache groups"
    if model.use_mla:
        yield "MLA"
    if model.is_mm_prefix_lm:
        yield "models whose images attend to their later tokens"
    if vllm_config.speculative_config:
        yield "speculative decoding"
    if f"torch.{cache.cache_dtype}" not in ("torch.auto", str(model.dtype)):
        yield f"--kv-cache-dtype {cache.cache_dtype}"
    if cache.prefix_match_unit not in (None, geometry.groups[0].block_tokens):
        yield "--prefix-match-unit"
    if parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size > 1:
        yield "context parallelism"
    if parallel.use_ubatching:
        yield "micro-batches, as of --enable-dbo"


def check_engine(vllm_config: Any, geometry: Geometry) -> None:
    refuse(_obstacles_in_engine(vllm_config, geometry))


def check_graphs(vllm_config: Any) -> None:
    compilation = vllm_config.compilation_config
    graphs = compilation.cudagraph_mode.name
    if graphs == "PIECEWISE" and not compilation.splitting_ops_contain_attention():
        refuse(["CUDA graphs that are breakable, or not split at attention (use --enforce-eager)"])
    if graphs not in ("NONE", "PIECEWISE"):
        refuse(["full CUDA graphs (use cudagraph_mode PIECEWISE, or --enforce-eager)"])


def _obstacles_in_layer(layer: Any) -> Iterator[str]:
    impl = getattr(layer, "impl", layer)
    if (name := type(impl).__name__) not in _IMPLEMENTATIONS:
        yield f"the attention of {name} (use --attention-backend FLASH_ATTN or TRITON_ATTN)"
        return
    if impl.sliding_window not in (None, -1, (-1, -1)) or getattr(impl, "chunk_lookback", -1) >= 0:
        yield "sliding windows"
    if impl.alibi_slopes is not None:
        yield "ALiBi"
    if impl.kv_sharing_target_layer_name:
        yield "layers that read another's KV"


def check_layers(layers: Iterable[Any]) -> None:
    refuse(obstacle for layer in layers for obstacle in _obstacles_in_layer(layer))


def check_plain_softmax(layers: Iterable[Any]) -> None:
    """For UCM's own attention."""
    kinds = {"logits_soft_cap": "soft-capped logits", "sinks": "attention sinks"}
    for layer in layers:
        values = {name: getattr(layer.impl, field, None) for field, name in kinds.items()}
        refuse(name for name, value in values.items() if torch.is_tensor(value) or value)


def check_whole_blocks(caches: Iterable[torch.Tensor], blocks: int) -> None:
    if any(len(cache) != blocks for cache in caches):
        refuse(["a --block-size that the attention kernel splits"])


def block_tokens(kv_cache_manager: Any) -> int:
    return int(kv_cache_manager.coordinator.single_type_managers[0].block_size)


def shape_of(vllm_config: Any, kv_caches: Mapping[str, torch.Tensor], pages: Pages) -> Shape:
    """What all layers have in common."""
    layers = vllm_config.compilation_config.static_forward_context
    model = vllm_config.model_config
    kinds = {
        (cache.shape, cache.stride(), cache.dtype, impl.num_heads, impl.scale, type(impl))
        for name, cache in kv_caches.items()
        for impl in [layers[name].impl]
    }
    refuse(["layers that differ in their heads"] if len(kinds) > 1 else [])
    ((shape, _, dtype, query_heads, scale, _),) = kinds
    is_usual = len(shape) == 4 and shape[3] == 2 * model.get_head_size()
    if not is_usual or dtype != model.dtype or len(pages.segments) != len(kv_caches):
        refuse([f"a KV cache of {dtype} and shape {tuple(shape)}"])
    return Shape(shape[2], shape[1], query_heads, scale)


@torch.inference_mode()
def learn_packing(
    vllm_config: Any, name: str, cache: torch.Tensor, *, of_values: bool = False
) -> Packing:
    """Each CPU packs keys and values its own way, so marked ones are written to a page and looked
    for. The engine must not be using its tensors yet."""
    layer = vllm_config.compilation_config.static_forward_context[name]
    _, heads, tokens, both = cache.shape
    count, block = tokens * heads * both // 2, len(cache) - 1
    page = cache[block].as_strided((2 * count,), (1,))
    slots = torch.arange(block * tokens, (block + 1) * tokens, device=cache.device)
    numbers = torch.arange(count, device="cpu").view(tokens, heads, -1)
    found, unit = torch.zeros(2 * count, dtype=torch.int64, device="cpu"), 1
    while unit < count:
        marked = (numbers // unit % _MARKS + 1).to(cache.device, cache.dtype)
        pair = (marked * (not of_values), marked * of_values)
        page.zero_()
        layer.impl.do_kv_cache_update(layer, *pair, cache, slots)
        found += (page.cpu().long() - 1) * unit
        unit *= _MARKS
    page.zero_()
    marks, offsets = found.sort()
    offsets = offsets[count:].view(tokens, heads, -1)
    by_head = offsets[0, :, 0]
    by_token, by_channel = offsets[:, 0, 0] - by_head[0], offsets[0, 0] - by_head[0]
    sums = by_token[:, None, None] + by_head[:, None] + by_channel
    if not torch.equal(marks[count:], numbers.flatten()) or not torch.equal(offsets, sums):
        refuse([f"the way in which {type(layer.impl).__name__} packs KV on this machine"])
    return Packing(by_head.tolist(), by_token.tolist(), by_channel.tolist())


def find_tokens(metadata: Any, slots: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
    """The table row and the place in the batch of the tokens that are written to those slots. Only
    one of vLLM's runners tells a connector its order, and this needs no trip to the host."""
    of_any_layer = next(iter(get_forward_context().slot_mapping.values()))  # there is one group
    written = of_any_layer[: metadata.num_actual_tokens]
    is_there, tokens = (written == slots[:, None]).max(1)
    rows = torch.searchsorted(metadata.query_start_loc, tokens.int(), right=True) - 1
    is_right = is_there & (metadata.seq_lens[rows] == lengths)
    torch._assert_async(is_right.all(), "UCM's sparse requests are not in vLLM's batch")
    return torch.stack((rows, tokens), 1).int()


def positions_of(metadata: Any) -> torch.Tensor:
    """Of each token in its request, in int32."""
    ends = metadata.query_start_loc[1:]
    tokens = torch.arange(metadata.num_actual_tokens, dtype=ends.dtype, device=ends.device)
    rows = torch.searchsorted(ends, tokens, right=True).clamp(max=len(ends) - 1)
    return tokens.add((metadata.seq_lens[: len(ends)] - ends)[rows]).int()


def own_table(
    metadata: Any, block_tokens: int, rows: torch.Tensor, lengths: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Copies of the block table, and of the lengths with those of some rows replaced."""
    table = metadata.block_table[:, : -(-metadata.max_seq_len // block_tokens)]
    replaced = metadata.seq_lens.index_put((rows,), lengths.to(metadata.seq_lens.dtype))
    return table.clone(memory_format=torch.contiguous_format), replaced


class Replanner:
    """Makes a layer's metadata agree with the table and lengths that a method has given it."""

    def __init__(self, vllm_config: Any, layer: Any) -> None:
        self._dtype = vllm_config.model_config.dtype
        self._plan_on_cpu = None
        if type(layer.impl).__name__ == _CPU:
            self._plan_on_cpu = compat.cpu_kernels().cpu_attn_get_scheduler_metadata
            self._splits_kv = vllm.envs.VLLM_CPU_ATTN_SPLIT_KV

    def __call__(self, layer: Any, metadata: Any) -> None:
        """FlashAttention 3 makes a plan itself if it is given none, and Triton reads none."""
        impl = layer.impl
        metadata.scheduler_metadata = self._plan_on_cpu and self._plan_on_cpu(
            num_reqs=len(metadata.seq_lens),
            num_heads=impl.num_heads,
            num_kv_heads=impl.num_kv_heads,
            head_dim=impl.head_size,
            seq_lens=metadata.seq_lens,
            dtype=self._dtype,
            query_start_loc=metadata.query_start_loc,
            causal=metadata.causal,
            sliding_window_size=-1,
            isa=layer.isa,
            enable_kv_split=self._splits_kv,
            dynamic_causal=metadata.dynamic_causal,
            kv_cache_dtype=impl.kv_cache_dtype,
        )
