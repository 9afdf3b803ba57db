"""A small model's KV for real texts, since random bytes do not compress."""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench.sparse.prompts import default_texts, load_tokenizer
from harness.server import SMALL_MODEL

_TOKENS = 1024


def load_model(name: str, dtype: str = "float32") -> Any:
    import transformers

    library: Any = transformers
    return library.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)


def prefill(model: Any, tokens: list[int]) -> Any:
    """By layer, head and token: the keys and then the values, as vLLM has them on a GPU."""
    import torch

    with torch.no_grad():
        cache = model.base_model(torch.tensor([tokens]), use_cache=True).past_key_values
    return torch.stack([torch.cat([each.keys[0], each.values[0]], -1) for each in cache.layers])


@functools.cache
def sample() -> NDArray[np.uint16]:
    """In bf16, by head of any layer, token and channel."""
    import torch

    model, tokenizer = load_model(SMALL_MODEL), load_tokenizer()
    texts = [tokenizer(text[: 8 * _TOKENS]).input_ids[:_TOKENS] for text in default_texts()]
    kv = torch.cat([prefill(model, tokens) for tokens in texts], 2).flatten(0, 1)
    return np.asarray(kv.bfloat16().view(torch.uint16))
