"""What Blend and ReRoPE need of vLLM: a model whose RoPE they can follow, and its pages."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ucm._errors import BadInputError
from ucm._transfer.pages import Pages
from ucm.integration.vllm._sparse import backends
from ucm.integration.vllm._sparse.own_passes import OwnPasses
from ucm.sparse import _model, _rotation
from ucm.sparse._attention import Attention, Caches, HostAttention
from ucm.sparse._kernels import upload

_ROPE_TYPES = ("default", "llama3", "yarn")
_PROBE_TOKENS = (11, 7, 5, 3)  # divisors of the vocabulary's size


def _rope_parameters(config: Any) -> list[Mapping[str, Any]]:
    """Some models have a set for each kind of layer."""
    given = getattr(config, "rope_parameters", None) or {}
    nested = [each for each in given.values() if isinstance(each, Mapping)]
    return nested or [given]


def _obstacles(vllm_config: Any) -> Iterator[str]:
    model = vllm_config.model_config
    if model.is_multimodal_model:
        yield "multimodal models"
    for parameters in _rope_parameters(model.hf_text_config):
        if (kind := parameters.get("rope_type", "default")) not in _ROPE_TYPES:
            yield f"RoPE of type {kind}"
    if getattr(model.hf_text_config, "dual_chunk_attention_config", None):
        yield "dual-chunk RoPE"
    if vllm_config.parallel_config.pipeline_parallel_size > 1:
        yield "pipeline parallelism"
    if vllm_config.parallel_config.data_parallel_size > 1:
        yield "data parallelism"
    if vllm_config.lora_config:  # its kernels go by the rows of vLLM's own last batch
        yield "--enable-lora"
    # It fetches each layer's weights during the one before, and our passes stop early.
    if vllm_config.offload_config.prefetch.offload_group_size:
        yield "--offload-group-size"


def check_model(vllm_config: Any) -> None:
    backends.refuse(_obstacles(vllm_config))
    model = vllm_config.model_config
    config, length = model.hf_text_config, model.max_model_len
    is_yarn = any(each.get("rope_type") == "yarn" for each in _rope_parameters(config))
    if not is_yarn and length > getattr(config, "max_position_embeddings", length):
        raise BadInputError(
            f"the model's RoPE ends before --max-model-len: add --hf-overrides "
            f"""'{{"max_position_embeddings": {length}}}'"""
        )


def training_length(vllm_config: Any) -> int:
    """The model's length before --hf-overrides."""
    from vllm.transformers_utils.config import get_config

    model = vllm_config.model_config
    config = get_config(
        model.hf_config_path or model.model,
        model.trust_remote_code,
        model.revision,
        model.code_revision,
        model.config_format,
    )
    if not (length := getattr(config.get_text_config(), "max_position_embeddings", None)):
        raise BadInputError("the model's config has no length: give ReRoPE a training_length")
    return int(length)


class Layers:
    """Made while the engine does not use its caches yet."""

    def __init__(self, vllm_config: Any, kv_caches: Mapping[str, Tensor]) -> None:
        self._vllm_config = vllm_config
        pages = Pages(kv_caches, len(next(iter(kv_caches.values()))))
        self.numbers = pages.shard_of
        context = vllm_config.compilation_config.static_forward_context
        self.modules = [context[name] for name in self.numbers]
        backends.check_plain_softmax(self.modules)
        shape = backends.shape_of(vllm_config, kv_caches, pages)
        self.scale = shape.scale
        layers, first = [kv_caches[name] for name in self.numbers], next(iter(self.numbers))
        _model.check_shape(layers[0].dtype, shape.block_tokens, layers[0].shape[3] // 2)
        self._caches = Caches(
            layers,
            backends.learn_packing(vllm_config, first, layers[0]),
            backends.learn_packing(vllm_config, first, layers[0], of_values=True),
            shape.query_heads,
        )

    def write(self, layer: int, keys: Tensor, values: Tensor, slots: Tensor) -> None:
        module, cache = self.modules[layer], self._caches.layers[layer]
        keys, values = keys.to(cache.dtype), values.to(cache.dtype)
        module.impl.do_kv_cache_update(module, keys, values, cache, slots)

    def open_attention(self, passes: OwnPasses, window: int) -> Attention:
        kind: type[Attention] = HostAttention
        if (device := self._caches.layers[0].device.type) == "cuda":
            from ucm.sparse._triton_attention import TritonAttention

            kind = TritonAttention
        elif device != "cpu":
            backends.refuse([f"Blend or ReRoPE on {device}"])
        length = self._vllm_config.model_config.max_model_len
        positions = _rotation.probe_positions(length - 1)
        keys = self._probe(passes, positions)
        try:
            rotation = _rotation.measure(keys, positions)
        except ValueError as what:
            raise backends.refusal(str(what)) from None
        return kind(self._caches, rotation, length, window)

    def _probe(self, passes: OwnPasses, positions: list[int]) -> list[_rotation.Keys]:
        """With no attention, a token has the same keys at every position, but for their RoPE."""
        words = self._vllm_config.model_config.get_vocab_size() // np.array(_PROBE_TOKENS)
        device = self._caches.layers[0].device
        tokens = upload(np.tile(words, len(positions)).astype(np.int32), device)
        repeated = upload(np.repeat(positions, len(words)), device)
        noted: list[list[Tensor]] = [[] for _ in self.modules]

        def note(layer: int, _: Tensor, keys: Tensor, __: Tensor, output: Tensor | None) -> None:
            noted[layer].append(keys.to("cpu", torch.float64))
            if output is not None:
                output.zero_()

        step = self._vllm_config.scheduler_config.max_num_batched_tokens
        for at in range(0, len(tokens), step):
            passes.run(tokens[at : at + step], repeated[at : at + step], note, len(noted) - 1)
        keys = (torch.cat(each).numpy() for each in noted)
        return [each.reshape(len(positions), -1, each.shape[-1]) for each in keys]
