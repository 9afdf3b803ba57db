"""The digest of all that shapes KV other than the request. It holds no name, path or TP size."""

import secrets
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import torch

from ucm._background import after
from ucm._ids import namespace
from ucm._inspection.descriptions import as_json, has_length_dependent_rope, pick
from ucm._prefix.messages import WorkerInfo
from ucm._settings.config import Options
from ucm._transfer.pages import KVCaches, tensors_of
from ucm.integration.vllm._engine.compat import minor_version
from ucm.integration.vllm._identity.model_digest import draft_model, weights_digest
from ucm.logger import init_logger

logger = init_logger(__name__)

_MODEL_FIELDS = (
    "dtype",
    "quantization",
    "quantization_config",
    "disable_sliding_window",
    "model_impl",
    "code_revision",
    "model_class_overrides",
    "convert_type",
    "hf_image_processor_config",
)
_MEDIA_FIELDS = (
    "mm_processor_kwargs",
    "media_io_kwargs",
    "video_pruning_rate",
    "video_pruning_method",
    "mm_encoder_attn_dtype",
)
_CACHE_FIELDS = (
    "cache_dtype",
    "kv_cache_dtype_skip_layers",
    "kv_sharing_fast_prefill",
    "kv_cache_layout",
    "use_replayssm",
    "use_kda_recoverssm",
)
_ATTENTION_FIELDS = ("use_non_causal", "indexer_kv_dtype")


class Identity(NamedTuple):
    namespace: bytes
    weights: bytes = b""  # their digest, unless the namespace is private to this run


def describe_model(model: Any) -> bytes:
    facts = {
        "config": model.hf_config,
        "text_config": model.hf_text_config,
        **pick(model, _MODEL_FIELDS),
        **pick(model.multimodal_config, _MEDIA_FIELDS),
    }
    if has_length_dependent_rope(model.hf_config):
        facts["max_model_len"] = model.max_model_len
    return as_json(facts)


def private_epoch(reason: object) -> bytes:
    logger.warning(
        "the cache is private to this run, so nothing will hit after a restart: %s", reason
    )
    return secrets.token_bytes(16)


def _groups(workers: Sequence[WorkerInfo]) -> list[set[str]]:
    """The layers of each group, over all pipeline stages."""
    by_group = zip(*(info.layer_names for info in workers), strict=True)
    return [set().union(*stages) for stages in by_group]


def _groups_by_head(workers: Sequence[WorkerInfo]) -> set[tuple[int, bool]]:
    """Engines split each other's records only if both pack their pages head by head."""
    shares = (share for info in workers for share in info.heads_are_runs.items())
    return {(part.group, by_head) for part, by_head in shares}


def json_fields(vllm_config: Any, workers: Sequence[WorkerInfo]) -> dict[str, bytes]:
    return {
        "model": describe_model(vllm_config.model_config),
        "cache": as_json(pick(vllm_config.cache_config, _CACHE_FIELDS)),
        "attention": as_json(pick(vllm_config.attention_config, _ATTENTION_FIELDS)),
        "pages": as_json({page for info in workers for page in info.page_formats}),
        "groups": as_json(_groups(workers)),
        "by head": as_json(_groups_by_head(workers)),
        "scales": as_json({repr(scale) for info in workers for scale in info.kv_scales.items()}),
    }


def draft_field(vllm_config: Any) -> bytes:
    if not (draft := draft_model(vllm_config)):
        return b""
    drafting = as_json(pick(vllm_config.speculative_config, ("method", "kv_cache_dtype")))
    return drafting + describe_model(draft)


def engine_namespace(
    vllm_config: Any, options: Options, workers: Sequence[WorkerInfo], variant: bytes = b""
) -> Future[Identity]:
    """It is done on return unless much is left to hash, and never holds an error."""
    fields = {"vllm": minor_version().encode(), **json_fields(vllm_config, workers)}
    if variant:
        fields["variant"] = variant
    if draft := draft_field(vllm_config):
        fields["draft"] = draft
    weights = weights_digest(vllm_config, options, meanwhile="requests miss")

    def finish() -> Identity:
        if reason := weights.exception():
            return Identity(namespace({**fields, "epoch": private_epoch(reason)}, options.hash))
        digest = weights.result()
        return Identity(namespace({**fields, "weights": digest}, options.hash), digest)

    return after(weights, finish)


def _parts_of_state(layer: Any) -> tuple[Any, ...]:
    """A state's page is plain bytes, of one size however its parts are arranged."""
    if not hasattr(layer, "get_state_shape"):
        return ()
    return *layer.get_state_shape(), *layer.get_state_dtype()


def page_formats(kv_caches: KVCaches, layers: Mapping[str, Any]) -> list[str]:
    """Each different way in which a layer packs one head of a block."""
    formats = set()
    for name, cache in kv_caches.items():
        layer = layers.get(name)
        backend = getattr(layer, "attn_backend", None)
        packing = (
            getattr(backend, "__qualname__", None),
            type(getattr(layer, "impl", None)).__qualname__,
            getattr(layer, "isa", None),  # vLLM's CPU kernels pack keys by instruction set
            *_parts_of_state(layer),
        )
        for tensor in tensors_of(name, cache):
            shape = tensor.shape[2:] if tensor.ndim == 4 else tensor.shape[-2:]
            formats.add(repr((*packing, tensor.device.type, str(tensor.dtype), tuple(shape))))
    return sorted(formats)


def kv_scales(kv_caches: KVCaches, layers: Mapping[str, Any]) -> dict[str, list[float]]:
    scales = {}
    for name in kv_caches:
        tensors = [getattr(layers.get(name), kind, None) for kind in ("_k_scale", "_v_scale")]
        values = [
            value
            for tensor in tensors
            if isinstance(tensor, torch.Tensor)
            for value in tensor.flatten().tolist()
        ]
        if any(value != 1 for value in values):
            scales[name] = values
    return scales
