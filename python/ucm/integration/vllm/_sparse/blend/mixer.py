"""Turns one request's loaded chunks into its KV: moves them, compares, and computes some again."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ucm.integration.vllm._sparse.blend.messages import NewBlend
from ucm.integration.vllm._sparse.own_passes import OwnPasses
from ucm.integration.vllm._sparse.rope import Layers
from ucm.sparse._attention import Attention, Tokens
from ucm.sparse._kernels import upload

Positions = NDArray[np.int64]
_CLOSING_TOKENS = 2
# Tokens that are moved or run. vLLM leaves room for its compiled model, which needs less than ours.
_AT_ONCE = 2048


@dataclass(frozen=True)
class Model:
    layers: Layers
    passes: OwnPasses
    attention: Attention
    check_layer: int
    sum_over_ranks: Callable[[Tensor], Tensor]


class Mixer:
    def __init__(self, model: Model, new_blend: NewBlend) -> None:
        """Its spec has only the pieces that every rank has loaded."""
        self._model = model
        self._spec = spec = new_blend.spec
        self._words = np.frombuffer(new_blend.tokens, np.int32)
        self._table = np.array(new_blend.table, np.int32)
        self._upload = partial(upload, device=model.attention.device)
        is_exact, self._is_reused = np.zeros((2, spec.end), np.bool_)
        is_exact[: spec.start] = True
        for piece in spec.pieces:
            (self._is_reused if piece.shift else is_exact)[piece.start : piece.end] = True
        self._compared = np.flatnonzero(~is_exact)
        self._deviations: list[Tensor] = []
        self._recomputed: Positions | None = None
        self._done = 0

    @torch.inference_mode()
    def advance(self, tokens: int) -> None:
        if not self._done:
            self._move()
        for at in range(0, tokens, _AT_ONCE):
            self._take(min(_AT_ONCE, tokens - at))

    def _take(self, tokens: int) -> None:
        first, self._done = self._done, self._done + tokens
        count = len(self._compared)
        if first < count:
            self._run(self._compared[first : self._done], self._model.check_layer, compares=True)
        if self._done > count:
            if self._recomputed is None:
                self._recomputed = self._choose()
            positions = self._recomputed[max(0, first - count) : self._done - count]
            self._run(positions, len(self._model.layers.modules) - 1, compares=False)

    def _slots(self, positions: Positions) -> Tensor:
        size = self._model.attention.block_tokens
        blocks, offsets = np.divmod(positions, size)
        return self._upload(self._table[blocks].astype(np.int64) * size + offsets)

    def _move(self) -> None:
        """Every token moves back or stays, so in rising order none is overwritten before it is
        read. The layers before the check layer are computed anew."""
        model, size = self._model, self._model.attention.block_tokens
        targets = np.flatnonzero(self._is_reused)
        sources, shifts = np.zeros((2, self._spec.end), np.int64)
        for piece in self._spec.pieces:
            first = piece.first_block * size + (piece.start - piece.shift) % size
            sources[piece.start : piece.end] = first + np.arange(piece.end - piece.start)
            shifts[piece.start : piece.end] = piece.shift
        for at in range(0, len(targets), _AT_ONCE):
            some = targets[at : at + _AT_ONCE]
            source_slots, target_slots = self._slots(sources[some]), self._slots(some)
            their_shifts = self._upload(shifts[some].astype(np.int32))
            for layer in range(model.check_layer, len(model.layers.modules)):
                keys, values = model.attention.read(layer, source_slots, their_shifts)
                model.layers.write(layer, keys, values, target_slots)

    def _run(self, positions: Positions, last_layer: int, *, compares: bool) -> None:
        model, slots, count = self._model, self._slots(positions), len(positions)
        tokens = Tokens(
            self._upload([0, count]),
            self._upload(positions.astype(np.int32)),
            self._upload(np.full(count, model.layers.scale, np.float32)),
            self._upload(self._table[None]),
            count,
        )

        def attend(
            layer: int, queries: Tensor, keys: Tensor, values: Tensor, output: Tensor | None
        ) -> None:
            if compares and layer == last_layer:
                stored, _ = model.attention.read(layer, slots, torch.zeros_like(tokens.positions))
                self._deviations.append((stored - keys).abs().sum((1, 2)))
            model.layers.write(layer, keys, values, slots)
            if output is not None:
                model.attention.attend(layer, tokens, queries, output)

        words = self._upload(self._words[positions - self._spec.start])
        model.passes.run(words, self._upload(positions), attend, last_layer)

    def _choose(self) -> Positions:
        """All that were not loaded, and the reused ones that the new context changes most.

        One early layer's keys understate two changes: a later token has more text before it that it
        never saw, and only deep layers notice that a separator has come before."""
        deviations = self._model.sum_over_ranks(torch.cat(self._deviations)).cpu().numpy()
        changes = np.zeros(self._spec.end)
        changes[self._compared] = deviations * self._compared
        for piece in self._spec.pieces:
            changes[max(piece.start, piece.end - _CLOSING_TOKENS) : piece.end] = np.inf
        reused = np.flatnonzero(self._is_reused)
        by_change = reused[changes[reused].argsort(kind="stable")]
        return np.setdiff1d(self._compared, by_change[: self._spec.kept])
