"""The V1 store interface. A block id is 16 bytes, and a failure is a RuntimeError."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    import torch

_Addresses = Sequence[Sequence[int]] | NDArray[np.uint64]


class Task:
    """A transfer in flight. Only the store that made it can read it."""


class UcmKVStoreBaseV1(ABC):
    def __init__(self, config: dict[str, Any]) -> None:
        self.config = config

    @abstractmethod
    def cc_store(self) -> int:
        """The address of the native store."""

    @abstractmethod
    def lookup(self, block_ids: Sequence[bytes]) -> list[bool]:
        """Whether each block is stored."""

    @abstractmethod
    def lookup_on_prefix(self, block_ids: Sequence[bytes]) -> int:
        """The index of the last block before the first miss; -1 if the first block misses."""

    def lookup_on_reverse(self, block_ids: Sequence[bytes]) -> int:
        """The index of the last block that is stored; -1 if none is."""
        return max((index for index, hit in enumerate(self.lookup(block_ids)) if hit), default=-1)

    @abstractmethod
    def prefetch(self, block_ids: Sequence[bytes]) -> None:
        """Hints that these blocks will be loaded soon."""

    @abstractmethod
    def load(
        self,
        block_ids: Sequence[bytes],
        shard_index: Sequence[int],
        dst_tensor: Sequence[Sequence["torch.Tensor"]],
    ) -> Task:
        """Starts filling a row of tensors from one shard of each block."""

    @abstractmethod
    def dump(
        self,
        block_ids: Sequence[bytes],
        shard_index: Sequence[int],
        src_tensor: Sequence[Sequence["torch.Tensor"]],
    ) -> Task:
        """Starts storing a row of tensors as one shard of each block."""

    @abstractmethod
    def load_data(
        self, block_ids: Sequence[bytes], shard_index: Sequence[int], dst_addr: _Addresses
    ) -> Task:
        """As `load`, with the tensors' addresses."""

    @abstractmethod
    def dump_data(
        self,
        block_ids: Sequence[bytes],
        shard_index: Sequence[int],
        src_addr: _Addresses,
        prerequisite_handle: int = 0,
    ) -> Task:
        """As `dump`, with the tensors' addresses, after the given CUDA event if there is one."""

    @abstractmethod
    def wait(self, task: Task) -> None:
        """Waits for the task's end, and raises if it failed. A task can be waited for once."""

    @abstractmethod
    def check(self, task: Task) -> bool:
        """Whether the task has ended. Never blocks."""
