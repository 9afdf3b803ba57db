import os
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, ClassVar, Protocol

import numpy as np
from numpy.typing import NDArray


class Backend(ABC):
    """A tier's storage, reached without UCM. It runs from its construction until `close`."""

    tier: ClassVar[str]

    def __init__(self, root: Path) -> None:
        self.root = root

    @abstractmethod
    def settings(self, host: int = 0) -> dict[str, Any]:
        """The store's keys for host 0 or 1, less its pipeline. They leave Posix's keys free."""

    def environment(self) -> dict[str, str]:
        return {}

    @abstractmethod
    def names(self) -> list[str]:
        """Of the records that it holds."""

    @abstractmethod
    def get(self, name: str) -> bytes: ...

    @abstractmethod
    def put(self, name: str, data: bytes) -> None: ...

    @abstractmethod
    def delete(self, name: str) -> None: ...

    def clear(self) -> None:
        for name in self.names():
            self.delete(name)

    def close(self) -> None:  # noqa: B027
        """Ends whatever it started."""


class Served(Backend):
    """A back end with a server."""

    @abstractmethod
    def paused(self) -> AbstractContextManager[None]:
        """The server keeps its connections, and answers nothing."""

    @abstractmethod
    def kill(self) -> None:
        """With SIGKILL, whether or not it is paused."""

    @abstractmethod
    def restart(self) -> None:
        """At the same address. The records may be gone."""


class Client(Protocol):
    """A back end's own client. Each row of `rows` is one object."""

    def read(self, names: Sequence[str], rows: NDArray[np.uint8]) -> None: ...

    def write(self, names: Sequence[str], rows: NDArray[np.uint8]) -> None: ...


class Networked(Served):
    port: int  # of the server that answers lookups

    @abstractmethod
    def settings_via(self, port: int) -> dict[str, Any]:
        """For a store that reaches `self.port` through a relay on that port."""

    @abstractmethod
    def clients(self, rows: NDArray[np.uint8]) -> AbstractContextManager[dict[str, Client]]:
        """Its own client at each setting worth trying, ready to move bytes to and from `rows`."""

    @contextmanager
    def partitioned(self) -> Iterator[None]:
        """Every packet is lost."""
        require_loopback_only()
        subprocess.run(["ip", "link", "set", "lo", "down"], check=True)
        try:
            yield
        finally:
            subprocess.run(["ip", "link", "set", "lo", "up"], check=True)


def require_loopback_only() -> None:
    if not os.environ.get("UCM_LOOPBACK_ONLY"):
        raise RuntimeError("this needs a network of its own: run it under scripts/loopback-only")


class Files(Backend):
    """Records are the files below `root` that have a key for a name."""

    def names(self) -> list[str]:
        found = (Path(folder, name) for folder, _, names in os.walk(self.root) for name in names)
        return sorted(str(file.relative_to(self.root)) for file in found if len(file.name) == 32)

    def get(self, name: str) -> bytes:
        return (self.root / name).read_bytes()

    def put(self, name: str, data: bytes) -> None:
        (self.root / name).write_bytes(data)

    def delete(self, name: str) -> None:
        (self.root / name).unlink()
