"""The answer cache on its own, with no engine."""

import os
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Self, cast

from ucm._errors import StoreError
from ucm._ids import engine_salt, tenant_tag
from ucm._rate_limit import warn_limited
from ucm._settings.serving import (
    EMBEDDING_MODEL,
    SIMILARITY_THRESHOLD,
    Capacity,
    Checked,
    Cosine,
    Seconds,
)
from ucm.logger import init_logger
from ucm.serving._embedder import load_embedder
from ucm.serving._index import AnswerIndex, Hit
from ucm.serving._question import Question, check_texts, utf8
from ucm.serving._verifier import agrees

logger = init_logger(__name__)


class _Arguments(Checked):
    path: Path
    semantic: bool
    threshold: Cosine
    ttl: Seconds | None
    capacity: Capacity
    embedding_model: str
    verifier: Callable[[str, Hit], object] | None


def _question(prompt: str, tenant: str, context: str) -> Question:
    check_texts(prompt=prompt, tenant=tenant, context=context)
    return Question(tenant, b"", utf8(context), prompt, tag=tenant_tag(engine_salt(None, tenant)))


class AnswerCache:
    """Answers in a file, which threads and a host's processes may share.

    A hit needs the same `tenant` and `context`. Put in the context all that shapes an answer other
    than the prompt: the model, its settings and the conversation so far.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        semantic: bool = False,
        *,
        threshold: float = SIMILARITY_THRESHOLD,
        ttl: float | None = None,
        capacity: int | str = "1GiB",
        embedding_model: str = EMBEDDING_MODEL,
        verifier: Callable[[str, Hit], object] | None = None,
    ) -> None:
        self._given = given = _Arguments(
            path=cast(Path, path),
            semantic=semantic,
            threshold=threshold,
            ttl=ttl,
            capacity=cast(Capacity, capacity),
            embedding_model=embedding_model,
            verifier=verifier,
        )
        embedder = load_embedder(given.embedding_model) if given.semantic else None
        self._index = AnswerIndex(given.path, given.capacity, embedder)
        weakref.finalize(self, self._index.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._index.close()

    def put(self, prompt: str, answer: str, *, tenant: str = "", context: str = "") -> str:
        """Replaces the prompt's earlier answer, and returns the entry's id."""
        check_texts(answer=answer)
        question = _question(prompt, tenant, context)
        self._index.put(question, answer, b"", self._given.ttl)
        return question.key.hex()

    def get(self, prompt: str, *, tenant: str = "", context: str = "") -> Hit | None:
        question = _question(prompt, tenant, context)
        try:
            if hit := self._index.exact(question):
                return hit
            hit, _ = self._index.similar(question, self._given.threshold)
        except StoreError as error:
            if self._index.is_closed:
                raise
            warn_limited(logger, "an answer's lookup failed, and is a miss: %s", error)
            return None
        verifier = self._given.verifier
        return hit if hit and (verifier is None or agrees(verifier, prompt, hit)) else None

    def delete(self, entry_id: str, *, tenant: str = "") -> bool:
        """False if the tenant has no such entry."""
        check_texts(entry_id=entry_id, tenant=tenant)
        return bool(self._index.delete(tenant, entry_id))

    def delete_tenant(self, tenant: str) -> int:
        """Returns how many entries it had."""
        check_texts(tenant=tenant)
        return self._index.delete(tenant, None)
