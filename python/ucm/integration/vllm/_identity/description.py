"""All that decides which records an engine can hit, in words for its note."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from importlib import metadata
from typing import Any

from ucm._inspection.descriptions import as_json, flatten, pick, short_digest
from ucm._inspection.lost_hits import PRIVATE, WEIGHTS
from ucm._inspection.model_notes import OR, Note
from ucm._prefix.groups import Geometry
from ucm._prefix.messages import WorkerInfo
from ucm._settings.config import ConnectorConfig, Options
from ucm._settings.store import key_ids, lossy_codec
from ucm.integration.vllm._engine import kv_config
from ucm.integration.vllm._engine.compat import minor_version
from ucm.integration.vllm._identity import namespaces
from ucm.integration.vllm._identity.chains import ADAPTER_FIELDS

_EFFECTS = {"pages": "page layout", "groups": "layer groups", "by head": "packing of heads"}


def _listed(values: Any) -> str:
    return ", ".join(map(str, sorted(set(values))))


def _keying(
    vllm_config: Any, config: ConnectorConfig, geometry: Geometry, workers: Sequence[WorkerInfo]
) -> dict[str, str]:
    """What goes into block ids, record keys and records' places, but not into the namespace."""
    parts = [(part, info.heads_are_runs.get(part)) for info in workers for part in info.parts]
    split = _listed(f"{part.heads} of {part.total_heads}" for part, by_head in parts if not by_head)
    directories = [value for key, value in config.store if key.endswith("storage_backends")]
    keying = {
        "block size": _listed(group.block_tokens for group in geometry.groups),
        "chunk_tokens": str(geometry.record_tokens),
        "pipeline-parallel stages from layers": _listed(part.first_layer for part, _ in parts),
        "a drafter's lookahead of": str(geometry.lookahead),
        "storage_backends of length": str(len(directories) or 1),
        "encryption": OR.join(f"key {each}" for each in key_ids(config.store)) or "off",
    }
    if split:
        keying["a tensor-parallel share of KV heads of"] = split
    if vllm_config.model_config.multimodal_config:
        keying["trust_media_uuids"] = json.dumps(config.options.trust_media_uuids)
    if lora := vllm_config.lora_config:
        settings = flatten(as_json(pick(lora, ADAPTER_FIELDS)))
        keying |= {name: settings.get(name, "unset") for name in ADAPTER_FIELDS}
    return keying


def describe_engine(
    vllm_config: Any,
    config: ConnectorConfig,
    geometry: Geometry,
    workers: Sequence[WorkerInfo],
    attention_variant: bytes,
) -> Note:
    """All but the weights, whose digest may come later."""
    model, fields = vllm_config.model_config, namespaces.json_fields(vllm_config, workers)
    pages = "".join(page for info in workers for page in info.page_formats)
    draft = namespaces.draft_field(vllm_config)
    has_scales = any(info.kv_scales for info in workers)
    inputs = {
        "vLLM": minor_version(),
        "compression": lossy_codec(config.store) or "none or lossless",
        "hash": config.options.hash,
        "attention back end": _listed(re.findall(r"\w+Backend", pages)),
        "attention variant": attention_variant.decode(errors="replace"),
        "decode context parallelism": _listed(kv_config.token_splits(vllm_config)),
        "KV scales": short_digest(fields["scales"]) if has_scales else "",
        "draft model": short_digest(draft) if draft else "",
        **flatten(fields["cache"]),
        **flatten(fields["attention"]),
        **flatten(fields["model"]),
    }
    effects = {name: short_digest(fields[key]) for key, name in _EFFECTS.items()}
    # vLLM copies --dtype into the model's config.
    copies = [name for name in inputs if name.endswith((".dtype", ".torch_dtype"))]
    effects |= {name: inputs.pop(name) for name in copies}
    effects["UCM"] = next((each.version for each in metadata.distributions(name="ucm-kv")), "?")
    return Note(
        [str(model.model), str(model.served_model_name or model.model)],
        str(model.dtype).removeprefix("torch."),
        {name: value for name, value in inputs.items() if value},
        effects,
        _keying(vllm_config, config, geometry, workers),
    )


def with_weights(note: Note, digest: bytes, options: Options) -> Note:
    weights = short_digest(digest) + " (by weights_id)" * bool(options.weights_id)
    return replace(note, inputs={WEIGHTS: weights if digest else PRIVATE, **note.inputs})
