"""Generated models: small, but with weights large enough that wrong KV moves the logprobs."""

from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers

VOCABULARY = 512

_SHAPE: dict[str, Any] = {
    "vocab_size": VOCABULARY,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "initializer_range": 0.08,
}
KINDS: dict[str, dict[str, Any]] = {
    "dense": {"model_type": "llama"},
    "hybrid": {
        "model_type": "gemma3_text",
        "head_dim": 64,
        "query_pre_attn_scalar": 64,
        "sliding_window": 160,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "tie_word_embeddings": False,  # tied, it repeats its last token whatever the KV
    },
}


def make_model(folder: Path, kind: str = "dense", **overrides: Any) -> Path:
    """Saves a model with four layers and a tokenizer. The weights are the same each time."""
    library: Any = transformers  # its types are partial, and differ between versions
    torch.manual_seed(0)
    config = library.AutoConfig.for_model(**_SHAPE | KINDS[kind] | overrides)
    library.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    words = tokenizers.models.WordLevel({f"t{n}": n for n in range(VOCABULARY)}, "t0")
    tokenizer = library.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words))
    tokenizer.save_pretrained(folder)
    return folder
