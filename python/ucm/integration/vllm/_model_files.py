"""Finds the files that vLLM loads a model or an adapter from."""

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
    "runai_streamer": ("*.safetensors",),
    "bitsandbytes": _WEIGHTS,
}
_TRAINING_STATE = ("training_args.", "optimizer.", "scheduler.", "scaler.", "rng_state")


def _folder(name: str, revision: Any = None, download_dir: str | None = None) -> Path:
    if (local := Path(name).expanduser()).exists():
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


def model_files(model_config: Any, load_config: Any) -> list[Path]:
    load_format = str(load_config.load_format).lower()
    if load_format not in _WEIGHTS_BY_FORMAT:
        raise UnknownContentError(f"the weights are loaded as {load_format!r}")
    name = model_config.model_weights or model_config.model
    folder = _folder(name, model_config.revision, load_config.download_dir)
    files = _weights_in(folder, _WEIGHTS_BY_FORMAT[load_format])
    # These choose among the weights, or say how to read them.
    companions = [
        "*.index.json",
        "*quant*.json",
        *(["*.py"] if model_config.trust_remote_code else []),
    ]
    return files + [file for pattern in companions for file in folder.glob(pattern)]


def adapter_files(path: str) -> list[Path]:
    folder = _folder(path)
    files = [file for file in folder.glob("*") if file.name.startswith(("adapter_", "new_embed"))]
    if len(files) < 2:
        raise UnknownContentError(f"{folder} lacks an adapter's config or weights")
    return sorted(files)
