"""A sparse method of your own: a decoding request attends to its first and its latest blocks.

PYTHONPATH=examples vllm serve MODEL --kv-transfer-config '{"kv_connector": "UCMConnector",
  "kv_role": "kv_both", "kv_connector_extra_config": {"ucm_sparse_config": {
  "sink_and_recent:SinkAndRecent": {"recent_blocks": 8}}}}'
"""

from typing import Any

import torch
from torch import Tensor

from ucm.sparse.base import UcmSparseBase, UcmSparseRole


class SinkAndRecent(UcmSparseBase):
    def __init__(self, vllm_config: Any, role: UcmSparseRole) -> None:
        super().__init__(vllm_config, role)
        self._recent = int(self.options.get("recent_blocks", 8))
        self._block_tokens: int = vllm_config.cache_config.block_size

    def request_begin(self, request_id: str, prompt_token_ids: list[int]) -> None:
        """It keeps nothing for a request."""

    def exact_tokens(self, request: Any) -> int:
        """A prompt's token is sparse too if a step computes it alone."""
        return (1 + self._recent) * self._block_tokens

    def attention_begin(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        layer_name: str,
        forward_context: Any,
        output: Tensor | None = None,
        *_: Any,
        **__: Any,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        metadata = forward_context.attn_metadata[layer_name]
        table, lengths = metadata.block_table, metadata.seq_lens
        blocks = -(-lengths // self._block_tokens)
        is_decoding = metadata.query_start_loc.diff() == 1
        dropped = (blocks - 1 - self._recent).clamp(min=0) * is_decoding
        columns = torch.arange(table.shape[1], device=table.device)
        sources = columns + dropped[:, None] * (columns > 0)
        metadata.block_table = table.gather(1, sources.clamp(max=table.shape[1] - 1))
        metadata.seq_lens = lengths - dropped * self._block_tokens
        return query, key, value, output
