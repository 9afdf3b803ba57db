import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ucm._core import Blocks, Element, Layout, Memory, ShardShape, leading_successes
from ucm._errors import BadInputError
from ucm._native import ID_BYTES, MAX_SEGMENTS, MAX_SHARDS
from ucm._settings.store import with_our_pipeline
from ucm.store._views.view import (
    Batch,
    Start,
    View,
    ViewTask,
    accelerator_or_host,
    as_integers,
    as_list,
    whole_number,
)
from ucm.store.pipeline.errors import StoreNotFoundError, StoreUnhealthyError
from ucm.store.ucmstore_v1 import Task, UcmKVStoreBaseV1, _Addresses

if TYPE_CHECKING:
    import torch

__all__ = [
    "StoreNotFoundError",
    "StoreUnhealthyError",
    "UcmPipelineStore",
    "UcmPipelineStoreBuilder",
    "UcmPipelineStoreTransTask",
]

UcmPipelineStoreTransTask = ViewTask

_OWN_KEYS = {
    "data_type",
    "device",
    "device_id",
    "tensor_size",
    "tensor_size_list",
    "shard_size",
    "block_size",
}
_Tensors = Sequence[Sequence["torch.Tensor"]]


def _layout(config: Mapping[str, Any], needed: bool) -> Layout:
    block = whole_number(config, "block_size", 0)
    if block <= 0 and not needed:
        return Layout()
    sizes = config.get("tensor_size_list")
    listed = as_integers(() if sizes is None else sizes, "tensor_size_list").ravel().tolist()
    shard = whole_number(config, "shard_size", 0) or sum(listed) or block
    tensor = whole_number(config, "tensor_size", 0) or (0 if listed else shard)
    if block <= 0 or shard <= 0 or tensor < 0 or block % shard or (tensor and shard % tensor):
        raise BadInputError(
            f"tensor_size ({tensor}) must divide shard_size ({shard}), and that block_size "
            f"({block}): all three are bytes, and a store with a device_id needs them"
        )
    if block // shard > MAX_SHARDS or (tensor and block // tensor > MAX_SEGMENTS):
        raise BadInputError(f"a block has {MAX_SHARDS} shards and {MAX_SEGMENTS} tensors at most")
    segments = [tensor] * (shard // tensor) if tensor else listed
    if sum(segments) != shard:
        raise BadInputError(f"tensor_size_list adds up to {sum(segments)}, not to shard_size")
    is_bf16 = whole_number(config, "data_type", -1) == 0  # the only type that upstream has
    shape = ShardShape(Element.BF16 if is_bf16 else Element.UNKNOWN)
    return Layout([segments] * (block // shard), shapes=[shape] * (block // shard))


def _joined(block_ids: Sequence[bytes]) -> bytes:
    block_ids = as_list(block_ids, "block ids")
    with contextlib.suppress(TypeError):  # a loop in Python would take half of a lookup's time
        joined, count = b"".join(block_ids), len(block_ids)
        if len(joined) == count * ID_BYTES and list(map(len, block_ids)).count(ID_BYTES) == count:
            return joined
    bad = next(each for each in block_ids if not isinstance(each, bytes) or len(each) != ID_BYTES)
    raise BadInputError(f"a block id is {ID_BYTES} bytes, not {bad!r:.60}")


class UcmPipelineStoreBuilder:
    """Upstream's builders stack C++ libraries. Here `store_pipeline` alone makes a pipeline."""

    @classmethod
    def register(cls, name: str, builder: Callable[..., None]) -> None:
        raise BadInputError(
            f"the builder of {name!r:.100} cannot be used, because this UCM loads no C++ stages: "
            "name the tiers in store_pipeline, and write your own (docs/guides/custom-tier.md)"
        )

    @classmethod
    def get(cls, name: str) -> None:
        """No pipeline has a builder."""


class UcmPipelineStore(UcmKVStoreBaseV1):
    """A pipeline of tiers, such as `Cache|Posix`. docs/reference/api.md has its config."""

    _DEFAULT_PIPELINE = "Cache|Posix"

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__(config)
        if not isinstance(config, Mapping):
            raise BadInputError(f"a store's config is a map of settings, not {config!r:.100}")
        config = {
            **config,
            "store_pipeline": config.get("store_pipeline") or self._DEFAULT_PIPELINE,
        }
        pipeline = with_our_pipeline(config)[0]["store_pipeline"]
        device_id = whole_number(config, "device_id", -1)
        if config.get("device"):
            device = str(config["device"]).strip().lower()
        elif device_id < 0:
            device = "none"
        else:  # upstream's stores without Cache take host memory on every machine
            device = accelerator_or_host() if "cache" in str(pipeline).lower() else "host"
        layout = _layout(config, needed=device != "none")
        self._view = View.open(config, _OWN_KEYS, layout, device, device_id)

    @classmethod
    def _over(cls, view: View, config: dict[str, Any]) -> "UcmPipelineStore":
        store = cls.__new__(cls)
        store.config = config
        store._view = view
        return store

    def cc_store(self) -> int:
        """A `ucm_store *` for the C API."""
        return self._view.address()

    def lookup(self, block_ids: Sequence[bytes]) -> list[bool]:
        return self._view.lookup(_joined(block_ids))

    def lookup_on_prefix(self, block_ids: Sequence[bytes]) -> int:
        task = self._view.store.lookup_prefix(self._view.layout, Blocks(_joined(block_ids)))
        return leading_successes(task.results()) - 1

    def prefetch(self, block_ids: Sequence[bytes]) -> None:
        self._view.prefetch(_joined(block_ids))

    def load(
        self, block_ids: Sequence[bytes], shard_index: Sequence[int], dst_tensor: _Tensors
    ) -> Task:
        return self._start_with_tensors(self._view.store.load, block_ids, shard_index, dst_tensor)

    def dump(
        self, block_ids: Sequence[bytes], shard_index: Sequence[int], src_tensor: _Tensors
    ) -> Task:
        return self._start_with_tensors(self._view.store.dump, block_ids, shard_index, src_tensor)

    def load_data(
        self, block_ids: Sequence[bytes], shard_index: Sequence[int], dst_addr: _Addresses
    ) -> Task:
        batches = self._batches(block_ids, shard_index, dst_addr)
        return self._view.start(self._view.store.load, batches)

    def dump_data(
        self,
        block_ids: Sequence[bytes],
        shard_index: Sequence[int],
        src_addr: _Addresses,
        prerequisite_handle: int = 0,
    ) -> Task:
        event = as_integers([prerequisite_handle or 0], "prerequisite_handle")
        if event.ndim != 1:
            raise BadInputError("prerequisite_handle is one event's handle, or 0")
        batches = self._batches(block_ids, shard_index, src_addr, int(event[0]))
        return self._view.start(self._view.store.dump, batches)

    def wait(self, task: Task) -> None:
        self._view.finish(task)

    def check(self, task: Task) -> bool:
        return self._view.has_ended(task)

    def flush(self) -> None:
        """Waits until every earlier dump is in the last tier."""
        self._view.store.flush().finish()

    def close(self) -> None:
        """Writes down what was dumped and lets go of Cache, as a normal exit does."""
        self._view.store.close()

    def _shards(self) -> Sequence[Sequence[int]]:
        if not self._view.layout.shards:
            raise BadInputError("this store is for lookups alone: give it a device_id and sizes")
        return self._view.layout.shards

    def _start_with_tensors(
        self, start: Start, block_ids: Sequence[bytes], shard_index: Sequence[int], given: _Tensors
    ) -> Task:
        sizes = self._shards()[0]
        tensors = [as_list(row, "a row of tensors") for row in as_list(given, "tensors")]
        rows = [[self._view.address_of(tensor) for tensor in row] for row in tensors]
        for row in tensors:
            for index, tensor in enumerate(row):
                if tensor.nbytes != (size := sizes[index % len(sizes)]):
                    raise BadInputError(
                        f"a tensor has {tensor.nbytes} bytes, not tensor_size's {size}"
                    )
        return self._view.start(start, self._batches(block_ids, shard_index, rows), keep=tensors)

    def _batches(
        self, given: Sequence[bytes], shard_index: Sequence[int], rows: _Addresses, event: int = 0
    ) -> Iterator[Batch]:
        """One for each shard that is named; or just one, if the rows cover whole blocks."""
        shards, ids, stream = self._shards(), _joined(given), self._view.stream()
        addresses = as_integers(rows, "addresses")
        if not ids and not addresses.size:
            return
        count = len(ids) // ID_BYTES
        if addresses.ndim != 2 or len(addresses) != count:
            raise BadInputError(f"{count} block ids need as many rows of addresses")
        if addresses.shape[1] == sum(map(len, shards)):
            yield self._view.layout, Blocks(ids), Memory(addresses, stream=stream, event=event)
            return
        indexes = as_integers(shard_index, "shard_index")
        if indexes.shape != (count,) or indexes.max() >= len(shards):
            raise BadInputError(f"each block id needs a shard_index from 0 to {len(shards) - 1}")
        id_rows = np.frombuffer(ids, np.uint8).reshape(-1, ID_BYTES)
        for shard in np.unique(indexes):
            chosen = indexes == shard
            memory = Memory(addresses[chosen], int(shard), 1, stream, event)
            yield self._view.layout, Blocks(id_rows[chosen].tobytes()), memory
