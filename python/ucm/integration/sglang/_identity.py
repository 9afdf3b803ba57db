"""All that shapes an SGLang server's KV, other than the request. SGLang's keys name none of it."""

import hashlib
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from sglang.srt.environ import envs

from ucm._ids import namespace
from ucm._inspection.descriptions import (
    as_json,
    flatten,
    has_length_dependent_rope,
    pick,
    short_digest,
)
from ucm._inspection.lost_hits import WEIGHTS
from ucm._inspection.model_notes import Note
from ucm._settings.config import ConnectorConfig, Options
from ucm._settings.store import lossy_codec
from ucm._weights.checkpoints import checkpoint_of
from ucm._weights.file_digests import ModelFile, UnknownContentError, digest_files
from ucm._weights.model_files import draft_files, model_files
from ucm._weights.repos import Repo
from ucm._weights.source import ModelSource
from ucm.integration.sglang._versions import minor_version

_FLAGS = """
    kv_cache_dtype indexer_kv_cache_dtype qsa_indexer_dtype model_impl modelopt_quant
    quantize_and_serve rl_quant_profile training_free_loop inkling2_loop_num_passes
    inkling2_loop_share_cache enable_deepseek_v4_fp4_indexer enable_fp4_indexer
    enable_dsa_fp4_indexer enable_encoder_swa_bounded_replay enable_decoder_swa_bounded_replay
    mamba_ssm_dtype enable_int8_mamba_checkpoint enable_linear_replayssm dllm_algorithm
    enable_precise_embedding_interpolation mm_process_config image_processor_backend
    enable_multimodal disable_multimodal speculative_algorithm prefill_attention_backend
    enable_deterministic_inference rl_on_policy_target
""".split()  # noqa: SIM905
# With these, some weights do not come from the model's files.
_OTHER_SOURCES = ("kt_weight_path", "modelopt_checkpoint_restore_path", "engram_config")


class Identity(NamedTuple):
    namespace: bytes
    note: Note


def _source(runner: Any) -> ModelSource:
    model, loading, flags = runner.model_config, runner.load_config, runner.server_args
    load_format = str(getattr(loading.load_format, "value", loading.load_format))
    return ModelSource(
        name=model.model_path,
        hf_config=model.hf_config,
        revision=model.revision,
        uses_modelscope=envs.SGLANG_USE_MODELSCOPE.get(),
        download_dir=loading.download_dir,
        load_format="hf" if load_format == "auto" else load_format,  # it never prefers Mistral's
        loader_options=loading.model_loader_extra_config,
        tensor_parallel_size=flags.tp_size,
        quantization=model.quantization,
        takes_media=model.is_multimodal,
        trust_remote_code=flags.trust_remote_code,
        auto_classes=frozenset(getattr(model.hf_config, "auto_map", None) or ()),
    )


def _files(runner: Any) -> list[ModelFile]:
    flags, source = runner.server_args, _source(runner)
    given = [name for name in _OTHER_SOURCES if getattr(flags, name)]
    if given := given + ["weight_cache_mode"] * (flags.weight_cache_mode != "off"):
        raise UnknownContentError(f"some weights come from --{given[0].replace('_', '-')}")
    files = draft_files(source) if runner.is_draft_worker else model_files(source)
    if patterns := getattr(runner.model, "allow_patterns_overrides", None):
        files += source.repo(source.name, source.revision, source.download_dir).by_name(*patterns)
    for other in getattr(runner.model, "secondary_weights", ()):
        files += checkpoint_of(other.model_or_path, source)
    if flags.quantization_param_path:
        files.append(Repo(Path()).file(flags.quantization_param_path, role="KV scales"))
    return files


def weights_digest(runners: Sequence[Any], options: Options, started_ns: int) -> bytes | str:
    """Or else why there is none."""
    if options.weights_id:
        return b"named " + options.weights_id.encode(errors="surrogatepass")
    try:
        return b"".join(digest_files(_files(runner), started_ns) for runner in runners)
    except Exception as error:  # no model's files, however odd, may stop the engine
        return f"{error}, and weights_id is not set"


def _describe(runner: Any) -> bytes:
    model = runner.model_config
    facts = {
        "config": model.hf_config,
        "text_config": model.hf_text_config,
        "attention_impl": type(runner.attn_backend).__qualname__,
        **pick(model, ("dtype", "quantization")),
        **pick(runner.server_args, _FLAGS),
    }
    if has_length_dependent_rope(model.hf_config):
        facts["context_length"] = model.context_len
    return as_json(facts)


def identify(runners: Sequence[Any], config: ConnectorConfig, weights: bytes) -> Identity:
    """The first runner is the target's, and any others a drafter's."""
    target, *drafts = map(_describe, runners)
    codec = lossy_codec(config.store)
    fields = {
        "sglang": minor_version().encode(),
        "weights": weights,
        "model": target,
        "draft": b"".join(drafts),
        "codec": (codec or "").encode(),
    }
    inputs = {
        WEIGHTS: short_digest(weights) + " (by weights_id)" * bool(config.options.weights_id),
        "SGLang": minor_version(),
        "compression": codec or "none or lossless",
        **({"draft model": short_digest(fields["draft"])} if drafts else {}),
        **flatten(target),
    }
    model, served_as = runners[0].model_config, runners[0].server_args.served_model_name
    names = [model.model_path, served_as or model.model_path]
    return Identity(namespace(fields), Note(names, str(model.dtype).removeprefix("torch."), inputs))


def adapter_digest(adapter: Any, server_args: Any) -> str:
    """Of the tensors that SGLang has read, so no later change to their files can mislead it."""
    settings = {
        **adapter.config.hf_config,
        **pick(server_args, ("lora_target_modules", "experts_shared_outer_loras")),
    }
    digest = hashlib.sha256(as_json(settings))
    tables = (layer.weights for layer in adapter.layers)
    for table in itertools.chain(
        tables, (adapter.embedding_layers, adapter.added_tokens_embeddings)
    ):
        for name, tensor in sorted(table.items()):
            digest.update(as_json([name, tensor.dtype, tensor.shape]))
            digest.update(tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
