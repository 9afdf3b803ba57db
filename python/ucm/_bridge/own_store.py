"""Records in a user's V1 store, whose blocks all have one size.

A record is cut into pieces, each a block. The first has the record's key for its id and is dumped
last, so a lookup finds only whole records. The others' ids come from the record's first page, which
has a sum of all its bytes: so the pieces of writers whose KV differs never mix.
"""

import errno
import hashlib
import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ucm._bridge.backend import Backend, Kind, ThreadSpec, Transfer
from ucm._bridge.settings import OwnStore
from ucm._errors import BadInputError, StoreError
from ucm._ids import split_ids
from ucm._native import ID_BYTES
from ucm.store.factory_v1 import UcmConnectorFactoryV1
from ucm.store.ucmstore_v1 import UcmKVStoreBaseV1

PIECE_BYTES = 256 << 10
_PAGE_BYTES = 4096
_IDS_AT_ONCE = 256
_SIZES = {"tensor_size": PIECE_BYTES, "shard_size": PIECE_BYTES, "block_size": PIECE_BYTES}
_MISTAKES = (ValueError, TypeError, LookupError, AttributeError, ImportError, AssertionError)

Pieces = NDArray[np.uint8]


def piece_ids(key: bytes, first_page: bytes, count: int) -> list[bytes]:
    stream = hashlib.shake_128(key + first_page).digest(ID_BYTES * count)
    return [key, *split_ids(stream)[1:]]


def _ids(key: bytes, pieces: Pieces) -> list[bytes]:
    return piece_ids(key, pieces[0, :_PAGE_BYTES].tobytes(), len(pieces))


def _count(size: int) -> int:
    return -(-size // PIECE_BYTES)


def _addresses(pieces: Pieces) -> NDArray[np.uint64]:
    starts = np.arange(len(pieces), dtype=np.uint64) * np.uint64(PIECE_BYTES)
    return (starts + np.uint64(pieces.ctypes.data))[:, None]


class _Mover:
    """Moves records through memory of its own. That is never given back, since a store whose
    `wait` has raised may not have finished with it."""

    def __init__(self, store: UcmKVStoreBaseV1) -> None:
        self.store = store
        # Upstream's later connectors pass an event, and its earlier stores take none.
        event = inspect.signature(store.dump_data).parameters.get("prerequisite_handle")
        self._no_event = (0,) if event and event.default is event.empty else ()
        self._buffers: list[Pieces] = [np.empty((0, PIECE_BYTES), np.uint8)]

    def read(self, transfer: Transfer) -> int:
        pieces = self._pieces(_count(transfer.offset + transfer.size))
        if not self._load([transfer.key], pieces[:1]):
            return -errno.ENOENT
        rest = slice(max(transfer.offset // PIECE_BYTES, 1), None)
        is_whole = self._load(_ids(transfer.key, pieces)[rest], pieces[rest])
        end = pieces.nbytes if is_whole else PIECE_BYTES
        return transfer.scatter(pieces.ctypes.data + transfer.offset, end - transfer.offset)

    def write(self, transfer: Transfer) -> int:
        if not transfer.replace and all(self.store.lookup([transfer.key])):
            return 0
        if transfer.replace:
            self.remove(transfer.key)
        count = _count(transfer.size)
        both = self._pieces(2 * count if transfer.replace else count)
        pieces, stored = both[:count], both[count:]
        transfer.gather(pieces.ctypes.data)
        pieces.reshape(-1)[transfer.size :] = 0  # or an earlier record's KV would leave in it
        ids = _ids(transfer.key, pieces)
        self._dump(ids[1:], pieces[1:])
        self._dump(ids[:1], pieces[:1])
        if transfer.replace and not (self._load(ids, stored) and np.array_equal(stored, pieces)):
            return -errno.EPERM  # the store has kept the old bytes, which then stay hidden
        return 0

    def remove(self, key: bytes) -> int:
        """V1 has no such method, but a store may add it."""
        if (remove := getattr(self.store, "remove", None)) is None:
            return -errno.ENOTSUP
        first, ids = self._pieces(1), [key]
        with suppress(Exception):  # a record that cannot be read must go all the same
            if self._load(ids, first):
                ids += self._later_pieces(key, first[0, :_PAGE_BYTES].tobytes())
        if stored := list(itertools.compress(ids, self.store.lookup(ids))):
            remove(stored)
        return 0

    def _later_pieces(self, key: bytes, first_page: bytes) -> Iterator[bytes]:
        for start in itertools.count(1, _IDS_AT_ONCE):
            ids = piece_ids(key, first_page, start + _IDS_AT_ONCE)[start:]
            stored = list(itertools.compress(ids, self.store.lookup(ids)))
            yield from stored
            if ids[-1] not in stored:
                return

    def _pieces(self, count: int) -> Pieces:
        if count > (room := len(self._buffers[-1])):
            size = max(count, 2 * room) * PIECE_BYTES
            memory = np.zeros(size + _PAGE_BYTES, np.uint8)
            aligned = memory[-memory.ctypes.data % _PAGE_BYTES :][:size]  # for direct I/O
            self._buffers.append(aligned.reshape(-1, PIECE_BYTES))
        return self._buffers[-1][:count]

    def _load(self, ids: list[bytes], pieces: Pieces) -> bool:
        """False if one is absent, which not every store reports by raising."""
        if ids and not all(self.store.lookup(ids)):
            return False
        if ids:
            self.store.wait(self.store.load_data(ids, [0] * len(ids), _addresses(pieces)))
        return True

    def _dump(self, ids: list[bytes], pieces: Pieces) -> None:
        if ids:
            rows = _addresses(pieces)
            self.store.wait(self.store.dump_data(ids, [0] * len(ids), rows, *self._no_event))


class PiecesInStore(Backend):
    """As under upstream's connector, one thread alone calls each instance of the store. The
    scheduler's cannot move KV, so a worker's is made beside it if that is ever needed."""

    def __init__(self, own: OwnStore, moves_kv: bool, device_id: str, connects: bool) -> None:
        try:
            self._class = UcmConnectorFactoryV1._registry.find(str(own), own.module_path)
        except ImportError as error:
            raise BadInputError(
                f"cannot import the store {own} ({error}): put its module on PYTHONPATH"
            ) from error
        self.name, self._config = str(own), own.config
        self.identity = f"{self._class.__module__}.{self._class.__qualname__} {own.location}"
        asking, moving = Kind.CONNECT | Kind.LOOKUP, Kind.READ | Kind.WRITE | Kind.REMOVE
        specs = [(asking | moving, 1)] if moves_kv else [(asking, 8), (moving, 1)]
        self.threads = [ThreadSpec(kinds, batch) for kinds, batch in specs]
        self._moves_kv, self._device_id, self._connects = moves_kv, device_id, connects
        self._asked: UcmKVStoreBaseV1
        self._mover: _Mover | None = None

    def connect(self) -> None:
        if self._connects:
            self._asked = self._worker().store if self._moves_kv else self._make(role="scheduler")

    def lookup(self, keys: list[bytes]) -> Sequence[bool]:
        return self._asked.lookup(keys)

    def read(self, transfers: list[Transfer]) -> list[int]:
        return list(map(self._worker().read, transfers))

    def write(self, transfers: list[Transfer]) -> list[int]:
        return list(map(self._worker().write, transfers))

    def remove(self, keys: list[bytes]) -> list[int]:
        return list(map(self._worker().remove, keys))

    def _worker(self) -> _Mover:
        if self._mover is None:
            sizes = {**_SIZES, "tensor_size_list": [PIECE_BYTES], "local_rank_size": 1}
            self._mover = _Mover(self._make(role="worker", device_id=int(self._device_id), **sizes))
        return self._mover

    def _make(self, **added: Any) -> UcmKVStoreBaseV1:
        make: Callable[[dict[str, Any]], UcmKVStoreBaseV1] = self._class
        unique_id = hashlib.sha256(self.identity.encode(errors="replace")).hexdigest()[:32]
        try:
            return make({"unique_id": unique_id, **self._config, **added})
        except Exception as error:
            kind = BadInputError if isinstance(error, _MISTAKES) else StoreError
            raise kind(f"{self.name} could not be made from its config: {error!r}") from error
