"""A path carries blocks between an engine's pages and a store."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Protocol

import torch

from ucm._core import Blocks, Layout, Memory, Results, Settings, Store
from ucm._transfer.pages import Pages


class Transfer(Protocol):
    """As `ucm._core.Task`: once it has ended, it leaves the engine's memory alone."""

    def wait(self, seconds: float | None = None) -> bool: ...

    def cancel(self) -> None: ...

    def results(self) -> Results: ...


@dataclass(frozen=True, eq=False)
class Share:
    """One rank's pages of one KV-cache group, and the records that they make."""

    pages: Pages
    layout: Layout


def shard_range(shard: int | None) -> tuple[int, int]:
    """As a batch gives it."""
    return (0, 0) if shard is None else (shard, 1)


class Path(ABC):
    """A transfer follows all that is on the engine's current stream when it is started."""

    name: ClassVar[str]
    loads_take_turns: ClassVar[bool] = False  # so that one from Cache may wait for one from a disk

    def __init__(self, shares: Sequence[Share], settings: Settings, device: str) -> None:
        self._torch_device = torch.get_device_module(shares[0].pages.device)
        self.device = device
        self.device_id = shares[0].pages.device.index or 0
        self.store = Store([*settings, ("device", device), ("device_id", str(self.device_id))])

    @abstractmethod
    def load(
        self, share: Share, blocks: Blocks, block_ids: Sequence[int], shard: int | None = None
    ) -> Transfer:
        """One shard of each block, or else all."""

    @abstractmethod
    def dump(self, share: Share, blocks: Blocks, block_ids: Sequence[int]) -> Transfer: ...

    def mark(self) -> Callable[[], bool]:
        """Gives a test of whether the work is over that a transfer started now would follow."""
        event = self._torch_device.Event()
        event.record()
        return lambda: bool(event.query())

    def close(self) -> None:
        self.store.close()


class NativePath(Path):
    """The C library reaches the engine's memory itself."""

    name = "native"

    def __init__(self, shares: Sequence[Share], settings: Settings) -> None:
        is_cuda = shares[0].pages.device.type == "cuda"
        super().__init__(shares, settings, "cuda" if is_cuda else "host")

    @staticmethod
    def reaches(device: torch.device) -> bool:
        # ROCm's and MACA's torch call their devices cuda too.
        nvidia = torch.version.hip is None and getattr(torch.version, "maca", None) is None
        return device.type == "cpu" or (device.type == "cuda" and nvidia)

    def load(
        self, share: Share, blocks: Blocks, block_ids: Sequence[int], shard: int | None = None
    ) -> Transfer:
        return self.store.load(share.layout, blocks, self._memory(share.pages, block_ids, shard))

    def dump(self, share: Share, blocks: Blocks, block_ids: Sequence[int]) -> Transfer:
        return self.store.dump(share.layout, blocks, self._memory(share.pages, block_ids))

    def _memory(self, pages: Pages, block_ids: Sequence[int], shard: int | None = None) -> Memory:
        stream = torch.cuda.current_stream(pages.device).cuda_stream if self.device == "cuda" else 0
        return Memory(
            pages.addresses(block_ids, shard), *shard_range(shard), stream=stream, owner=pages
        )
