"""A path carries whole blocks between an engine's pages and a store."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, Protocol

import torch

from ucm._core import Blocks, Layout, Memory, Results, Settings, Store
from ucm._transfer.pages import Pages


class Transfer(Protocol):
    """As `ucm._core.Task`: once it has ended, it leaves the engine's memory alone."""

    def wait(self, seconds: float | None = None) -> bool: ...

    def cancel(self) -> None: ...

    def results(self) -> Results: ...


class Path(ABC):
    """A transfer follows all that is on the engine's current stream when it is started."""

    name: ClassVar[str]

    def __init__(self, pages: Pages, layout: Layout, settings: Settings, device: str) -> None:
        self.pages = pages
        self.layout = layout
        self.device = device
        self.store = Store(
            [*settings, ("device", device), ("device_id", str(pages.device.index or 0))]
        )

    @abstractmethod
    def load(self, blocks: Blocks, block_ids: Sequence[int]) -> Transfer: ...

    @abstractmethod
    def dump(self, blocks: Blocks, block_ids: Sequence[int]) -> Transfer: ...

    def close(self) -> None:
        self.store.close()


class NativePath(Path):
    """The C library reaches the engine's memory itself."""

    name = "native"

    def __init__(self, pages: Pages, layout: Layout, settings: Settings) -> None:
        super().__init__(pages, layout, settings, "cuda" if pages.device.type == "cuda" else "host")

    @staticmethod
    def reaches(device: torch.device) -> bool:
        # ROCm's and MACA's torch call their devices cuda too.
        nvidia = torch.version.hip is None and getattr(torch.version, "maca", None) is None
        return device.type == "cpu" or (device.type == "cuda" and nvidia)

    def load(self, blocks: Blocks, block_ids: Sequence[int]) -> Transfer:
        return self.store.load(self.layout, blocks, self._memory(block_ids))

    def dump(self, blocks: Blocks, block_ids: Sequence[int]) -> Transfer:
        return self.store.dump(self.layout, blocks, self._memory(block_ids))

    def _memory(self, block_ids: Sequence[int]) -> Memory:
        stream = (
            torch.cuda.current_stream(self.pages.device).cuda_stream if self.device == "cuda" else 0
        )
        return Memory(self.pages.addresses(block_ids), stream=stream, owner=self.pages)
