"""Requests of UCM's own that compute a missed chunk alone, so that the prefix cache stores it.

The KV that the chunk got inside its prompt will not do: it bears traces of the text before it,
which would reach other requests' answers.
"""

import uuid
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from vllm import SamplingParams

from ucm._rate_limit import warn_limited
from ucm.integration.vllm._engine.internals import OwnRequest
from ucm.integration.vllm._sparse.blend.chunks import Chunk, ChunkStore
from ucm.logger import init_logger

logger = init_logger(__name__)

_MAX_AT_ONCE = 1024


@dataclass
class _ChunkPrefill:
    request: Any
    is_saved: Callable[[], bool] = lambda: False


class ChunkPrefills:
    def __init__(self, cache: ChunkStore, max_model_len: int) -> None:
        self._cache = cache
        self._max_model_len = max_model_len
        self._wanted: dict[str, tuple[Any, list[Chunk]]] = {}  # by the request that missed them
        self._by_chunk: dict[bytes, _ChunkPrefill] = {}
        self._unfinished: dict[str, _ChunkPrefill] = {}

    def owns(self, request_id: str) -> bool:
        return request_id in self._unfinished

    def want(self, request: Any, chunks: Iterable[Chunk]) -> None:
        if fitting := [each for each in chunks if len(each.tokens) < self._max_model_len]:
            self._wanted.setdefault(request.request_id, (request, []))[1].extend(fitting)

    def are_ahead_of(self, request: Any, chunks: Iterable[Chunk]) -> bool:
        """A request would wait for those anyway, since they come before it in vLLM's queue."""
        prefills = (self._by_chunk.get(chunk.name) for chunk in chunks)
        return any(each and each.request < request and not each.is_saved() for each in prefills)

    def start_due(self, scheduler: Any) -> None:
        """Only after a request's prefill, so that its first token does not wait for them."""
        self._by_chunk = {
            name: each for name, each in self._by_chunk.items() if not each.is_saved()
        }
        for request_id, (request, chunks) in list(self._wanted.items()):
            if request.num_computed_tokens >= request.num_prompt_tokens:
                del self._wanted[request_id]
                for chunk in chunks:
                    self._start(scheduler, request, chunk)

    def note_end(self, request_id: str) -> None:
        """Of any request, once its last saves are planned."""
        self._wanted.pop(request_id, None)
        if prefill := self._unfinished.pop(request_id, None):
            prefill.is_saved = self._cache.mark_saves()

    def _start(self, scheduler: Any, parent: Any, chunk: Chunk) -> None:
        if chunk.name in self._by_chunk:
            return
        if len(self._unfinished) >= _MAX_AT_ONCE:
            warn_limited(logger, "a chunk is not stored: %d others are waiting", _MAX_AT_ONCE)
            return
        request = OwnRequest(
            f"ucm-chunk-{uuid.uuid4().hex}",
            chunk.tokens.tolist(),
            SamplingParams(max_tokens=1, temperature=0),
            None,
            client_index=parent.client_index,  # which drops an output that it did not ask for
            cache_salt=parent.cache_salt,
            priority=parent.priority,
            block_hasher=parent._block_hasher,
        )
        self._by_chunk[chunk.name] = self._unfinished[request.request_id] = _ChunkPrefill(request)
        scheduler.add_request(request)
