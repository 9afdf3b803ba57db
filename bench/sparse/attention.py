"""One decode step's attention with selection, against vLLM's CPU kernel over all blocks."""

import functools
import time
from contextlib import closing
from typing import Any

from bench.common.environments import OURS, Remote
from bench.common.figures import UCM, UCM_AGAIN, Figure, ratio_figure
from bench.common.options import Options
from bench.common.trials import interleave

_TARGETS = {"EIGHT_B": 2, "SMOL_LM2": None}


class Steps:
    """In a process of its own, since it loads torch's and vLLM's threads."""

    def prepare(self, shape: str) -> str:
        from vllm import _custom_ops
        from vllm.v1.attention.backends.cpu_attn import _get_attn_isa

        from bench.sparse import decode_batch
        from ucm.sparse._kernels import HostKernels

        self._ops = _custom_ops
        self._shape: decode_batch.Shape = getattr(decode_batch, shape)
        block_tokens = decode_batch.BLOCK_TOKENS
        self._isa = _get_attn_isa(self._shape.dtype, block_tokens, self._shape.head_size)
        layout = self._key_layout(block_tokens)
        self._batch = decode_batch.DecodeBatch(self._shape, HostKernels, layout, "cpu")
        self._planes = [self._keys_and_values(cache) for cache in self._batch.caches]
        return str(self._shape.name)

    def time(self, selects: bool, attends: bool) -> float:
        """Seconds for a layer. The engine makes one plan for all its layers; ours is counted."""
        import torch

        batch, shape = self._batch, self._shape
        output, starts = torch.empty_like(batch.queries), torch.tensor([0, 1], dtype=torch.int32)
        lengths = torch.tensor([batch.kept_tokens if selects else shape.tokens], dtype=torch.int32)
        plan = functools.partial(
            self._ops.cpu_attn_get_scheduler_metadata,
            *(1, shape.query_heads, shape.kv_heads, shape.head_size, lengths, shape.dtype, starts),
            causal=True,
            sliding_window_size=-1,
            isa=self._isa,
            enable_kv_split=True,
        )
        dense_plan = plan()
        started = time.perf_counter()
        for layer, (keys, values) in enumerate(self._planes):
            if selects:
                batch.choose(layer)
            if attends:
                self._ops.cpu_attention_with_kv_cache(
                    *(batch.queries, keys, values, output, starts, lengths),
                    scale=shape.head_size**-0.5,
                    causal=True,
                    alibi_slopes=None,
                    sliding_window=-1,
                    block_table=batch.short_table if selects else batch.table,
                    softcap=0,
                    scheduler_metadata=plan() if selects else dense_plan,
                    s_aux=None,
                )
        seconds = time.perf_counter() - started
        if attends and not output.isfinite().all():
            raise RuntimeError("attention read what is not KV")
        return seconds / shape.layers

    def _keys_and_values(self, cache: Any) -> Any:
        return cache.view(*cache.shape[:2], -1, self._shape.head_size).chunk(2, dim=2)

    def _key_layout(self, block_tokens: int) -> Any:
        """It depends on the CPU, so see where vLLM writes one token's keys, and one channel's."""
        import torch

        from ucm.sparse._kernels import Packing

        size, dtype = self._shape.head_size, self._shape.dtype
        keys = torch.zeros((block_tokens, 1, size), dtype=dtype)
        keys[:, 0, 0] = -torch.arange(block_tokens) - 1
        keys[0, 0, 1:] = torch.arange(1, size)
        page = torch.zeros((1, 1, block_tokens, 2 * size), dtype=dtype)
        self._ops.cpu_attn_reshape_and_cache(
            keys, keys * 0, *self._keys_and_values(page), torch.arange(block_tokens), self._isa
        )
        places = {int(mark): place for place, mark in enumerate(page.flatten().tolist())}
        return Packing(
            heads=[head * page.numel() for head in range(self._shape.kv_heads)],
            tokens=[places[-token - 1] for token in range(block_tokens)],
            channels=[0, *(places[channel] for channel in range(1, size))],
        )


def _figures(shape: str, rounds: int) -> list[Figure]:
    with closing(Remote(OURS, Steps)) as steps:
        name = steps.call("prepare", shape)
        trial = functools.partial(functools.partial, steps.call, "time")
        trials = {UCM: trial(True, True), UCM_AGAIN: trial(True, True)}
        trials |= {"dense": trial(False, True), "selection": trial(True, False)}
        seconds = interleave(trials, rounds)
    return [
        ratio_figure(
            f"A layer's attention for {name}, speed over dense",
            seconds["dense"],
            seconds[UCM],
            control=(seconds[UCM_AGAIN], seconds[UCM]),
            least=_TARGETS[shape],
        ),
        ratio_figure("  selection's share of that time", seconds["selection"], seconds[UCM]),
    ]


def measure(options: Options) -> list[Figure]:
    return [figure for shape in _TARGETS for figure in _figures(shape, 3 * options.rounds)]
