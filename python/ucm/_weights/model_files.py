"""Finds the files that an engine reads for a model or an adapter, and that shape KV."""

from pathlib import Path

from ucm._weights.checkpoints import checkpoint, checkpoint_of
from ucm._weights.file_digests import ModelFile, UnknownContentError
from ucm._weights.remote_code import remote_code
from ucm._weights.repos import Repo
from ucm._weights.source import ModelSource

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


def _quantisation_configs(source: ModelSource) -> list[ModelFile]:
    config = source.hf_config
    if path := getattr(config, "quantization_config_file", None):
        return [Repo(Path()).file(path, role="quantisation")]
    if not (method := source.quantization):
        return []
    section = (
        getattr(config, "quantization_config", None)
        or getattr(getattr(config, "text_config", None), "quantization_config", None)
        or getattr(config, "compression_config", None)
    )
    if section and (method not in _QUANTISATION_KEYS or _QUANTISATION_KEYS[method] in section):
        return []
    repo = source.repo(source.name, source.revision, source.download_dir)
    return repo.by_name("*quant*_config.json")


def model_files(source: ModelSource) -> list[ModelFile]:
    files = checkpoint(source)
    for key in _OTHER_MODELS:
        if other := getattr(source.hf_config, key, None):
            for file in checkpoint_of(other, source):
                file.role = f"{key} {file.role}"
                files.append(file)
    files += _quantisation_configs(source)
    if source.takes_media:  # --download-dir takes only what the weights' loader reads
        files += source.repo(source.name, source.revision).by_name(*_PROCESSOR_CONFIGS)
        if source.encoder_scales:
            files.append(Repo(Path()).file(source.encoder_scales, role="encoder scales"))
    return files + remote_code(source)


def draft_files(source: ModelSource) -> list[ModelFile]:
    files = model_files(source)
    # DFlash reads it, and so do the many drafters that derive from it.
    return files + source.repo(source.name, source.revision).by_name("mask_embedding.pt")


def adapter_files_in(folder: Path) -> list[Path]:
    weights = [folder / name for name in _ADAPTER_WEIGHTS if (folder / name).is_file()]
    if not weights:
        raise UnknownContentError(f"{folder} lacks an adapter's weights")
    return [folder / "adapter_config.json", weights[0]]
