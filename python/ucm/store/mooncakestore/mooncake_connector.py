import functools
from collections.abc import Iterator, Sequence
from typing import Any

from ucm._core import Blocks, Layout, Memory
from ucm._errors import BadInputError
from ucm._ids import namespace
from ucm.store._views.v0 import OWN_KEYS, Ranges, V0Store, native_ids
from ucm.store._views.view import Batch, View, ViewTask, accelerator_or_host, whole_number

MooncakeTask = ViewTask


def _piece_id(block: bytes, offset: int) -> bytes:
    return namespace({"v0 block": block, "offset": b"%d" % offset})


class UcmMooncakeStore(V0Store):
    """Mooncake under the V0 interface. What is dumped at each offset of a block is a record of its
    own, of any size, and is stored once `wait` returns."""

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__(config)
        device_id = whole_number(config, "device", -1)
        device = accelerator_or_host() if device_id >= 0 else "host"
        self._moves_kv = config.get("role") != "scheduler"
        self._layout_of = functools.cache(lambda size: Layout([[size]]))
        config = {"store_pipeline": "Mooncake", **config}
        self._view = View.open(
            config, OWN_KEYS, Layout(), device if self._moves_kv else "none", device_id
        )

    def create(self, block_ids: Sequence[str]) -> list[int]:
        return [0] * len(native_ids(block_ids))

    def lookup(self, block_ids: Sequence[str]) -> list[bool]:
        """Whether each block has something at offset 0."""
        return self._view.lookup(b"".join(_piece_id(each, 0) for each in native_ids(block_ids)))

    def prefetch(self, block_ids: Sequence[str]) -> None:
        """There is nowhere to fetch to."""

    def commit(self, block_ids: Sequence[str], is_success: bool = True) -> None:
        """Dumps are not held back for it."""

    def shutdown(self) -> None:
        self.close()

    def _batches(self, ranges: Ranges) -> Iterator[Batch]:
        """One for each size."""
        if not self._moves_kv:
            raise BadInputError("this store is for lookups alone: set role to worker")
        ids = list(map(_piece_id, native_ids(ranges.block_ids), ranges.offsets))
        rows_by_size: dict[int, list[int]] = {}
        for row, size in enumerate(ranges.sizes):
            rows_by_size.setdefault(size, []).append(row)
        for size, rows in rows_by_size.items():
            memory = Memory(ranges.addresses[rows], stream=self._view.stream())
            yield self._layout_of(size), Blocks(b"".join(ids[row] for row in rows)), memory
