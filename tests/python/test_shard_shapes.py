from types import SimpleNamespace

import pytest
import torch

from ucm._core import Element, ShardShape
from ucm.integration.vllm._engine.shard_shapes import shard_shape

BLOCKS, ATTENTION, FLASH = 3, SimpleNamespace(head_size=64), "FlashAttentionBackend"


def pages(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


@pytest.mark.parametrize(
    ("tensor", "backend", "expected"),
    [
        (pages(3, 2, 16, 128), FLASH, (Element.BF16, 2, 128, 64)),
        (pages(6, 2, 16, 96, dtype=torch.float16), FLASH, (Element.FP16, 4, 96, 64)),
        (pages(3, 16, 2, 128).transpose(1, 2), FLASH, (Element.BF16, 1, 256, 0)),
        (pages(3, 2, 16, 128), "CPUAttentionBackend", (Element.BF16, 4, 64, 0)),
        (pages(3, 1, 16, 576), "FlashMLABackend", (Element.BF16, 1, 576, 0)),
        (pages(3, 2, 16, 128, dtype=torch.uint8), FLASH, (Element.OTHER, 2, 128, 64)),
        (pages(2, 3, 16, 2, 64), FLASH, (Element.BF16, 0, 0, 0)),
        (pages(3, 1, 1, 70_000), "Another", (Element.BF16, 0, 0, 0)),
    ],
)
def test_keys_are_named_only_where_a_row_is_known_to_start_with_them(tensor, backend, expected):
    assert shard_shape([tensor], BLOCKS, ATTENTION, backend) == expected


def test_a_recurrent_state_has_no_type_to_be_quantised_by():
    assert shard_shape([pages(3, 2, 16, 128)], BLOCKS, SimpleNamespace(), "") == ShardShape()
