"""Each kind of model as vLLM's planner sees it: a spec for each layer's cache."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from vllm.v1 import kv_cache_interface as kv
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.core.sched.output import SchedulerOutput

from harness.scripted_platform import write_model
from tests.scheduler.script import VOCABULARY

BLOCK, HEADS = 4, 2
HAS_MANAGER_CONFIGS = hasattr(kv, "ManagerConfig")  # from 0.35 on
HAS_DETACHED_CHECKPOINTS = hasattr(SchedulerOutput, "mamba_prefill_checkpoints")  # from 0.36 on


@dataclass(frozen=True)
class Layer:
    kind: str = "full"
    span: int = 0
    block: int = BLOCK
    latent: bool = False  # one head, which every rank holds
    draft: bool = False  # a token's KV depends on the next token too
    page: dict = field(default_factory=dict)
    compression: int = 1  # the tokens that share an entry. A ring holds them until it is written
    is_replayed: bool = False  # a window that vLLM computes again after a hit
    has_checkpoints: bool = False  # a state that can be written in mid-step
    spec_of: Callable | None = None  # a real model's own, in place of one built from `page`

    def first_needed(self, tokens):
        """The first position that the token after `tokens` reads."""
        if self.kind == "window":
            return max(0, tokens - self.span + 1)
        if self.kind == "ring":
            return tokens - tokens % self.compression
        return tokens - tokens % self.span if self.kind == "chunk" else 0


FULL, WINDOW, STATE = Layer(), Layer("window", 10), Layer("state")
LATENT = Layer(latent=True, page={"head_size": 8, "head_size_v": 0})
INDEXER = Layer(latent=True, page={"dtype": torch.uint8, "head_size": 8, "head_size_v": 0})
# Eight bytes of values, and then their scales.
QUANTISED = Layer(page={"dtype": torch.uint8, "head_size": 4, "state_content_bytes": 16})
CHECKPOINTED = Layer("state", has_checkpoints=True)
COMPRESSED = Layer(
    latent=True, compression=2, page={"head_size": 16, "head_size_v": 0, "tokens_per_state": 2}
)
RING = Layer("ring", latent=True, compression=2, page={"head_size": 8, "head_size_v": 0})
HALF_HEADS = {"head_size": 2, "head_size_v": 2}
MODELS = {
    "full": [FULL] * 4,
    "quantised": [QUANTISED] * 4,
    "latent": [LATENT, INDEXER] * 2,
    "window": [WINDOW] * 4,
    "window hybrid": [WINDOW, WINDOW, FULL] * 2,
    "wide window hybrid": [Layer("window", 40), FULL] * 2,
    "two block sizes": [Layer("window", 21, 2 * BLOCK, page=HALF_HEADS), FULL] * 2,
    "window within a block": [
        Layer("window", 5, page={"head_size": 16, "head_size_v": 16}),
        Layer(block=4 * BLOCK),
    ],
    "chunked-local hybrid": [Layer("chunk", 24), FULL] * 2,
    "state hybrid": [STATE, STATE, STATE, FULL] * 2,
    "latent state hybrid": [STATE, LATENT] * 2,
    "checkpointed state hybrid": [CHECKPOINTED, FULL] * 2,
    "pure state": [STATE] * 4,
    "ring hybrid": [RING, COMPRESSED] * 2,
    "stage without a group": [WINDOW, WINDOW, WINDOW, FULL],
}


def cache_spec(layer, vllm_config):
    """What a worker tells the planner of one layer."""
    if layer.spec_of:
        return layer.spec_of(vllm_config)
    if layer.kind == "state":
        return _state_spec(layer, vllm_config)
    heads = 1 if layer.latent else max(1, HEADS // vllm_config.parallel_config.tensor_parallel_size)
    page = {
        "block_size": layer.block,
        "num_kv_heads": heads,
        "max_tp_shards": 1 if layer.latent else None,
        "head_size": 4,
        "head_size_v": 4,
        "dtype": torch.float16,
        **layer.page,
    }
    policy, parameters = {
        "full": ("FullAttention", {}),
        "window": ("SlidingWindow", {"sliding_window": layer.span}),
        "chunk": ("ChunkedLocalAttention", {"attention_chunk_size": layer.span}),
        "ring": ("CircularBuffer", {}),
        "reference window": ("RSWA", {"rswa_window": layer.span}),
        "non-causal": ("FullAttention", {} if HAS_MANAGER_CONFIGS else {"non_causal": True}),
    }[layer.kind]
    if HAS_MANAGER_CONFIGS:
        spec = (kv.MLAAttentionSpec if layer.latent else kv.AttentionSpec)(**page)
        return getattr(managers, policy + "Manager").layer_config(spec, **parameters)
    is_mla = layer.latent and layer.kind == "full"
    return getattr(kv, "MLAAttentionSpec" if is_mla else policy + "Spec")(**page, **parameters)


def _state_spec(layer, vllm_config):
    page = {
        "block_size": vllm_config.cache_config.mamba_block_size,
        "shapes": ((6,),),
        "dtypes": (torch.float32,),
        "page_size_padded": vllm_config.cache_config.mamba_page_size_padded,
    }
    drafts = {"num_speculative_blocks": vllm_config.num_speculative_tokens}
    cache = vllm_config.cache_config
    if layer.has_checkpoints and HAS_DETACHED_CHECKPOINTS:
        drafts |= {"num_prefill_checkpoint_blocks": 1, "prefill_checkpoint_alignment": 1}
    if HAS_MANAGER_CONFIGS:
        return managers.MambaManager.layer_config(
            kv.MambaSpec(**page), enable_prefix_caching=cache.enable_prefix_caching, **drafts
        )
    return kv.MambaSpec(**page, mamba_cache_mode=cache.mamba_cache_mode, **drafts)


def model_folder(root, layers):
    folder = root / f"model-{layers}"
    return write_model(folder, layers=layers, heads=HEADS, vocabulary=VOCABULARY, positions=512)
