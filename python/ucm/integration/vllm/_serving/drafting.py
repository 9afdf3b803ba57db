"""Drafts in the engine, which verifies each token.

A proposer sees no request's id, so stored answers come in at the scheduler. There a request has
only those that were sent with it, and so none of another tenant.
"""

import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray
from vllm.v1.core.sched.scheduler import Scheduler

from ucm import _native
from ucm.integration.vllm._serving.drafts import KEY, MAX_TOKENS

Tokens = NDArray[np.int32]

_SURE_MATCH = 3  # fewer tokens recur by chance


def _draft(source: Tokens, context: Tokens, shortest: int, limit: int) -> tuple[list[int], int]:
    """The tokens, and how many matched."""
    draft = _native.draft(
        source.ctypes.data, source.size, context.ctypes.data, context.size, shortest, limit
    )
    return source[draft.first : draft.first + draft.count].tolist(), draft.matched


class OwnTokensProposer:
    """Guesses that a request repeats its prompt or itself."""

    def __init__(self, vllm_config: Any) -> None:
        self._max_tokens = vllm_config.speculative_config.num_speculative_tokens

    def load_model(self, *arguments: Any, **options: Any) -> None:
        """There is none."""

    def propose(
        self, sampled: list[list[int]], lengths: Any, table: Any, **_: Any
    ) -> list[list[int]]:
        drafts: list[list[int]] = [[] for _ in sampled]
        for row, is_decoding in enumerate(sampled):
            if is_decoding:
                tokens = np.ascontiguousarray(table[row, : lengths[row]], np.int32)
                drafts[row] = _draft(tokens, tokens, _SURE_MATCH, self._max_tokens)[0]
        return drafts


class DraftingScheduler(Scheduler):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._answers: weakref.WeakKeyDictionary[Any, Tokens] = weakref.WeakKeyDictionary()

    def add_request(self, request: Any) -> None:
        """Clients can send the key too, and a token beyond the vocabulary would end the engine."""
        given = (getattr(request.sampling_params, "extra_args", None) or {}).get(KEY)
        if isinstance(given, list) and 0 < len(given) <= MAX_TOKENS:
            known = range(_native.DRAFT_START, self.vllm_config.model_config.get_vocab_size())
            if all(isinstance(token, int) and token in known for token in given):
                self._answers[request] = np.array(given, np.int32)
        super().add_request(request)

    def update_draft_token_ids(self, draft_token_ids: Any) -> None:
        drafts = draft_token_ids.draft_token_ids
        for row, request_id in enumerate(draft_token_ids.req_ids[: len(drafts)]):
            request = self.requests.get(request_id)
            if request is None or request not in self._answers or not request.num_output_tokens:
                continue
            latest = request.output_token_ids[-_native.DRAFT_CONTEXT :]
            context = np.array([_native.DRAFT_START, *latest], np.int32)
            tokens, matched = _draft(self._answers[request], context, 1, self.num_spec_tokens)
            if tokens and (matched >= _SURE_MATCH or not drafts[row]):
                drafts[row] = tokens
        super().update_draft_token_ids(draft_token_ids)
