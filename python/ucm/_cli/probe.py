"""Saves and loads through one tier alone, apart from the records that it holds.

Cache and the directory tiers get a scratch folder in the configured location, so that they have a
budget of their own and evict nothing. Other tiers get random ids, which are removed afterwards.
"""

import errno
import os
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ucm._core import Blocks, Layout, Memory, Settings, Store
from ucm._errors import StoreError
from ucm._inspection.scan import Medium, TierInfo
from ucm._native import ID_BYTES
from ucm._settings.store import is_third_party_key

_SHARDS = 32
_GROWTH_SECONDS = 60
_PLACING_KEYS = (
    "storage_backends",
    "nfs_storage_backends",
    "ds3fs_storage_backends",
    "s3_url",
    "valkey_url",
)


class ReadOnlyError(StoreError):
    """The tier serves this user hits, but takes no record."""


@dataclass(frozen=True)
class Trial:
    save_seconds: float
    load_seconds: float
    bytes: int


def drop_from_page_cache(files: Iterable[Path]) -> None:
    for path in files:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def nearest_directory(path: str) -> Path:
    """Where a store that is not there yet would be made."""
    absolute = Path(path).absolute()
    return next(each for each in (absolute, *absolute.parents) if os.path.lexists(each))


def _scratch_folders(tier: TierInfo, cleanup: ExitStack) -> list[str]:
    if tier.medium is Medium.POOL:
        key, parents = "cache_directory", [Path(tier.paths[0])]
    elif tier.medium is Medium.DIRECTORY:
        key, parents = "storage_backends", [*map(nearest_directory, tier.paths)]
    else:
        return []
    folders = []
    for parent in parents:
        try:
            scratch = tempfile.TemporaryDirectory(None, "ucm-probe-", parent, True)
        except OSError as error:
            raise StoreError(
                f"cannot write to {parent} ({error.strerror}): set {key} to a directory that "
                "this user can write"
            ) from None
        folders.append(cleanup.enter_context(scratch))
    return folders


def _alone(settings: Settings, tier: TierInfo, folders: Sequence[str], size: int) -> Settings:
    own = f"{tier.name.lower()}_"
    kept = [
        (key, value)
        for key, value in settings
        if key not in _PLACING_KEYS
        and not key.endswith("_daily_write_gb")
        and (key.lower().startswith(own) or not is_third_party_key(key))
    ]
    kept.append(("store_pipeline", tier.name))
    if tier.medium is Medium.POOL:
        budget = f"{size * 9 // 8 + (4 << 20)}B"
        return [*kept, ("cache_directory", folders[0]), ("cache_buffer_capacity_gb", budget)]
    if tier.medium is Medium.DIRECTORY:
        return [*kept, (f"{own}capacity_gb", "0"), *(("storage_backends", at) for at in folders)]
    return [*kept, *((f"{own}url", url) for url in tier.paths[:1] if url)]


def _wait_until_grown(store: Store) -> None:
    """A server's pool has grown by the time that it is needed."""
    deadline = time.monotonic() + _GROWTH_SECONDS
    while time.monotonic() < deadline:
        stats = store.stats()
        if stats.cache_ready_bytes >= stats.cache_capacity_bytes:
            return
        time.sleep(0.005)


def _trial(store: Store, folders: Sequence[str], records: int, shard_bytes: int) -> Trial:
    layout, blocks = Layout([[shard_bytes]] * _SHARDS), Blocks(os.urandom(ID_BYTES * records))
    cells = records * _SHARDS
    saved = np.random.default_rng().integers(0, 2**63, cells * shard_bytes // 8, np.uint64)
    loaded = np.ones_like(saved)  # touched, as an engine's memory is
    offsets = np.arange(cells, dtype=np.uint64) * np.uint64(shard_bytes)
    source, target = (
        Memory(offsets + np.uint64(at.ctypes.data), owner=at) for at in (saved, loaded)
    )
    try:
        started = time.perf_counter()
        save = store.dump(layout, blocks, source)
        if -errno.EROFS in save.results():
            raise ReadOnlyError("the tier is read-only: allow this user to write and delete")
        save.finish()
        drop_from_page_cache(file for at in folders for file in Path(at).glob("*/???/*"))
        written = time.perf_counter()
        store.load(layout, blocks, target).finish()
        ended = time.perf_counter()
    finally:
        left = int((store.remove(layout, blocks).results() < 0).sum())
    if not np.array_equal(saved, loaded):
        raise StoreError("other bytes came back than were saved: test this machine's memory")
    if left:
        raise StoreError(f"{left} test records could not be removed: allow this user to delete")
    return Trial(written - started, ended - written, saved.nbytes)


def run_trials(
    settings: Settings,
    tier: TierInfo,
    size: int,
    record_bytes: int,
    rounds: int,
    advance: Callable[[], None] = lambda: None,
) -> list[Trial]:
    """A file's save counts until it is synced, and its load comes from there."""
    shard_bytes = max(min(record_bytes, size) // _SHARDS // 8 * 8, 8)
    records = max(size // (shard_bytes * _SHARDS), 1)
    # Each record also takes a header, and in a pool the rest of its last extent.
    footprint = records * (shard_bytes * _SHARDS + min(max(size >> 15, 20 << 10), 1 << 20))
    with ExitStack() as cleanup:
        folders = _scratch_folders(tier, cleanup)
        store = cleanup.enter_context(closing(Store(_alone(settings, tier, folders, footprint))))
        _wait_until_grown(store)
        trials = []
        for _ in range(rounds):
            trials.append(_trial(store, folders, records, shard_bytes))
            advance()
        return trials
