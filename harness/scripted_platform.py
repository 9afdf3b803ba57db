"""A platform and a model for running vLLM's engine core over workers that compute nothing.

Importing this gives vLLM the platform, for the whole process. It has none of the CPU platform's
limits, such as no asynchronous scheduling, and it suits any build of vLLM.
"""

import json
import os
from pathlib import Path
from types import MappingProxyType
from typing import Any

os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", VLLM_LOGGING_LEVEL="ERROR")

import torch
import vllm.platforms


class ScriptedPlatform(vllm.platforms.Platform):
    _enum = vllm.platforms.PlatformEnum.OOT
    device_name = device_type = "cpu"

    @classmethod
    def import_kernels(cls) -> None:
        """There are none."""

    @classmethod
    def support_hybrid_kv_cache(cls) -> bool:
        return True

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return "scripted"

    @classmethod
    def get_device_total_memory(cls, device_id: int = 0) -> int:
        return 1 << 30


class ScriptedForCausalLM(torch.nn.Module):
    """Never built: vLLM only inspects its signatures."""

    supports_pp = supports_lora = True
    packed_modules_mapping = embedding_modules = MappingProxyType[str, Any]({})

    def __init__(self, vllm_config: Any, prefix: str = "") -> None: ...

    def embed_input_ids(self, input_ids: Any) -> None: ...

    def make_empty_intermediate_tensors(self, batch_size: int, dtype: Any, device: Any) -> None: ...

    def forward(self, input_ids: Any, positions: Any, intermediate_tensors: Any = None) -> None: ...

    def compute_logits(self, hidden_states: Any) -> None: ...


def write_model(folder: Path, *, layers: int, heads: int, vocabulary: int, positions: int) -> str:
    folder.mkdir(exist_ok=True)
    config = {
        "architectures": ["ScriptedForCausalLM"],
        "model_type": "llama",
        "num_hidden_layers": layers,
        "num_attention_heads": 4,
        "num_key_value_heads": heads,
        "hidden_size": 16,
        "vocab_size": vocabulary,
        "max_position_embeddings": positions,
    }
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


vllm.platforms._current_platform = ScriptedPlatform()
for _name in ("ScriptedForCausalLM", "EagleScriptedForCausalLM"):
    vllm.ModelRegistry.register_model(_name, ScriptedForCausalLM)
