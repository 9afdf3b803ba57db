import errno
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ucm._core import Blocks, Layout, Memory
from ucm._errors import BadInputError
from ucm._native import MAX_SHARDS
from ucm._settings.store import NFS_STORE_PIPELINE
from ucm.store._views.v0 import OWN_KEYS, Ranges, V0Store, native_ids
from ucm.store._views.view import Batch, View, ViewTask, accelerator_or_host, whole_number

NfsTask = ViewTask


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


class UcmNfsStore(V0Store):
    """`Cache|NFS` under the V0 interface. docs/reference/api.md has its config."""

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__(config)
        device_id = whole_number(config, "device", -1)
        if config.get("role") == "worker":
            layout, device = _layout(config), accelerator_or_host() if device_id >= 0 else "host"
        else:
            layout, device = Layout(), "none"
        config = {"store_pipeline": NFS_STORE_PIPELINE, **config}
        self._view = View.open(config, OWN_KEYS, layout, device, device_id)

    def create(self, block_ids: Sequence[str]) -> list[int]:
        return [-errno.EEXIST if stored else 0 for stored in self.lookup(block_ids)]

    def lookup(self, block_ids: Sequence[str]) -> list[bool]:
        return self._view.lookup(b"".join(native_ids(block_ids)))

    def prefetch(self, block_ids: Sequence[str]) -> None:
        self._view.prefetch(b"".join(native_ids(block_ids)))

    def commit(self, block_ids: Sequence[str], is_success: bool = True) -> None:
        store, layout = self._view.store, self._view.layout
        if not layout.shards:
            raise BadInputError(
                "only the store that dumped a block can commit it: role is not worker"
            )
        ids = native_ids(block_ids)
        if is_success:
            closing = Memory(np.empty(0, np.uint64), first_shard=len(layout.shards) - 1)
            store.dump(layout, Blocks(b"".join(ids)), closing).finish()
        else:  # a removal would take a stored block too
            stored = self._view.lookup(b"".join(ids))
            partial = [block for block, whole in zip(ids, stored, strict=True) if not whole]
            store.remove(layout, Blocks(b"".join(partial))).finish()

    def _batches(self, ranges: Ranges) -> Iterator[Batch]:
        """One for each range of bytes that is named."""
        shards = self._view.layout.shards
        if not shards:
            raise BadInputError("this store is for lookups alone: set role to worker")
        piece, ids = shards[0][0], native_ids(ranges.block_ids)
        block_bytes = piece * (len(shards) - 1)
        rows_by_range: dict[tuple[int, int], list[int]] = {}
        for row, (start, length) in enumerate(zip(ranges.offsets, ranges.sizes, strict=True)):
            if start % piece or length % piece or not start < start + length <= block_bytes:
                raise BadInputError(
                    f"{length} bytes at offset {start} are not whole pieces of io_size ({piece}) "
                    f"within kv_block_size ({block_bytes})"
                )
            rows_by_range.setdefault((start, length), []).append(row)
        for (start, length), rows in rows_by_range.items():
            addresses = ranges.addresses[rows, None] + np.arange(0, length, piece, np.uint64)
            memory = Memory(addresses, start // piece, length // piece, self._view.stream())
            yield self._view.layout, Blocks(b"".join(ids[row] for row in rows)), memory
