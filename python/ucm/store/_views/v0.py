"""What the V0 stores share."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ucm._errors import BadInputError, StoreError
from ucm._ids import namespace
from ucm.logger import init_logger
from ucm.store._views.view import Batch, Start, View, as_integers, as_list
from ucm.store.ucmstore import Task, UcmKVStoreBase

if TYPE_CHECKING:
    import torch

logger = init_logger(__name__)

OWN_KEYS = {"role", "device", "kv_block_size", "io_size"}


class Ranges(NamedTuple):
    """The parallel lists of a transfer."""

    block_ids: list[str]
    offsets: list[int]
    addresses: NDArray[np.uint64]
    sizes: list[int]


def _ranges(
    block_ids: Sequence[str], offset: Sequence[int], address: Sequence[int], size: Sequence[int]
) -> Ranges:
    block_ids = as_list(block_ids, "block ids")
    addresses = as_integers(as_list(address, "addresses"), "addresses")
    offsets = as_integers(as_list(offset, "offsets"), "offsets")
    sizes = as_integers(as_list(size, "sizes"), "sizes")
    if not (len(block_ids),) == offsets.shape == addresses.shape == sizes.shape:
        raise BadInputError("block ids, offsets, addresses and sizes must be equally many")
    return Ranges(block_ids, offsets.tolist(), addresses, sizes.tolist())


def native_ids(block_ids: Sequence[str]) -> list[bytes]:
    block_ids = as_list(block_ids, "block ids")
    for block_id in block_ids:
        if not isinstance(block_id, str):
            raise BadInputError(f"a V0 block id is text, not {block_id!r:.60}")
    return [namespace({"v0 block": name.encode(errors="surrogatepass")}) for name in block_ids]


class V0Store(UcmKVStoreBase):
    _view: View

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__(config)
        if not isinstance(config, Mapping):
            raise BadInputError(f"a store's config is a map of settings, not {config!r:.100}")

    def cc_store(self) -> int:
        """A `ucm_store *` for the C API."""
        return self._view.address()

    def load(
        self, block_ids: Sequence[str], offset: Sequence[int], dst_tensor: Sequence["torch.Tensor"]
    ) -> Task:
        return self._start_with_tensors(self._view.store.load, block_ids, offset, dst_tensor)

    def dump(
        self, block_ids: Sequence[str], offset: Sequence[int], src_tensor: Sequence["torch.Tensor"]
    ) -> Task:
        return self._start_with_tensors(self._view.store.dump, block_ids, offset, src_tensor)

    def fetch_data(
        self,
        block_ids: Sequence[str],
        offset: Sequence[int],
        dst_addr: Sequence[int],
        size: Sequence[int],
    ) -> Task:
        ranges = _ranges(block_ids, offset, dst_addr, size)
        return self._view.start(self._view.store.load, self._batches(ranges))

    def dump_data(
        self,
        block_ids: Sequence[str],
        offset: Sequence[int],
        src_addr: Sequence[int],
        size: Sequence[int],
    ) -> Task:
        ranges = _ranges(block_ids, offset, src_addr, size)
        return self._view.start(self._view.store.dump, self._batches(ranges))

    def wait(self, task: Task) -> int:
        try:
            self._view.finish(task)
        except StoreError as error:
            logger.warning("a transfer failed: %s", error)
            return -1
        return 0

    def check(self, task: Task) -> tuple[int, bool]:
        try:
            return 0, self._view.has_ended(task)
        except BadInputError:
            return -1, False

    def close(self) -> None:
        """Writes down what was committed and lets go of Cache, as a normal exit does."""
        self._view.store.close()

    @abstractmethod
    def _batches(self, ranges: Ranges) -> Iterator[Batch]: ...

    def _start_with_tensors(
        self,
        start: Start,
        block_ids: Sequence[str],
        offset: Sequence[int],
        tensors: Sequence["torch.Tensor"],
    ) -> Task:
        tensors = as_list(tensors, "tensors")
        addresses = [self._view.address_of(tensor) for tensor in tensors]
        ranges = _ranges(block_ids, offset, addresses, [tensor.nbytes for tensor in tensors])
        return self._view.start(start, self._batches(ranges), keep=tensors)
