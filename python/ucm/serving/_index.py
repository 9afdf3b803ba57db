"""The answer cache of src/python_abi.h. Its calls block, and any thread may make them."""

import contextlib
import ctypes
import os
import re
import time
import weakref
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from ucm import _native
from ucm._errors import BadInputError, StoreError
from ucm._inspection.answers import answers_file
from ucm._rate_limit import warn_limited
from ucm.logger import init_logger
from ucm.serving._embedder import Embedder
from ucm.serving._question import Question, tenant_id, utf8

logger = init_logger(__name__)

Kind = Literal["exact", "similar"]
_FOREVER_NS = 2**63 - 1
_Found = ctypes.POINTER(_native.Answer) * _native.MAX_NEIGHBOURS


@dataclass(frozen=True)
class Hit:
    answer: str
    kind: Kind
    similarity: float
    id: str
    age: float  # seconds
    prompt: str  # that the answer was stored for
    _reply: bytes = field(repr=False)


def _nanoseconds(seconds: float | None) -> int:
    return _FOREVER_NS if seconds is None else int(seconds * 1e9)


def _bytes(run: _native.Bytes) -> bytes:
    return ctypes.string_at(run.data, run.size)


def _take_hit(pointer: Any, kind: Kind, prompt: str | None = None) -> Hit:
    found = pointer.contents
    try:
        return Hit(
            answer=_bytes(found.text).decode(errors="surrogatepass"),
            kind=kind,
            similarity=found.similarity,
            id=bytes(found.key).hex(),
            age=found.age_ns / 1e9,
            prompt=prompt or _bytes(found.question).decode(errors="surrogatepass"),
            _reply=_bytes(found.reply),
        )
    finally:
        _native.answer_free(pointer)


def _close(address: int | None, opener: int) -> None:
    if os.getpid() == opener:
        _native.answers_close(address)


class AnswerIndex:
    def __init__(self, path: Path, capacity: int, embedder: Embedder | None) -> None:
        self._embedder, self._process = embedder, os.getpid()
        handle = ctypes.c_void_p()
        self._file = answers_file(path)
        _native.check(_native.answers_open(os.fsencode(self._file), capacity, handle))
        weakref.finalize(handle, _close, handle.value, self._process).atexit = False
        self._handle: ctypes.c_void_p | None = handle

    @property
    def is_closed(self) -> bool:
        return self._handle is None

    def close(self) -> None:
        """Does not wait: the file closes once no call that is under way holds its handle."""
        self._handle = None

    def embed(self, question: Question) -> bool:
        """Whether the question has a vector now. Without one it can still hit exactly."""
        if question.vector is None and self._embedder and question.is_comparable:
            try:
                question.vector = self._embedder(question.text or "")
            except Exception as error:  # its message may quote the text
                warn_limited(logger, "the embedder failed with %s", type(error).__name__)
        return question.vector is not None

    def put(self, question: Question, answer: str, reply: bytes, ttl: float | None) -> None:
        self.embed(question)
        with contextlib.suppress(OSError):
            if question.asked_at_ns < os.stat(f"{self._file}.purged").st_mtime_ns <= time.time_ns():
                return
        text = utf8(answer)
        stored = (text, len(text), reply, len(reply), _nanoseconds(ttl))
        self._call(_native.answers_put, self._for_c(question), *stored)

    def exact(self, question: Question, max_age: float | None = None) -> Hit | None:
        found = _Found()
        count = self._call(_native.answers_exact, self._for_c(question, max_age), found)
        return _take_hit(found[0], "exact", question.text) if count else None

    def similar(
        self, question: Question, threshold: float, max_age: float | None = None
    ) -> tuple[Hit | None, str | None]:
        """A hit, or else the guard that vetoed the nearest answer."""
        if not self.embed(question):
            return None, None
        found, veto = _Found(), ctypes.c_char_p()
        native = self._for_c(question, max_age)
        if self._call(_native.answers_similar, native, threshold, found, veto):
            return _take_hit(found[0], "similar"), None
        return None, veto.value.decode() if veto.value else None

    def near(self, question: Question, threshold: float) -> list[Hit]:
        if not self.embed(question):
            return []
        found = _Found()
        count = self._call(_native.answers_near, self._for_c(question), threshold, found)
        return [_take_hit(each, "similar") for each in found[:count]]

    def delete(self, tenant: str, entry_id: str | None) -> int:
        """With no id, all of the tenant's."""
        if entry_id is not None and not re.fullmatch("[0-9a-fA-F]{32}", entry_id):
            raise BadInputError(f"an answer's id is 32 hexadecimal digits, not {entry_id!r:.60}")
        key = None if entry_id is None else bytes.fromhex(entry_id)
        return self._call(_native.answers_remove, tenant_id(tenant), key)

    def _for_c(self, question: Question, max_age: float | None = None) -> _native.Question:
        native = _native.Question(
            tenant=_native.as_id(tenant_id(question.tenant)),
            tag=_native.as_id(question.tag),
            scope=_native.as_id(question.scope),
            key=_native.as_id(question.key),
            max_age_ns=_nanoseconds(max_age),
        )
        if self._embedder and question.vector is not None:
            native.partition = _native.as_id(question.partition(self._embedder.digest))
            native.text = text = utf8(question.text or "")
            native.text_bytes = len(text)
            native.vector, native.dimensions = question.vector.ctypes.data, question.vector.size
        return native

    def _call(self, function: Any, *arguments: object) -> int:
        if self._process != os.getpid():
            raise StoreError("an answer cache does not survive a fork: open it in this process")
        if (handle := self._handle) is None:
            raise StoreError("the answer cache is closed")
        try:
            return _native.check(function(handle, *arguments))
        finally:
            del handle  # or an error's traceback would keep the file open
