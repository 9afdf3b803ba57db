"""Tiny models of each kind, and drafters and adapters for the dense one."""

import json

import safetensors.torch
import torch
import transformers

from harness.models import make_model
from harness.server import has_gpu

WINDOW = 64
IMAGE_TOKEN, IMAGE_TOKENS = 2, 64
LATENT_ARGUMENTS = {
    # With MLA, vLLM's CPU kernel for RoPE gives wrong answers, which vary with a step's length.
    "compilation_config": {"custom_ops": ["all", "-rotary_embedding"]},
    # A CPU with AMX would get a back end that has no float32.
    **({} if has_gpu() else {"attention_backend": "CPU_MLA"}),
}

_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
_KINDS = {
    "latent": {
        "model_type": "deepseek_v2",
        **_EXPERTS,
        "first_k_dense_replace": 4,
        "num_key_value_heads": 4,
        "kv_lora_rank": 512,
        "q_lora_rank": None,
        "qk_rope_head_dim": 64,
        "qk_nope_head_dim": 128,
        "v_head_dim": 128,
    },
    "window": {"model_type": "mistral", "sliding_window": WINDOW},
    "window hybrid": {"kind": "hybrid", "sliding_window": WINDOW},
    "chunked local": {
        "model_type": "llama4_text",
        "head_dim": 64,
        "attention_chunk_size": 256,
        "intermediate_size_mlp": 512,
        "interleave_moe_layer_step": 8,
    },
    "gated delta": {
        "model_type": "qwen3_next",
        **_EXPERTS,
        "num_experts": 4,
        "shared_expert_intermediate_size": 64,
        "head_dim": 64,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 2,
    },
    "mamba hybrid": {
        "model_type": "granitemoehybrid",
        "layer_types": ["mamba", "attention"] * 2,
        "mamba_n_heads": 8,
        "mamba_d_head": 64,
        "mamba_d_state": 32,
        "mamba_chunk_size": 32,
        "num_local_experts": 0,
        "shared_intermediate_size": 256,
    },
    "mamba": {
        "model_type": "mamba2",
        "num_heads": 8,
        "head_dim": 64,
        "n_groups": 1,
        "state_size": 32,
        "chunk_size": 32,
    },
}


def make_kind(folder, kind, **changes):
    return make_model(folder, **_KINDS[kind] | changes)


def rewrite_weights(folder, change):
    file = folder / "model.safetensors"
    safetensors.torch.save_file(change(safetensors.torch.load_file(file)), file)
    return folder


def make_eagle(folder):
    """One layer, which is fed the dense model's hidden states."""

    def as_eagle(weights):
        layer = {
            name.removeprefix("model."): tensor
            for name, tensor in weights.items()
            if ".layers." in name and "input_layernorm" not in name
        }
        return {**layer, "fc.weight": torch.randn(256, 512) * 0.08}

    return rewrite_weights(make_model(folder, num_hidden_layers=1), as_eagle)


def make_vision_model(folder):
    config = transformers.LlavaConfig(
        text_config=transformers.AutoConfig.from_pretrained(make_model(folder)),
        vision_config=transformers.CLIPVisionConfig(
            hidden_size=64,
            intermediate_size=128,
            num_hidden_layers=2,
            num_attention_heads=2,
            image_size=64,
            patch_size=8,
        ),
        image_token_index=IMAGE_TOKEN,
        image_seq_length=IMAGE_TOKENS,
    )
    transformers.LlavaForConditionalGeneration(config).save_pretrained(folder)
    transformers.LlavaProcessor(
        transformers.CLIPImageProcessor(size={"shortest_edge": 64}, crop_size=64),
        transformers.AutoTokenizer.from_pretrained(folder),
        patch_size=8,
        vision_feature_select_strategy="default",
        image_token=f"t{IMAGE_TOKEN}",
        num_additional_image_tokens=1,
    ).save_pretrained(folder)
    # vLLM knows the encoder's weights only by the names that published checkpoints have.
    return rewrite_weights(
        folder,
        lambda weights: {
            name.replace("vision_tower.", "vision_tower.vision_model."): tensor
            for name, tensor in weights.items()
        },
    )


def make_adapter(folder, seed, modules=("v_proj",)):
    """A LoRA adapter that changes every layer's values."""
    torch.manual_seed(seed)
    weights = {
        f"base_model.model.model.layers.{layer}.self_attn.{module}.lora_{half}.weight": (
            torch.randn(shape) * 0.1
        )
        for layer in range(4)
        for module in modules
        for half, shape in (("A", (8, 256)), ("B", (256 if module == "q_proj" else 128, 8)))
    }
    safetensors.torch.save_file(weights, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": modules}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return str(folder)
