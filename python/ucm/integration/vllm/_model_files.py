"""Finds the files that vLLM loads a model or an adapter from."""

import json
import os
from pathlib import Path
from typing import Any

import huggingface_hub

from ucm.integration.vllm._file_digests import UnknownContentError

# vLLM takes the first of these kinds that it finds.
_WEIGHTS = ("*.safetensors", "*.bin", "*.pt", "*.gguf")
_WEIGHTS_BY_FORMAT = {
    "auto": _WEIGHTS,
    "hf": _WEIGHTS,
    "gguf": ("*.gguf",),
    "pt": ("*.pt",),
    "mistral": ("*.safetensors",),
    "safetensors": ("*.safetensors",),
    "fastsafetensors": ("*.safetensors",),
    "instanttensor": ("*.safetensors",),
    "runai_streamer": ("*.safetensors",),
    "bitsandbytes": _WEIGHTS,
}
_TRAINING_STATE = ("training_args.", "optimizer.", "scheduler.", "scaler.", "rng_state")
# These choose among the weights, say how to read them, or turn media into the model's input.
_COMPANIONS = (
    "*.index.json",
    "*quant*.json",
    "processor_config.json",
    "video_preprocessor_config.json",
    "whisper-large-v3/*.safetensors",  # Kimi-Audio's encoder
)
# Ultravox's config names the models that it is made of.
_OTHER_MODELS = ("audio_model_id", "text_model_id")
_ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin", "adapter_model.pt")


def _folder(name: str, revision: Any = None, download_dir: str | None = None) -> Path:
    if (local := Path(os.path.expanduser(name))).exists():
        return local
    try:
        return Path(
            huggingface_hub.snapshot_download(
                name,
                revision=getattr(revision, "resolved", revision),
                cache_dir=download_dir,
                local_files_only=True,
                allow_patterns=[],
            )
        )
    except (OSError, ValueError):
        raise UnknownContentError(
            f"{name} is neither a folder nor in the Hugging Face cache"
        ) from None


def _weights_in(folder: Path, kinds: tuple[str, ...]) -> list[Path]:
    if folder.is_file():
        return [folder]
    for kind in kinds:
        if files := [
            file for file in folder.glob(kind) if not file.name.startswith(_TRAINING_STATE)
        ]:
            return files
    raise UnknownContentError(f"{folder} holds no weight files")


def _chosen(folder: Path, files: list[Path], load_format: str) -> list[Path]:
    """Those of the weight files that vLLM's default loader reads."""
    consolidated = [file for file in files if file.match("consolidated*.safetensors")]
    if consolidated and load_format in ("auto", "mistral"):
        return consolidated
    index = folder / "model.safetensors.index.json"
    if files[0].suffix != ".safetensors" or not index.is_file():
        return files
    try:
        names = set(json.loads(index.read_bytes())["weight_map"].values())
        return [folder / name for name in names]
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        raise UnknownContentError(f"{index} is not an index of weights") from None


def _checkpoint(folder: Path, load_format: str) -> list[Path]:
    files = _weights_in(folder, _WEIGHTS_BY_FORMAT[load_format])
    chosen = _chosen(folder, files, load_format)
    # Other loaders read them all, so all count. The chosen count twice, because names do not count
    # and a spare file may trade names with one of them.
    if set(chosen) != set(files):
        files += chosen
    return files + [file for pattern in _COMPANIONS for file in folder.glob(pattern)]


def model_files(model_config: Any, load_config: Any) -> list[Path]:
    load_format = str(load_config.load_format).lower()
    if load_format not in _WEIGHTS_BY_FORMAT:
        raise UnknownContentError(f"the weights are loaded as {load_format!r}")
    name = model_config.model_weights or model_config.model
    folder = _folder(name, model_config.revision, load_config.download_dir)
    files = _checkpoint(folder, load_format)
    if model_config.trust_remote_code:
        files += folder.glob("*.py")
    for key in _OTHER_MODELS:
        if other := getattr(model_config.hf_config, key, None):
            files += _checkpoint(_folder(other, None, load_config.download_dir), load_format)
    return files


def is_fetched_on_use(adapter_path: str) -> bool:
    """Whether a worker that loads the adapter first asks the Hub for a newer one."""
    is_local = adapter_path.startswith(("/", "~")) or os.path.exists(adapter_path)
    return not is_local and not huggingface_hub.constants.HF_HUB_OFFLINE


def adapter_files(path: str) -> list[Path]:
    folder = _folder(path)
    weights = [folder / name for name in _ADAPTER_WEIGHTS if (folder / name).is_file()]
    if not weights:
        raise UnknownContentError(f"{folder} lacks an adapter's weights")
    return [folder / "adapter_config.json", weights[0]]
