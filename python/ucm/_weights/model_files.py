"""Finds the files that vLLM reads for a model or an adapter, and that shape KV."""

import os
from pathlib import Path
from typing import Any

import huggingface_hub
from vllm import envs

from ucm._weights.checkpoints import checkpoint, checkpoint_of
from ucm._weights.file_digests import ModelFile, UnknownContentError
from ucm._weights.remote_code import remote_code
from ucm._weights.repos import Repo, find_repo

_PROCESSOR_CONFIGS = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
)
# These methods read a file even if config.json has a section, unless it has this key.
_QUANTISATION_KEYS = {"modelopt_mixed": "quantized_layers", "inkling2": "model"}
# Ultravox's config names the models that it is made of.
_OTHER_MODELS = ("audio_model_id", "text_model_id")
_ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin", "adapter_model.pt")


def _quantisation_configs(model_config: Any, load_config: Any) -> list[ModelFile]:
    config = model_config.hf_config
    if path := getattr(config, "quantization_config_file", None):
        return [Repo(Path()).file(path, role="quantisation")]
    if not (method := getattr(model_config, "quantization", None)):
        return []
    section = (
        getattr(config, "quantization_config", None)
        or getattr(getattr(config, "text_config", None), "quantization_config", None)
        or getattr(config, "compression_config", None)
    )
    if section and (method not in _QUANTISATION_KEYS or _QUANTISATION_KEYS[method] in section):
        return []
    repo = find_repo(model_config.model, model_config.revision, load_config.download_dir)
    return repo.by_name("*quant*_config.json")


def _media_configs(model_config: Any) -> list[ModelFile]:
    # --download-dir takes only what the weights' loader reads.
    files = find_repo(model_config.model, model_config.revision).by_name(*_PROCESSOR_CONFIGS)
    if scales := getattr(model_config.multimodal_config, "mm_encoder_fp8_scale_path", None):
        files.append(Repo(Path()).file(scales, role="encoder scales"))
    return files


def model_files(
    model_config: Any, load_config: Any, parallel_config: Any = None
) -> list[ModelFile]:
    """Only loaders with a file for each rank need `parallel_config`."""
    files = checkpoint(model_config, load_config, parallel_config)
    for key in _OTHER_MODELS:
        if other := getattr(model_config.hf_config, key, None):
            for file in checkpoint_of(other, load_config):
                file.role = f"{key} {file.role}"
                files.append(file)
    files += _quantisation_configs(model_config, load_config)
    media = getattr(model_config, "multimodal_config", None)
    takes_media = media is not None and not getattr(media, "language_model_only", False)
    if takes_media:
        files += _media_configs(model_config)
    return files + remote_code(model_config, takes_media)


def draft_files(model_config: Any, load_config: Any, parallel_config: Any) -> list[ModelFile]:
    files = model_files(model_config, load_config, parallel_config)
    # DFlash reads it, and so do the many drafters that derive from it.
    masks = find_repo(model_config.model, model_config.revision).by_name("mask_embedding.pt")
    return files + masks


def is_fetched_on_use(adapter_path: str) -> bool:
    """Whether a worker that loads the adapter first asks its hub for a newer one."""
    is_local = adapter_path.startswith(("/", "~")) or os.path.exists(adapter_path)
    return not is_local and (
        envs.VLLM_USE_MODELSCOPE or not huggingface_hub.constants.HF_HUB_OFFLINE
    )


def adapter_files(path: str) -> list[Path]:
    folder = find_repo(path).folder
    weights = [folder / name for name in _ADAPTER_WEIGHTS if (folder / name).is_file()]
    if not weights:
        raise UnknownContentError(f"{folder} lacks an adapter's weights")
    return [folder / "adapter_config.json", weights[0]]
