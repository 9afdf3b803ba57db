"""A preset in a worker: when each request selects, and the tables that its layers attend by.

A selection that is waited for is made layer by layer, from the layer's own query. Any other is a
round: it starts after one step, is concluded after the next, and is used from the one after that.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from ucm._settings.sparse.presets import Settings
from ucm._transfer.pages import Pages
from ucm.integration.vllm._sparse import backends
from ucm.sparse._decoding import Decoding, Selection, Slots
from ucm.sparse._kernels import Batch, Kernels, Ticket, upload
from ucm.sparse._messages import Decode, Move, StepPlan
from ucm.sparse._offload import Load, Offload

_ROUND_STEPS = 2

Selections = Sequence[tuple[Decoding, Selection]]


@dataclass(frozen=True)
class _Pass:
    observed: Batch
    selections: Selections
    choosing: Batch | None
    attending: Batch
    table: torch.Tensor
    lengths: torch.Tensor


@dataclass(eq=False)
class _Round:
    selections: Selections
    ticket: Ticket | None  # until it is concluded
    loads: dict[int, Load] = field(default_factory=dict)  # by layer


class Selector:
    def __init__(
        self, settings: Settings, kernels: Kernels, pages: Pages, sources: Sequence[int | None]
    ) -> None:
        """`sources` has for each layer the one whose selection it uses, or None if it is dense."""
        self.offload: Offload | None = None
        self._settings = settings
        self._kernels = kernels
        self._pages = pages
        self._sources = sources
        self._selecting_layers = [layer for layer, source in enumerate(sources) if layer == source]
        self._sequences: dict[int, Decoding] = {}
        self._rounds: list[_Round] = []
        self._failures: list[str] = []
        self._batch: list[Decoding] = []
        self._pass: _Pass | None = None

    def begin_step(self, plan: StepPlan) -> None:
        for sequence in plan.ended:
            self._end(sequence)
        if plan.pages_to_clear:
            index = self._index(plan.pages_to_clear)
            for pages in self._pages.segments:
                pages.index_fill_(0, index, 0)
        if self._settings.never_waits:
            self._retire(each for each in self._rounds if self._has_landed(each))
        self._batch = [self._take(token, index) for index, token in enumerate(plan.decodes)]
        if plan.moves:
            self._move(plan.moves)
        if self.offload:
            for sequence in plan.releases:
                self.offload.release(sequence)
            for sequence, copy in plan.copies.items():
                self.offload.start_copy(sequence, copy.block_ids, copy.tenant)

    def shorten(self, layer: int, queries: torch.Tensor, metadata: Any) -> None:
        source = self._sources[layer]
        if not self._batch or source is None:
            return
        self._pass = this = self._pass or self._begin_pass(metadata)
        if source == layer:
            self._kernels.observe(this.observed, layer, queries)
            if this.choosing:
                self._kernels.select(this.choosing, layer)
            if self.offload:
                self._bring_in(this, layer)
        self._kernels.write_table(this.attending, source, this.table)
        metadata.block_table, metadata.seq_lens = this.table, this.lengths

    def end_step(self) -> None:
        if not self._pass:
            self._batch = []  # this stage's layers are all dense
            return
        if not self._settings.never_waits:
            self._retire(each for each in self._rounds if not each.ticket)
        for each in self._rounds:
            if each.ticket and (not self._settings.never_waits or each.ticket.done()):
                self._conclude(each)
        if not self._settings.wait_for_selection:
            self._start_round(self._pass)
        for request in self._batch:
            request.step += 1
            request.summarised = request.token.budget.end
        self._batch, self._pass = [], None

    def take_failures(self) -> list[str]:
        failures, self._failures = self._failures, []
        return failures

    def leave_memory(self) -> None:
        for each in self._rounds:
            self._finish_work(each)
        if self.offload:
            self.offload.wait_for_copies()

    def close(self) -> None:
        for sequence in list(self._sequences):
            self._end(sequence)
        self._kernels.close()

    def _take(self, token: Decode, index: int) -> Decoding:
        if token.sequence not in self._sequences:
            model, layers, keep = self._kernels.model, len(self._sources), token.budget.keep
            shape = (layers, model.votes, model.query_heads, model.head_size)
            queries = torch.empty(shape, dtype=torch.float32, device=self._pages.device)
            count = keep + self._settings.spare_slots(keep)
            slots = Slots(layers, token.budget, count) if self.offload else None
            self._sequences[token.sequence] = Decoding(token, queries, slots)
        request = self._sequences[token.sequence]
        request.take(token, index)
        if request.coming and not (self._settings.never_waits and request.is_awaited):
            request.current, request.coming = request.coming, None
        return request

    def _end(self, sequence: int) -> None:
        """Its blocks may be another's in this step, so nothing of it may still be under way."""
        request = self._sequences.pop(sequence)
        for each in self._rounds:
            if any(request is other for other, _ in each.selections):
                self._finish_work(each)
                each.selections = [pair for pair in each.selections if pair[0] is not request]
        self._rounds = [each for each in self._rounds if each.selections]
        if self.offload:
            self.offload.release(sequence)

    def _finish_work(self, started: _Round) -> None:
        if started.ticket:
            started.ticket.result()
        while started.loads:
            self._land(started.loads.popitem()[1])

    def _index(self, block_ids: Sequence[int] | np.ndarray) -> torch.Tensor:
        return upload(np.asarray(block_ids, np.int64), self._pages.device)

    def _move(self, moves: dict[int, Move]) -> None:
        """All are read before any is written, because a slot may be a block that was just freed."""
        sources, targets = [], []
        for sequence, move in moves.items():
            request = self._sequences[sequence]
            # One that waits for others' loads still names its blocks by their place in the table.
            request.current, request.coming = request.coming or request.current, None
            assert request.slots
            assert request.current
            slots = request.slots
            slots.block_ids = np.array(move.slot_ids, np.int32)
            candidates = np.maximum(slots.holders - slots.budget.first, 0)  # any, for a spare
            sources.append(np.array(move.block_ids)[candidates])
            targets += move.slot_ids
            for layer in self._selecting_layers:
                request.current.chosen[layer].copy_(slots.chosen(layer), non_blocking=True)
        source_index, target_index = self._index(np.hstack(sources)), self._index(targets)
        for pages, index in zip(self._pages.segments, source_index, strict=True):
            pages.index_copy_(0, target_index, pages.index_select(0, index))

    def _begin_pass(self, metadata: Any) -> _Pass:
        settings, block_tokens = self._settings, self._kernels.model.block_tokens
        selections, attended, lengths = [], [], []
        for request in self._batch:
            if not request.current or (settings.wait_for_selection and self._is_due(request)):
                request.current = request.new_selection()
                selections.append((request, request.current))
                lead = 0 if settings.wait_for_selection else _ROUND_STEPS
                request.due_at = request.step + settings.retrieval_stride - lead
            attended.append((request, request.current))
            lengths.append(request.token.length - request.current.budget.dropped * block_tokens)
        tokens = [request.token for request in self._batch]
        facts = np.array(
            [[each.slot for each in tokens], [each.length for each in tokens], lengths]
        )
        slots, full_lengths, short_lengths = upload(facts, self._pages.device)
        inputs = backends.find_tokens(metadata, slots, full_lengths)

        def batch_of(pairs: Selections) -> Batch:
            return Batch([each.row(chosen) for each, chosen in pairs], inputs, metadata.block_table)

        observed = [each.row(chosen, each.token.budget) for each, chosen in attended]
        return _Pass(
            Batch(observed, inputs, metadata.block_table),
            selections,
            batch_of(selections) if selections else None,
            batch_of(attended),
            *backends.own_table(metadata, block_tokens, inputs[:, 0], short_lengths),
        )

    def _is_due(self, request: Decoding) -> bool:
        return request.step >= request.due_at and not request.is_awaited

    def _bring_in(self, this: _Pass, layer: int) -> None:
        if this.selections:
            self._kernels.wait_for_scores()
            self._land(self._assign(this.selections, layer))
        if not self._settings.never_waits:
            for each in self._rounds:
                self._land(each.loads.pop(layer, None))
        for request in self._batch:
            if request.has_failed and request.current:
                # Its output is discarded, so any block of its own will do.
                request.current.chosen[layer] = request.token.budget.end

    def _assign(self, selections: Selections, layer: int) -> Load | None:
        assert self.offload
        needs = []
        for request, selection in selections:
            if request.slots and not request.has_failed:
                needs.append((request, request.slots.assign(layer, selection.scores[layer])))
                selection.chosen[layer].copy_(request.slots.chosen(layer), non_blocking=True)
        return self.offload.load(layer, needs)

    def _land(self, load: Load | None) -> None:
        for request in load.finish() if load else ():
            if not request.has_failed and request.token.sequence in self._sequences:
                self._failures.append(request.token.request_id)
            request.has_failed = True

    def _start_round(self, this: _Pass) -> None:
        selections = [(each, each.new_selection()) for each in self._batch if self._is_due(each)]
        if not selections:
            return
        for request, _ in selections:
            request.due_at = request.step + self._settings.retrieval_stride
            request.is_awaited = self._settings.never_waits
        rows = [request.row(selection) for request, selection in selections]
        batch = Batch(rows, this.observed.inputs, this.observed.table)
        ticket = self._kernels.start_selecting(batch, self._selecting_layers)
        self._rounds.append(_Round(selections, ticket))

    def _conclude(self, concluded: _Round) -> None:
        assert concluded.ticket
        concluded.ticket.result()
        concluded.ticket = None
        for layer in self._selecting_layers if self.offload else ():
            if load := self._assign(concluded.selections, layer):
                concluded.loads[layer] = load
        for request, selection in concluded.selections:
            request.coming = selection

    @staticmethod
    def _has_landed(candidate: _Round) -> bool:
        return not candidate.ticket and all(load.has_ended() for load in candidate.loads.values())

    def _retire(self, rounds: Iterable[_Round]) -> None:
        for each in list(rounds):
            self._rounds.remove(each)
            for load in each.loads.values():
                self._land(load)
            for request, _ in each.selections:
                request.is_awaited = False
