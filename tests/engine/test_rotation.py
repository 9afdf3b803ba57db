"""The RoPE that UCM measures, on keys that vLLM's own modules have turned."""

import numpy as np
import pytest
import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.rotary_embedding import get_rope

from ucm.sparse._rotation import measure, probe_positions

SIZE, LENGTH = 128, 131072
ORIGINAL = {"original_max_position_embeddings": LENGTH // 16, "factor": 16.0}
KINDS = {
    "default": {},
    "partial": {"partial_rotary_factor": 0.25},
    "llama3": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL},
    "yarn": {"rope_type": "yarn", **ORIGINAL},
}
POSITIONS = probe_positions(LENGTH - 1)


def keys_at(positions, kind="default", in_halves=True, dtype=torch.float32, theta=5e5):
    with set_current_vllm_config(VllmConfig()):
        rope = get_rope(SIZE, LENGTH, in_halves, {"rope_theta": theta, **KINDS[kind]}, dtype)
    plain = torch.randn(8 * SIZE, generator=torch.Generator().manual_seed(0)).to(dtype)
    turned, _ = rope.forward_native(torch.tensor(positions), plain.repeat(len(positions), 1))
    return turned.double().view(len(positions), -1, SIZE).numpy()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("in_halves", [True, False], ids=["halves", "neighbours"])
@pytest.mark.parametrize("kind", KINDS)
def test_it_moves_a_key_to_where_the_model_would_have_put_it(kind, in_halves, dtype):
    rotation = measure([keys_at(POSITIONS, kind, in_halves, dtype)], POSITIONS)
    start, end = keys_at([77, 99_999], kind, in_halves)[..., rotation.order]
    cosines, sines = np.split(rotation.turns([99_999 - 77])[0], 2)
    x, y = np.split(start, 2, -1)
    moved = np.hstack((x * cosines - y * sines, y * cosines + x * sines))
    assert np.linalg.norm(moved - end) < 0.005 * np.linalg.norm(end)


def test_layers_with_no_rope_or_another_are_named():
    usual = keys_at(POSITIONS)
    for other in (keys_at([0] * len(POSITIONS)), keys_at(POSITIONS, theta=1e4)):
        with pytest.raises(ValueError, match="unequal RoPE, such as 0 and 2"):
            measure([usual, usual, other], POSITIONS)


def test_keys_that_change_otherwise_are_named():
    scaled = keys_at(POSITIONS) * np.linspace(1, 2, SIZE)
    switching = np.where(
        np.array(POSITIONS)[:, None, None] < 4096, keys_at(POSITIONS), keys_at(POSITIONS, "yarn")
    )
    for keys in (scaled, switching, keys_at(POSITIONS) * np.nan):
        with pytest.raises(ValueError, match="by more than a rotation"):
            measure([keys], POSITIONS)
