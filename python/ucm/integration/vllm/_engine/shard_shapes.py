"""What a layer's page holds, as far as compression needs to know."""

from typing import Any

import torch

from ucm._core import Element, ShardShape

_ELEMENTS = {torch.bfloat16: Element.BF16, torch.float16: Element.FP16}
# Their rows are a token's keys and then its values.
_BACKENDS_BY_TOKEN = {"FlashAttentionBackend", "FlashInferBackend", "TritonAttentionBackend"}


def shard_shape(
    tensors: list[torch.Tensor], num_blocks: int, spec: Any, backend: str
) -> ShardShape:
    # A recurrent state mixes types, and is never quantised: its error would grow with each token.
    if not hasattr(spec, "head_size") or len({each.dtype for each in tensors}) > 1:
        return ShardShape()
    element = _ELEMENTS.get(tensors[0].dtype, Element.OTHER)
    if len(tensors) > 1 or tensors[0].ndim != 4:
        return ShardShape(element)
    kernel_blocks, heads, _, channels = tensors[0].shape
    parts = kernel_blocks // num_blocks
    if heads > 1 and tensors[0].stride(1) < tensors[0].stride(2):
        return ShardShape.within_limits(element, parts, heads * channels)
    if backend == "CPUAttentionBackend":  # a head's keys, packed for the kernel, then its values
        return ShardShape.within_limits(element, 2 * parts * heads, channels // 2)
    has_keys_first = backend in _BACKENDS_BY_TOKEN and channels > spec.head_size
    return ShardShape.within_limits(
        element, parts * heads, channels, spec.head_size if has_keys_first else 0
    )
