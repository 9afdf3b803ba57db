"""What an answer is stored under."""

import ctypes
import time
from dataclasses import dataclass, field, replace
from functools import cached_property

from ucm import _native
from ucm._errors import BadInputError
from ucm._ids import namespace
from ucm.serving._embedder import Vector


def check_texts(**texts: object) -> None:
    for name, text in texts.items():
        if not isinstance(text, str):
            raise BadInputError(f"{name} must be a str, not {type(text).__name__}")


def utf8(text: str) -> bytes:
    return text.encode(errors="surrogatepass")  # JSON can carry half of a pair


def tenant_id(tenant: str) -> bytes:
    return namespace({"tenant": utf8(tenant)})


@dataclass
class Question:
    tenant: str
    model: bytes  # its identity, and then what else drafts must not cross, such as a cache salt
    context: bytes  # all else that shapes the answer
    text: str | None  # None if the context holds it all, and so only an exact hit will do
    vector: Vector | None = None
    tag: bytes = bytes(_native.ID_BYTES)  # that its KV carries too
    asked_at_ns: int = field(default_factory=time.time_ns, compare=False)

    @cached_property
    def scope(self) -> bytes:
        return namespace({"tenant": utf8(self.tenant), "model": self.model, "rest": self.context})

    @cached_property
    def key(self) -> bytes:
        text = {} if self.text is None else {"text": utf8(self.text)}
        return namespace({"scope": self.scope, **text})

    def partition(self, embedder: bytes) -> bytes:
        return namespace({"tenant": utf8(self.tenant), "model": self.model, "embedder": embedder})

    @property
    def is_comparable(self) -> bool:
        return self.text is not None and len(utf8(self.text)) <= _native.MAX_QUESTION_BYTES

    def clauses(self) -> list["Question"]:
        if self.text is None or not self.is_comparable:
            return []
        text = utf8(self.text)
        room = ctypes.create_string_buffer(_native.MAX_CLAUSES * (len(text) + 8))
        count = _native.clauses(text, len(text), room, len(room))
        parts = room.raw.split(b"\0", count)[:count]
        return [replace(self, text=part.decode(errors="replace"), vector=None) for part in parts]
