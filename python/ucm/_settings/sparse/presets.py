"""Each preset's keys, and which blocks it keeps. See docs/reference/sparse-methods.md."""

import math
import sys
from abc import abstractmethod
from typing import ClassVar, Literal, NamedTuple, Self

import pydantic
from pydantic import AliasChoices, Field

from ucm._settings.sparse.options import MethodOptions

NEVER = sys.maxsize
Summary = Literal["sketch", "mean", "hash", "pruned"]  # in the order of enum ucm_summary
_MAX_VOTES = 64
_ROUNDING = 1e-9  # 0.3 * 10 is a little under 3


class Budget(NamedTuple):
    """Of the blocks from `first` up to `end`, `keep` are attended to, as are all the others."""

    first: int
    end: int
    keep: int

    @property
    def dropped(self) -> int:
        return self.end - self.first - self.keep


def _up(value: float) -> int:
    return math.ceil(value - _ROUNDING)


class Settings(MethodOptions):
    never_waits: ClassVar[bool] = False
    takes_votes: ClassVar[bool] = False
    chooses_among_generated: ClassVar[bool] = True

    sparse_ratio: float = Field(0.25, gt=0, le=1)
    min_tokens: int = Field(2048, ge=0)
    init_window_sz: int = Field(1, ge=0)
    local_window_sz: int = Field(2, ge=1)
    offload: bool = False
    wait_for_selection: bool = True
    retrieval_stride: int = Field(1, ge=1, le=_MAX_VOTES)
    summary: Summary = "sketch"
    bits: int = 2
    blk_repre_dim_prune_ratio: float = Field(0.25, gt=0, le=1)
    blk_repre_inner_token_merge: int = Field(2, ge=1, le=1024)

    @pydantic.field_validator("summary", mode="before")
    @classmethod
    def _also_by_preset(cls, value: object) -> object:
        if not isinstance(value, str):
            return value
        owners = {name.lower(): kind.model_fields["summary"] for name, kind in PRESETS.items()}
        name = value.strip().lower()
        return owners[name].default if name in owners else name

    @pydantic.field_validator("bits")
    @classmethod
    def _two_or_four(cls, value: int) -> int:
        if value not in (2, 4):
            raise ValueError("it must be 2 or 4")
        return value

    @abstractmethod
    def _budget(self, tokens: int, block_tokens: int) -> Budget: ...

    def budget(self, prompt_tokens: int, tokens: int, block_tokens: int) -> Budget | None:
        """For the step in which a request has `tokens`. None: it attends to all."""
        if tokens <= self.exact_tokens(prompt_tokens, block_tokens):
            return None
        counted = tokens if self._grows else prompt_tokens
        budget = self._budget(counted, block_tokens)
        return budget if budget.dropped > 0 else None

    def exact_tokens(self, prompt_tokens: int, block_tokens: int) -> int:
        if self._grows:
            return NEVER if self._keeps_all else max(prompt_tokens, self.min_tokens - 1)
        is_long = prompt_tokens >= self.min_tokens
        drops = not self._keeps_all and self._budget(prompt_tokens, block_tokens).dropped > 0
        return prompt_tokens if is_long and drops else NEVER

    def source_layer(self, layer: int) -> int | None:
        """The layer whose selection this one uses. None: it is dense."""
        return layer

    def spare_slots(self, keep: int) -> int:
        return 0

    def min_batch(self) -> int:
        """With fewer long requests in a step, they all stay dense."""
        return 1

    @property
    def votes(self) -> int:
        return self.retrieval_stride if self.takes_votes else 1

    @property
    def _grows(self) -> bool:
        """Offloaded requests keep their generated blocks, so they attend to them all."""
        return self.chooses_among_generated and not self.offload

    @property
    def _keeps_all(self) -> bool:
        return self.sparse_ratio == 1

    def _has(self, key: str) -> bool:
        return key in self.model_fields_set

    def _with_windows(self, blocks: int, kept: int) -> Budget:
        """`kept` includes the windows."""
        middle = max(1, kept - self.init_window_sz - self.local_window_sz)
        return Budget(self.init_window_sz, blocks - self.local_window_sz, middle)


class Sketch(Settings):
    def _budget(self, tokens: int, block_tokens: int) -> Budget:
        blocks = _up(tokens / block_tokens)
        return self._with_windows(blocks, _up(self.sparse_ratio * blocks))


class ESA(Settings):
    chooses_among_generated = False

    sparse_ratio: float = Field(0.3, gt=0, le=1)
    min_tokens: int = Field(0, ge=0)
    min_blocks: int = Field(4, ge=0)
    wait_for_selection: bool = False
    retrieval_stride: int = Field(5, ge=1, le=_MAX_VOTES)
    summary: Summary = "mean"

    def _budget(self, tokens: int, block_tokens: int) -> Budget:
        end = _up(tokens / block_tokens) - self.local_window_sz
        middle = end - self.init_window_sz
        ratio = self.sparse_ratio if tokens >= self.min_blocks * block_tokens else 1
        return Budget(self.init_window_sz, end, max(1, math.floor(ratio * middle + _ROUNDING)))


class GSA(Settings):
    never_waits = True

    sparse_ratio: float = Field(0.3, gt=0, le=1)
    min_tokens: int = Field(8400, ge=0)
    min_kept_tokens: int = Field(4096, ge=0)
    max_kept_tokens: int = Field(6144, ge=1)
    prefetch_blocks: int | None = Field(None, ge=1)
    wait_for_selection: bool = False
    retrieval_stride: int = Field(3, ge=1, le=_MAX_VOTES)
    summary: Summary = "mean"

    def _budget(self, tokens: int, block_tokens: int) -> Budget:
        blocks = _up(tokens / block_tokens)
        kept = _up(self.sparse_ratio * blocks)
        if self._has("min_kept_tokens") or not self._has("sparse_ratio"):
            kept = max(kept, _up(self.min_kept_tokens / block_tokens))
        if self._has("max_kept_tokens") or not self._has("sparse_ratio"):
            kept = min(kept, self.max_kept_tokens // block_tokens)
        return self._with_windows(blocks, kept)

    def spare_slots(self, keep: int) -> int:
        if self.wait_for_selection:
            return 0
        return min(keep, self.prefetch_blocks or _up(keep / 4))

    @property
    def _keeps_all(self) -> bool:
        return self.sparse_ratio == 1 and not self._has("max_kept_tokens")


class GSAOnDevice(Settings):
    unneeded_keys = frozenset(
        {
            "hash_bits",
            "hash_weight_type",
            "hash_weight",
            "chunk_size",
            "chunk_repre_method",
            "top_k_ratio_per_layer",
            "top_k_index_reuse",
            "must_select_blocks",
            "vllm_hash_attention_reduction_head_num",
            "npu_seq_len_threshold",
            "npu_concurrency_threshold",
        }
    )

    min_tokens: int = Field(
        2048,
        ge=0,
        validation_alias=AliasChoices("min_tokens", "seq_len_threshhold", "gpu_seq_len_threshold"),
    )
    local_window_sz: int = Field(4, ge=1)
    summary: Summary = "hash"
    vllm_hash_attention_topk: int = Field(2048, ge=1)
    vllm_hash_attention_rollback_layers: list[pydantic.NonNegativeInt] | None = None
    vllm_hash_attention_skip_layers: list[bool] | None = None
    gpu_concurrency_threshold: int = Field(1, ge=0)

    @pydantic.model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self._has("sparse_ratio") and self._has("vllm_hash_attention_topk"):
            raise ValueError("give sparse_ratio or vllm_hash_attention_topk, not both")
        skips = any(self.vllm_hash_attention_skip_layers or ())
        if self.offload and (self.vllm_hash_attention_rollback_layers or skips):
            raise ValueError(
                "with offload every layer selects: remove its rollback and skip layers"
            )
        if self.offload and self.gpu_concurrency_threshold > 1:
            raise ValueError(
                "an offloaded request cannot be dense: remove gpu_concurrency_threshold"
            )
        return self

    def _budget(self, tokens: int, block_tokens: int) -> Budget:
        blocks = _up(tokens / block_tokens)
        if self._has("sparse_ratio"):
            return self._with_windows(blocks, _up(self.sparse_ratio * blocks))
        return self._with_windows(blocks, self.vllm_hash_attention_topk // block_tokens)

    def source_layer(self, layer: int) -> int | None:
        """Unless they are given, the first two layers are dense and each odd one reuses."""
        dense, skips = (
            self.vllm_hash_attention_rollback_layers,
            self.vllm_hash_attention_skip_layers,
        )
        if self.offload:
            return layer
        if layer in ([0, 1] if dense is None else dense):
            return None
        reuses = layer % 2 == 1 if skips is None else layer < len(skips) and skips[layer]
        earlier = self.source_layer(layer - 1) if reuses and layer > 0 else None
        return layer if earlier is None else earlier

    def min_batch(self) -> int:
        return self.gpu_concurrency_threshold


class KVStarMultiStep(Settings):
    takes_votes = True
    chooses_among_generated = False

    min_tokens: int = Field(0, ge=0)
    wait_for_selection: bool = False
    retrieval_stride: int = Field(8, ge=1, le=_MAX_VOTES)
    summary: Summary = "pruned"

    def _budget(self, tokens: int, block_tokens: int) -> Budget:
        end = tokens // block_tokens - self.local_window_sz
        keep = _up(self.sparse_ratio * (end - self.init_window_sz))
        return Budget(self.init_window_sz, end, max(1, keep))


PRESETS: dict[str, type[Settings]] = {
    kind.__name__: kind for kind in (Sketch, ESA, GSA, GSAOnDevice, KVStarMultiStep)
}
