"""From a preset's settings to the kernels' description of its summaries."""

import typing

from ucm import _native
from ucm._errors import BadInputError
from ucm._native import DTYPES
from ucm._settings.sparse.presets import Settings, Sketch, Summary

_ALL_CHANNELS = 0.98  # upstream's rule


def check_shape(dtype: object, block_tokens: int, head_size: int) -> None:
    """Blend's and ReRoPE's kernels have the limits that those of the presets have."""
    measure(Sketch.model_validate({}), dtype, block_tokens, head_size)


def measure(
    settings: Settings, dtype: object, block_tokens: int, head_size: int
) -> _native.SparseModel:
    """All that does not depend on a rank's heads or memory."""
    if str(dtype) not in DTYPES:
        raise BadInputError(f"sparse attention does not support {dtype}: remove ucm_sparse_config")
    share = settings.blk_repre_dim_prune_ratio
    model = _native.SparseModel(
        dtype=DTYPES.index(str(dtype)),
        block_tokens=block_tokens,
        head_size=head_size,
        summary=typing.get_args(Summary).index(settings.summary),
        bits=settings.bits,
        channels=head_size if share >= _ALL_CHANNELS else max(1, round(share * head_size)),
        merge=settings.blk_repre_inner_token_merge,
        votes=settings.votes,
    )
    _native.check(_native.sparse_measure(model))
    return model


def summary_pages(model: _native.SparseModel, blocks: int) -> int:
    """One summary more is the calibration."""
    return int(-(-(blocks + 1) // model.page_summaries))
