"""What the V0 and V1 views of the C store share."""

import contextlib
import errno
import itertools
import operator
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from ucm import _core, _native
from ucm._core import Blocks, Layout, Memory, Store
from ucm._errors import BadInputError, StoreError, StoreNotFoundError, StoreUnhealthyError
from ucm._settings.store import (
    log_unneeded,
    lossy_codec,
    native_settings,
    unneeded_keys,
    with_our_pipeline,
)
from ucm.logger import init_logger
from ucm.store import ucmstore, ucmstore_v1

if TYPE_CHECKING:
    import torch

logger = init_logger(__name__)

_ERRORS = {-errno.ENOENT: StoreNotFoundError, -errno.ETIMEDOUT: StoreUnhealthyError}

Item = TypeVar("Item")
Batch = tuple[Layout, Blocks, Memory]
Start = Callable[[Layout, Blocks, Memory], _core.Task]


def whole_number(config: Mapping[str, Any], key: str, default: int) -> int:
    value = config.get(key)
    if value is None:
        return default
    try:
        return int(value) if isinstance(value, str) else operator.index(value)
    except (TypeError, ValueError):
        raise BadInputError(f"{key} is {value!r:.100}: give a whole number") from None


def as_list(values: Iterable[Item], what: str) -> list[Item]:
    """A copy, since the caller may change its own list while a task needs what was in it."""
    if not isinstance(values, str | bytes):
        with contextlib.suppress(TypeError):
            return list(values)
    raise BadInputError(f"{what} must be a list, not {values!r:.60}")


def as_integers(values: object, what: str) -> NDArray[np.uint64]:
    try:
        array = np.asarray(values)
    except ValueError:
        raise BadInputError(f"the rows of {what} differ in length") from None
    except (TypeError, RuntimeError):
        raise BadInputError(f"{what} must be whole numbers in host memory") from None
    if array.size and (array.dtype.kind not in "iu" or array.min() < 0):
        raise BadInputError(f"{what} must be whole numbers, none negative")
    return np.ascontiguousarray(array, np.uint64)


def accelerator_or_host() -> str:
    if _native.has_cuda_gpu():
        return "cuda"
    torch = sys.modules.get("torch")
    if torch and hasattr(torch, "accelerator") and torch.accelerator.is_available():
        raise BadInputError(
            f"this store cannot reach {torch.accelerator.current_accelerator()} memory by "
            "address: set device to host, and pass host memory"
        )
    return "host"


@dataclass(eq=False)
class ViewTask(ucmstore.Task, ucmstore_v1.Task):
    task_id: int
    parts: list[_core.Task]


class View:
    """A store, the layout of its blocks, and the tasks that nobody has waited for yet."""

    def __init__(self, store: Store, layout: Layout, device: str, device_id: int = 0) -> None:
        self.store = store
        self.layout = layout
        self.device = device
        self._device_id = device_id
        self._task_ids = itertools.count(1)
        self._tasks: dict[int, ViewTask] = {}

    @classmethod
    def open(
        cls,
        config: Mapping[str, Any],
        own_keys: Collection[str],
        layout: Layout,
        device: str,
        device_id: int,
    ) -> "View":
        config, warnings = with_our_pipeline(config)
        settings = native_settings(config, own_keys)
        log_unneeded(unneeded_keys(config) - {*own_keys})
        if lossy_codec(settings) and layout.shards and not layout.can_be_quantised():
            warnings.append("compression is lossy, but KV stays exact unless data_type is 0 (bf16)")
        for warning in warnings:
            logger.warning("%s", warning)
        store = Store([*settings, ("device", device), ("device_id", str(max(device_id, 0)))])
        return cls(store, layout, device, device_id)

    def address(self) -> int:
        return self.store.handle.value or 0

    def lookup(self, ids: bytes) -> list[bool]:
        found: list[bool] = (self.store.lookup(self.layout, Blocks(ids)).results() >= 0).tolist()
        return found

    def prefetch(self, ids: bytes) -> None:
        if self.layout.shards and self.store.tiers[0] == "Cache":
            self.store.prefetch(self.layout, Blocks(ids))

    def address_of(self, tensor: "torch.Tensor") -> int:
        kind = "cuda" if self.device == "cuda" else "cpu"
        if not hasattr(tensor, "data_ptr"):
            raise BadInputError(f"expected a tensor, not {type(tensor).__name__}")
        if tensor.device.type != kind:
            raise BadInputError(
                f"this store moves {kind} memory, but a tensor is on {tensor.device}: "
                "move the tensor, or set the store's device"
            )
        if str(tensor.layout) != "torch.strided" or not tensor.is_contiguous():
            raise BadInputError("a tensor is not contiguous: pass each of its runs on its own")
        end = tensor.storage_offset() * tensor.element_size() + tensor.nbytes
        if tensor.untyped_storage().nbytes() < end:
            raise BadInputError("a tensor's storage was freed or shrunk: pass one that has memory")
        return tensor.data_ptr()

    def stream(self) -> int:
        torch = sys.modules.get("torch")
        if self.device != "cuda" or not torch:
            return 0
        return int(torch.cuda.current_stream(self._device_id).cuda_stream)

    def start(self, start: Start, batches: Iterable[Batch], keep: object = None) -> ViewTask:
        """`keep` stays alive until the task has ended."""
        parts = [
            start(layout, blocks, replace(memory, owner=keep))
            for layout, blocks, memory in list(batches)
        ]
        task = ViewTask(next(self._task_ids), parts)
        self._tasks[task.task_id] = task
        return task

    def _known(self, task: object) -> ViewTask:
        if not isinstance(task, ViewTask) or self._tasks.get(task.task_id) is not task:
            raise BadInputError("the task is not this store's, or was already waited for")
        return task

    def has_ended(self, task: object) -> bool:
        return all(part.wait(0) for part in self._known(task).parts)

    def finish(self, task: object) -> None:
        known = self._known(task)
        for part in known.parts:
            part.wait()
        del self._tasks[known.task_id]
        for part in known.parts:
            try:
                part.finish()
            except StoreError as error:
                cause = next((int(each) for each in part.results() if each < 0), 0)
                raise _ERRORS.get(cause, type(error))(*error.args) from None
