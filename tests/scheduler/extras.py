"""Each thing beside its tokens that shapes a request's KV. Equal seeds give equal ones."""

import hashlib

import torch
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, MultiModalKwargsItem, PlaceholderRange

from tests.scheduler.engine import Extras


def salt(seed):
    return Extras({"cache_salt": f"tenant {seed}"}, {0: seed})


def adapter(root, seed):
    folder = root / f"adapter-{seed}"
    if not folder.exists():
        folder.mkdir()
        (folder / "adapter_config.json").write_text("{}")
        (folder / "adapter_model.safetensors").write_text(str(seed))
    return Extras({"lora_request": LoRARequest(folder.name, seed + 1, str(folder))}, {0: -seed - 1})


def image(seed, offset, length, name=None):
    """None of its tokens takes an encoder's output, since scripted models have no encoder."""
    name = name or hashlib.sha256(str(seed).encode()).hexdigest()
    place = PlaceholderRange(offset, length, torch.zeros(length, dtype=torch.bool))
    pixels = MultiModalKwargsItem.dummy()
    pixels["dummy"].data = torch.tensor([seed])
    item = MultiModalFeatureSpec(pixels, "image", name, place, name)
    return Extras({"mm_features": [item]}, {offset: seed})


def embeddings(prompt):
    rows = torch.tensor(prompt, dtype=torch.float32)[:, None].repeat(1, 16)
    return Extras({"prompt_token_ids": None, "prompt_embeds": rows}, {0: 1 << 20})
