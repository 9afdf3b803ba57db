"""Inside an engine: feeds given tokens through decoding, and records their log-probabilities."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import vllm
import vllm.entrypoints.llm
from numpy.typing import NDArray
from vllm.v1.sample.logits_processor import AdapterLogitsProcessor

from bench.sparse.prompts import Case
from ucm.sparse.state import get_ucm_sparse

_WATCHED_STEPS = 4  # one in so many, since each costs more than dense attention
_rows: dict[int, dict[int, NDArray[np.float32]]] = defaultdict(dict)


class TeacherForcing(AdapterLogitsProcessor):
    def is_argmax_invariant(self) -> bool:
        return False

    def new_req_logits_processor(self, params: Any) -> Callable[..., torch.Tensor] | None:
        if not params.extra_args:
            return None
        number, fed = params.extra_args["case"], params.extra_args["fed"]

        def force(output_ids: list[int], logits: torch.Tensor) -> torch.Tensor:
            _rows[number][len(output_ids)] = logits.float().log_softmax(0).cpu().numpy()
            logits[fed[len(output_ids)]] = logits.max() + 1
            return logits

        return force


@dataclass
class Recall:
    """Of true attention among a selection's candidates."""

    shares: list[float] = field(default_factory=list)  # of the most that as many blocks could hold
    # Where a head has over half its attention in one of them: whether that was kept.
    peaks: list[bool] = field(default_factory=list)


def _masses(selector: Any, layer: int, request: Any, queries: Any, blocks: Any) -> torch.Tensor:
    """Each query head's true attention to each block."""
    model, (_, heads, tokens, channels) = selector._kernels.model, selector._kernels._tables
    offsets = heads[:, None, None] + tokens[:, None] + channels
    pages = selector._pages.segments[layer].view(queries.dtype)
    keys = pages[blocks[: -(-request.token.length // len(tokens))]][:, offsets]
    grouped = queries.unflatten(0, (model.kv_heads, -1)) * model.scale
    logits = torch.einsum("hgc,bhtc->hgbt", grouped, keys).flatten(0, 1)
    logits.flatten(1)[:, request.token.length :] = -torch.inf
    return logits.flatten(1).softmax(1).view_as(logits).sum(2)


def _watch_recall(recall: Recall) -> None:
    """For a preset that selects in every layer, and does not offload."""
    selector = get_ucm_sparse()._selector  # type: ignore[attr-defined]
    shorten = selector.shorten

    def shorten_and_compare(layer: int, queries: torch.Tensor, metadata: Any) -> None:
        table = metadata.block_table
        shorten(layer, queries, metadata)
        for request in selector._batch:
            if request.step % _WATCHED_STEPS < _WATCHED_STEPS - 1:
                continue
            row, token = selector._pass.observed.inputs[request.input].tolist()
            masses = _masses(selector, layer, request, queries[token], table[row])
            (first, end, keep), chosen = request.current.budget, request.current.chosen[layer]
            totals = masses.sum(0)
            recall.shares.append(
                float(totals[chosen].sum() / totals[first:end].topk(keep)[0].sum())
            )
            _, peaks = (masses[:, first:end] > 0.5).nonzero().T
            recall.peaks += torch.isin(peaks + first, chosen).tolist()

    selector.shorten = shorten_and_compare


def feed(
    llm: Any, cases: Sequence[Case], watches_recall: bool
) -> tuple[list[NDArray[np.float32]], Recall]:
    """For each case, the log-probabilities before each scored token."""
    recall = Recall()
    if watches_recall:
        _watch_recall(recall)
    outputs = llm.generate(
        [{"prompt_token_ids": case.prompt} for case in cases],
        [
            vllm.SamplingParams(
                max_tokens=len(case.fed),
                temperature=0,
                ignore_eos=True,
                extra_args={"case": number, "fed": case.fed},
            )
            for number, case in enumerate(cases)
        ],
        use_tqdm=False,
    )
    if [list(each.outputs[0].token_ids) for each in outputs] != [case.fed for case in cases]:
        raise RuntimeError("vLLM did not take the tokens that it was fed")
    return [
        np.stack([_rows[number][step] for step in range(len(case.fed))][-case.scored :])
        for number, case in enumerate(cases)
    ], recall
