"""What a bridge asks of whatever holds its records."""

import ctypes
import enum
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple


class Kind(enum.IntFlag):
    CONNECT = 1
    LOOKUP = 2
    READ = 4
    WRITE = 8
    REMOVE = 16


class ThreadSpec(NamedTuple):
    """A thread, the requests that it takes, and how many at once."""

    kinds: Kind
    batch: int


@dataclass(frozen=True)
class Transfer:
    """A range of a record, and the runs of host memory that it moves to or from."""

    key: bytes
    addresses: list[int]
    sizes: list[int]
    offset: int = 0
    replace: bool = False

    @property
    def size(self) -> int:
        return sum(self.sizes)

    def gather(self, target: int) -> None:
        for address, size in zip(self.addresses, self.sizes, strict=True):
            ctypes.memmove(target, address, size)
            target += size

    def scatter(self, source: int, available: int) -> int:
        """Returns the bytes that it filled."""
        filled = 0
        for address, size in zip(self.addresses, self.sizes, strict=True):
            if (part := min(size, available - filled)) > 0:
                ctypes.memmove(address, source + filled, part)
                filled += part
        return filled


class Backend(ABC):
    """Calls may block, but not with the GIL. Each gives a result for each of its items, where
    a negative one is an errno. One that raises has failed them all."""

    name: str
    identity: str  # equal for backends that hold the same records
    threads: Sequence[ThreadSpec]

    @abstractmethod
    def connect(self) -> None:
        """Is called until it succeeds. A BadInputError at start stops start-up."""

    @abstractmethod
    def lookup(self, keys: list[bytes]) -> Sequence[bool]: ...

    @abstractmethod
    def read(self, transfers: list[Transfer]) -> list[int]:
        """The bytes filled, which are fewer than asked if the record ends early."""

    @abstractmethod
    def write(self, transfers: list[Transfer]) -> list[int]: ...

    @abstractmethod
    def remove(self, keys: list[bytes]) -> list[int]: ...
