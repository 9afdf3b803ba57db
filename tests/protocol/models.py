"""Each kind of model as vLLM's planner sees it: a spec for each layer's cache."""

import json
from dataclasses import dataclass, field

import torch
from vllm import ModelRegistry
from vllm.v1 import kv_cache_interface as kv
from vllm.v1.core import single_type_kv_cache_manager as managers

from tests.protocol.script import VOCABULARY

BLOCK, HEADS = 4, 2
HAS_MANAGER_CONFIGS = hasattr(kv, "ManagerConfig")  # from 0.35 on


@dataclass(frozen=True)
class Layer:
    kind: str = "full"
    span: int = 0
    block: int = BLOCK
    latent: bool = False  # one head, which every rank holds
    draft: bool = False  # a token's KV depends on the next token too
    page: dict = field(default_factory=dict)

    def first_needed(self, tokens):
        """The first position that the token after `tokens` reads."""
        if self.kind == "window":
            return max(0, tokens - self.span + 1)
        return tokens - tokens % self.span if self.kind == "chunk" else 0


FULL, WINDOW, STATE = Layer(), Layer("window", 10), Layer("state")
LATENT = Layer(latent=True, page={"head_size": 8, "head_size_v": 0})
INDEXER = Layer(latent=True, page={"dtype": torch.uint8, "head_size": 8, "head_size_v": 0})
# Eight bytes of values, and then their scales.
QUANTISED = Layer(page={"dtype": torch.uint8, "head_size": 4, "state_content_bytes": 16})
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
    "pure state": [STATE] * 4,
    "stage without a group": [WINDOW, WINDOW, WINDOW, FULL],
}


def cache_spec(layer, vllm_config):
    """What a worker tells the planner of one layer."""
    if layer.kind == "state":
        return _state_spec(vllm_config)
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
        "reference window": ("RSWA", {"rswa_window": layer.span}),
        "non-causal": ("FullAttention", {} if HAS_MANAGER_CONFIGS else {"non_causal": True}),
    }[layer.kind]
    if HAS_MANAGER_CONFIGS:
        spec = (kv.MLAAttentionSpec if layer.latent else kv.AttentionSpec)(**page)
        return getattr(managers, policy + "Manager").layer_config(spec, **parameters)
    return getattr(kv, "MLAAttentionSpec" if layer.latent else policy + "Spec")(
        **page, **parameters
    )


def _state_spec(vllm_config):
    page = {
        "block_size": vllm_config.cache_config.mamba_block_size,
        "shapes": ((6,),),
        "dtypes": (torch.float32,),
        "page_size_padded": vllm_config.cache_config.mamba_page_size_padded,
    }
    drafts = {"num_speculative_blocks": vllm_config.num_speculative_tokens}
    cache = vllm_config.cache_config
    if HAS_MANAGER_CONFIGS:
        return managers.MambaManager.layer_config(
            kv.MambaSpec(**page), enable_prefix_caching=cache.enable_prefix_caching, **drafts
        )
    return kv.MambaSpec(**page, mamba_cache_mode=cache.mamba_cache_mode, **drafts)


class ScriptedForCausalLM(torch.nn.Module):
    """Never built: vLLM only inspects its signatures."""

    supports_pp = True

    def __init__(self, vllm_config, prefix=""): ...

    def embed_input_ids(self, input_ids): ...

    def make_empty_intermediate_tensors(self, batch_size, dtype, device): ...

    def forward(self, input_ids, positions, intermediate_tensors=None): ...

    def compute_logits(self, hidden_states): ...


for _name in ("ScriptedForCausalLM", "EagleScriptedForCausalLM"):
    ModelRegistry.register_model(_name, ScriptedForCausalLM)


def model_folder(root, layers):
    folder = root / f"model-{layers}"
    folder.mkdir(exist_ok=True)
    config = {
        "architectures": ["ScriptedForCausalLM"],
        "model_type": "llama",
        "num_hidden_layers": layers,
        "num_attention_heads": 4,
        "num_key_value_heads": HEADS,
        "hidden_size": 16,
        "vocab_size": VOCABULARY,
        "max_position_embeddings": 512,
    }
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)
