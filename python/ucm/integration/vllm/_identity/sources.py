"""Where vLLM takes a model or an adapter from."""

import os
from pathlib import Path
from typing import Any

import huggingface_hub
from vllm import envs

from ucm._weights.model_files import adapter_files_in
from ucm._weights.repos import find_repo
from ucm._weights.source import ModelSource


def _auto_classes(model_config: Any) -> frozenset[str]:
    """The Transformers back end builds `AutoModel`. For an unlisted architecture vLLM imports the
    rest too."""
    resolved = getattr(model_config, "_model_info", None)
    if resolved and not resolved.architecture.startswith("Transformers"):
        return frozenset()
    if resolved and model_config.architecture != resolved.architecture:
        return frozenset({"AutoModel"})
    return frozenset(getattr(model_config.hf_config, "auto_map", None) or ())


def source_of(model_config: Any, load_config: Any, parallel_config: Any = None) -> ModelSource:
    media = getattr(model_config, "multimodal_config", None)
    return ModelSource(
        name=model_config.model,
        hf_config=model_config.hf_config,
        revision=model_config.revision,
        uses_modelscope=envs.VLLM_USE_MODELSCOPE,
        download_dir=load_config.download_dir,
        load_format=str(load_config.load_format).lower(),
        loader_options=load_config.model_loader_extra_config,
        weights_name=model_config.model_weights,
        tensor_parallel_size=getattr(parallel_config, "tensor_parallel_size", 1),
        pipeline_parallel_size=getattr(parallel_config, "pipeline_parallel_size", 1),
        quantization=getattr(model_config, "quantization", None),
        takes_media=media is not None and not getattr(media, "language_model_only", False),
        encoder_scales=getattr(media, "mm_encoder_fp8_scale_path", None),
        trust_remote_code=model_config.trust_remote_code,
        code_revision=getattr(model_config, "code_revision", None),
        config_name=getattr(model_config, "hf_config_path", None),
        config_revision=getattr(model_config, "_hf_config_revision", None),
        auto_classes=_auto_classes(model_config),
    )


def is_fetched_on_use(adapter_path: str) -> bool:
    """Whether a worker that loads the adapter first asks its hub for a newer one."""
    is_local = adapter_path.startswith(("/", "~")) or os.path.exists(adapter_path)
    return not is_local and (
        envs.VLLM_USE_MODELSCOPE or not huggingface_hub.constants.HF_HUB_OFFLINE
    )


def adapter_files(path: str) -> list[Path]:
    return adapter_files_in(find_repo(path, in_modelscope=envs.VLLM_USE_MODELSCOPE).folder)
