"""The V0 store interface. A block id is any text, lists are parallel, and 0 means success.

A write is `create`, `dump`, `wait` and `commit`.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch


class Task:
    """A transfer in flight. Only the store that made it can read it."""


class UcmKVStoreBase(ABC):
    def __init__(self, config: dict[str, Any]) -> None:
        self.config = config

    @abstractmethod
    def cc_store(self) -> int:
        """The address of the native store."""

    @abstractmethod
    def create(self, block_ids: Sequence[str]) -> list[int]:
        """For each block, 0 if it may be written."""

    @abstractmethod
    def lookup(self, block_ids: Sequence[str]) -> list[bool]:
        """Whether each block is stored."""

    @abstractmethod
    def prefetch(self, block_ids: Sequence[str]) -> None:
        """Hints that these blocks will be loaded soon."""

    @abstractmethod
    def load(
        self, block_ids: Sequence[str], offset: Sequence[int], dst_tensor: Sequence["torch.Tensor"]
    ) -> Task:
        """Starts filling each tensor from `offset` bytes into its block."""

    @abstractmethod
    def dump(
        self, block_ids: Sequence[str], offset: Sequence[int], src_tensor: Sequence["torch.Tensor"]
    ) -> Task:
        """Starts storing each tensor at `offset` bytes into its block."""

    @abstractmethod
    def fetch_data(
        self,
        block_ids: Sequence[str],
        offset: Sequence[int],
        dst_addr: Sequence[int],
        size: Sequence[int],
    ) -> Task:
        """As `load`, with addresses and sizes in bytes."""

    @abstractmethod
    def dump_data(
        self,
        block_ids: Sequence[str],
        offset: Sequence[int],
        src_addr: Sequence[int],
        size: Sequence[int],
    ) -> Task:
        """As `dump`, with addresses and sizes in bytes."""

    @abstractmethod
    def wait(self, task: Task) -> int:
        """Waits for the task's end. A task can be waited for once."""

    @abstractmethod
    def check(self, task: Task) -> tuple[int, bool]:
        """A status, and whether the task has ended. Never blocks."""

    @abstractmethod
    def commit(self, block_ids: Sequence[str], is_success: bool = True) -> None:
        """Makes written blocks visible, or discards them."""
