"""ReRoPE: a key that is further back than the window counts as just that far."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ucm._errors import BadInputError
from ucm._settings.config import config_of
from ucm._settings.sparse.presets import NEVER
from ucm._settings.sparse.rerope import ReRoPESettings
from ucm.integration.vllm._sparse import backends, rope
from ucm.integration.vllm._sparse.own_passes import OwnPasses
from ucm.logger import init_logger
from ucm.sparse._attention import Attention, Tokens
from ucm.sparse.base import UcmSparseBase, UcmSparseRole

logger = init_logger(__name__)


class ReRoPE(UcmSparseBase):
    _needs_model = True
    _attention: Attention

    def __init__(self, vllm_config: Any, role: UcmSparseRole) -> None:
        super().__init__(vllm_config, role)
        chosen = config_of(vllm_config).sparse
        assert chosen
        settings = chosen.settings
        assert isinstance(settings, ReRoPESettings)
        rope.check_model(vllm_config)
        if vllm_config.compilation_config.pass_config.fuse_attn_quant:
            raise backends.refusal("ReRoPE with fuse_attn_quant")
        trained = settings.training_length or rope.training_length(vllm_config)
        self._window = settings.window or trained // 2
        if self._window > trained:
            raise BadInputError(
                f"ReRoPE's window of {self._window} is past the training length of {trained}: "
                "give half of that or less"
            )
        self._log_base = trained if settings.log_n else None
        self._tokens: Tokens | None = None
        if role is UcmSparseRole.SCHEDULER:
            logger.info(
                "ReRoPE: a window of %d, for a training length of %d, %s log-n scaling",
                *(self._window, trained, "with" if settings.log_n else "without"),
            )

    def _kv_variant(self) -> bytes:
        return f"ReRoPE {self._window} {self._log_base}".encode()

    def request_begin(self, request_id: str, prompt_token_ids: list[int]) -> None:
        """All requests are treated alike."""

    def exact_tokens(self, request: Any) -> int:
        """Its KV depends on nothing but the tokens, and has a namespace of its own."""
        return NEVER

    def register_kv_caches(self, kv_caches: Mapping[str, Tensor]) -> None:
        self._layers = rope.Layers(self._vllm_config, kv_caches)

    def _bind_model(self, model: Any) -> None:
        passes = OwnPasses(self._vllm_config, model, self._layers.modules)
        self._attention = self._layers.open_attention(passes, self._window)

    def _attend(self, layer_name: str, query: Tensor, metadata: Any, output: Tensor) -> bool:
        if metadata.max_seq_len <= self._window:
            return False
        self._tokens = self._tokens or self._tokens_of(metadata)
        self._attention.attend(self._layers.numbers[layer_name], self._tokens, query, output)
        return True

    def execute_finished(self, logits_indices: None) -> None:
        self._tokens = None

    def _tokens_of(self, metadata: Any) -> Tokens:
        positions = backends.positions_of(metadata)
        scales = torch.full_like(positions, self._layers.scale, dtype=torch.float32)
        if self._log_base:
            scales *= (torch.log1p(positions.float()) / math.log(self._log_base)).clamp(min=1)
        starts, table = metadata.query_start_loc, metadata.block_table
        return Tokens(starts, positions, scales, table, metadata.max_query_len)
