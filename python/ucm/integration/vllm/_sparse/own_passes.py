"""Runs the model on tokens of UCM's choice, at any positions, with attention of UCM's own."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.forward_context import set_forward_context

from ucm._errors import StoreError

# Gets a layer's number, queries, keys and values, and its output to fill unless it is the last.
Attend = Callable[[int, Tensor, Tensor, Tensor, Tensor | None], None]


class _EndOfPassError(Exception):
    pass


class OwnPasses:
    def __init__(self, vllm_config: Any, model: Any, layers: Sequence[Any]) -> None:
        self._vllm_config = vllm_config
        self._model = model
        self._impls = [layer.impl for layer in layers]

    @torch.inference_mode()
    def run(self, tokens: Tensor, positions: Tensor, attend: Attend, last_layer: int) -> None:
        """With no metadata, vLLM writes no KV and calls no connector. Every rank must call this
        with the same tokens, and no more than a step may have."""

        def forward(number: int, _: Any, *tensors: Tensor, output: Tensor, **__: Any) -> None:
            query, key, value = tensors[:3]
            attend(number, query, key, value, None if number == last_layer else output)
            if number == last_layer:
                raise _EndOfPassError

        usual = [impl.forward for impl in self._impls]
        context = set_forward_context(
            None, self._vllm_config, num_tokens=len(tokens), skip_compiled=True
        )
        try:
            for number, impl in enumerate(self._impls):
                impl.forward = partial(forward, number)
            with context, suppress(_EndOfPassError):
                self._model(
                    input_ids=tokens,
                    positions=positions,
                    intermediate_tensors=None,
                    inputs_embeds=None,
                )
                raise StoreError(
                    f"the model ran without its attention layer {last_layer}: remove "
                    "ucm_sparse_config"
                )
        finally:
            for impl, each in zip(self._impls, usual, strict=True):
                impl.forward = each
