"""How many bytes of KV a model's token takes, by its config.json."""

import json
from pathlib import Path
from typing import Any

from ucm._cli.terminal import CommandError
from ucm._cli.units import parse_size

_FIX = "give --bytes-per-token instead"


def _config_file(model: str) -> Path:
    path = Path(model).expanduser()
    if path.exists() or model.startswith(("/", ".", "~")):
        return path / "config.json" if path.is_dir() else path
    try:
        import huggingface_hub

        cached = huggingface_hub.try_to_load_from_cache(model, "config.json")
        is_cached = isinstance(cached, str)
        return Path(cached if is_cached else huggingface_hub.hf_hub_download(model, "config.json"))
    except Exception as error:  # its errors differ between releases, and from its HTTP library's
        raise CommandError(
            f"{model} is no folder, and the Hugging Face hub gave no config.json for it "
            f"({type(error).__name__}): correct --model, or {_FIX}"
        ) from None


def _attention_layers(config: dict[str, Any]) -> int:
    """UCM keeps every block of a sliding window. Recurrent states do not grow with the prompt."""
    if kinds := config.get("layer_types") or config.get("layers_block_type"):
        return sum("attention" in kind and "linear" not in kind for kind in kinds)
    if pattern := config.get("hybrid_override_pattern"):
        return int(pattern.count("*"))
    period = config.get("full_attention_interval") or config.get("attn_layer_period") or 1
    return int(config["num_hidden_layers"]) // int(period)


def _values_per_layer(config: dict[str, Any]) -> int:
    if rank := config.get("kv_lora_rank"):
        return int(rank) + int(config["qk_rope_head_dim"])
    heads = int(config["num_attention_heads"])
    head_size = config.get("head_dim") or config["hidden_size"] // heads
    return 2 * int(config.get("num_key_value_heads") or heads) * int(head_size)


def bytes_per_token(model: str | None, given: str | None) -> int | None:
    """A model's KV is taken to have 16 bits, as vLLM's has on a GPU unless told otherwise."""
    if given is not None:
        return parse_size("--bytes-per-token", given, bare_unit=1)
    if model is None:
        return None
    file = _config_file(model)
    try:
        config = json.loads(file.read_bytes())
        config = config.get("text_config") or config
        size = 2 * _attention_layers(config) * _values_per_layer(config)
    except OSError as error:
        raise CommandError(f"cannot read {file} ({error.strerror}): correct --model") from None
    except KeyError as error:
        raise CommandError(f"{file} has no {error}: {_FIX}") from None
    except (ValueError, TypeError, AttributeError, ArithmeticError) as error:
        raise CommandError(f"{file} is not a model's config ({error}): {_FIX}") from None
    if size <= 0:
        raise CommandError(f"{file} has no attention layer: {_FIX}")
    return size
