import errno
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ucm._core import Blocks, Layout, Memory
from ucm._errors import BadInputError, StoreError
from ucm._ids import namespace
from ucm._native import MAX_SHARDS
from ucm._store_settings import NFS_STORE_PIPELINE
from ucm.logger import init_logger
from ucm.store._view import Start, View, accelerator_or_host, as_integers, as_list, whole_number
from ucm.store.ucmstore import Task, UcmKVStoreBase

if TYPE_CHECKING:
    import torch

logger = init_logger(__name__)

_OWN_KEYS = {"role", "device", "kv_block_size", "io_size"}


def _layout(config: Mapping[str, Any]) -> Layout:
    """A shard for each `io_size` bytes, and an empty one that `commit` dumps last."""
    block = whole_number(config, "kv_block_size", 0)
    piece = whole_number(config, "io_size", block)
    if block <= 0 or piece <= 0 or block % piece or block // piece >= MAX_SHARDS:
        raise BadInputError(
            f"io_size ({piece}) must divide kv_block_size ({block}) into fewer than "
            f"{MAX_SHARDS} pieces: both are bytes, and a worker needs them"
        )
    return Layout([*[[piece]] * (block // piece), []])


def _native_ids(block_ids: Sequence[str]) -> list[bytes]:
    block_ids = as_list(block_ids, "block ids")
    for block_id in block_ids:
        if not isinstance(block_id, str):
            raise BadInputError(f"a V0 block id is text, not {block_id!r:.60}")
    return [namespace({"v0 block": name.encode(errors="surrogatepass")}) for name in block_ids]


class UcmNfsStore(UcmKVStoreBase):
    """`Cache|NFS` under the V0 interface. docs/api.md has its config."""

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__(config)
        if not isinstance(config, Mapping):
            raise BadInputError(f"a store's config is a map of settings, not {config!r:.100}")
        device_id = whole_number(config, "device", -1)
        if config.get("role") == "worker":
            layout, device = _layout(config), accelerator_or_host() if device_id >= 0 else "host"
        else:
            layout, device = Layout(), "none"
        config = {"store_pipeline": NFS_STORE_PIPELINE, **config}
        self._view = View.open(config, _OWN_KEYS, layout, device, device_id)

    def cc_store(self) -> int:
        """A `ucm_store *` for the C API."""
        return self._view.address()

    def create(self, block_ids: Sequence[str]) -> list[int]:
        return [-errno.EEXIST if stored else 0 for stored in self.lookup(block_ids)]

    def lookup(self, block_ids: Sequence[str]) -> list[bool]:
        return self._view.lookup(b"".join(_native_ids(block_ids)))

    def prefetch(self, block_ids: Sequence[str]) -> None:
        self._view.prefetch(b"".join(_native_ids(block_ids)))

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
        batches = self._batches(block_ids, offset, dst_addr, size)
        return self._view.start(self._view.store.load, batches, None)

    def dump_data(
        self,
        block_ids: Sequence[str],
        offset: Sequence[int],
        src_addr: Sequence[int],
        size: Sequence[int],
    ) -> Task:
        batches = self._batches(block_ids, offset, src_addr, size)
        return self._view.start(self._view.store.dump, batches, None)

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

    def commit(self, block_ids: Sequence[str], is_success: bool = True) -> None:
        store, layout = self._view.store, self._view.layout
        if not layout.shards:
            raise BadInputError(
                "only the store that dumped a block can commit it: role is not worker"
            )
        ids = _native_ids(block_ids)
        if is_success:
            closing = Memory(np.empty(0, np.uint64), first_shard=len(layout.shards) - 1)
            store.dump(layout, Blocks(b"".join(ids)), closing).finish()
        else:  # a removal would take a stored block too
            stored = self._view.lookup(b"".join(ids))
            partial = [block for block, whole in zip(ids, stored, strict=True) if not whole]
            store.remove(layout, Blocks(b"".join(partial))).finish()

    def close(self) -> None:
        """Writes down what was committed and lets go of Cache, as a normal exit does."""
        self._view.store.close()

    def _start_with_tensors(
        self,
        start: Start,
        block_ids: Sequence[str],
        offset: Sequence[int],
        tensors: Sequence["torch.Tensor"],
    ) -> Task:
        tensors = as_list(tensors, "tensors")
        addresses = [self._view.address_of(tensor) for tensor in tensors]
        sizes = [tensor.nbytes for tensor in tensors]
        return self._view.start(start, self._batches(block_ids, offset, addresses, sizes), tensors)

    def _batches(
        self,
        block_ids: Sequence[str],
        offset: Sequence[int],
        address: Sequence[int],
        size: Sequence[int],
    ) -> Iterator[tuple[Blocks, Memory]]:
        """One for each range of bytes that is named."""
        shards = self._view.layout.shards
        if not shards:
            raise BadInputError("this store is for lookups alone: set role to worker")
        piece, ids = shards[0][0], _native_ids(block_ids)
        block_bytes = piece * (len(shards) - 1)
        addresses = as_integers(as_list(address, "addresses"), "addresses")
        offsets = as_integers(as_list(offset, "offsets"), "offsets")
        sizes = as_integers(as_list(size, "sizes"), "sizes")
        if not (len(ids),) == offsets.shape == addresses.shape == sizes.shape:
            raise BadInputError("block ids, offsets, addresses and sizes must be equally many")
        rows_by_range: dict[tuple[int, int], list[int]] = {}
        for row, (start, length) in enumerate(zip(offsets.tolist(), sizes.tolist(), strict=True)):
            if start % piece or length % piece or not start < start + length <= block_bytes:
                raise BadInputError(
                    f"{length} bytes at offset {start} are not whole pieces of io_size ({piece}) "
                    f"within kv_block_size ({block_bytes})"
                )
            rows_by_range.setdefault((start, length), []).append(row)
        for (start, length), rows in rows_by_range.items():
            pieces = addresses[rows, None] + np.arange(0, length, piece, np.uint64)
            memory = Memory(pieces, start // piece, length // piece, self._view.stream())
            yield Blocks(b"".join(ids[row] for row in rows)), memory
