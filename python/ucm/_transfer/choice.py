"""Chooses a path at start-up, by sending a pattern through the engine's real tensors."""

import os
import tempfile
import uuid
from collections.abc import Sequence

import torch

from ucm._core import Blocks, Layout, Settings
from ucm._errors import StoreError
from ucm._native import ID_BYTES
from ucm._settings.store import only_cache
from ucm._shared_memory import pool_directory, room_for_a_pool
from ucm._transfer.path import NativePath, Path, Share
from ucm._transfer.torch_path import TorchPath
from ucm.logger import init_logger

logger = init_logger(__name__)

_PathKind = type[NativePath] | type[TorchPath]


def _pattern(segment: int, rows: int, size: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(segment)
    return torch.randint(1, 256, (rows, size), dtype=torch.uint8, generator=generator, device="cpu")


def _send_pattern(path: Path, share: Share, blocks: Blocks, sources: list[int]) -> None:
    """Dumps the blocks, and loads each into the other's place. torch writes and checks the bytes,
    so two mistakes of the path cannot cancel out."""
    segments = share.pages.segments
    for number, segment in enumerate(segments):
        segment[sources] = _pattern(number, len(sources), segment.shape[1]).to(segment.device)
    dumped = path.dump(share, blocks, sources).results()
    for segment in segments:
        segment[sources] = 0
    loaded = path.load(share, blocks, sources[::-1]).results()
    if (dumped < 0).any() or (loaded < 0).any():
        raise StoreError(f"a test copy failed with errors {dumped.tolist()}, {loaded.tolist()}")
    for number, segment in enumerate(segments):
        if not torch.equal(
            segment[sources[::-1]].cpu(), _pattern(number, len(sources), segment.shape[1])
        ):
            raise StoreError(f"a test pattern came back changed from {share.pages.device}")


def _round_trip(kind: _PathKind, shares: Sequence[Share], settings: Settings) -> None:
    """Through a small pool of its own, so that nothing stays in the real store."""
    last = shares[0].pages.num_blocks - 1
    sources = sorted({min(1, last), last})
    trials = [Share(each.pages, Layout(each.pages.shards, record_blocks=2)) for each in shares]
    capacity = len(sources) * max(each.pages.block_bytes for each in shares) * 21 // 20 + (2 << 20)
    directory = pool_directory(settings)
    if room_for_a_pool(directory) < 16 * capacity:  # each rank makes one
        directory = tempfile.gettempdir()  # a container's 64 MB is slow, but no reason to stop
    small_pool = [
        *only_cache(settings),
        ("unique_id", uuid.uuid4().hex),
        ("cache_directory", directory),
        ("cache_persist", "false"),
        ("cache_buffer_capacity_gb", f"{capacity}B"),
    ]
    logger.info("testing the %s path through a temporary Cache, on the next line", kind.name)
    path = kind(trials, small_pool)
    path.store.hide_transfers()
    try:
        for share in trials:
            originals = [segment[sources].cpu() for segment in share.pages.segments]
            try:
                _send_pattern(path, share, Blocks(os.urandom(ID_BYTES * len(sources))), sources)
            finally:
                for segment, original in zip(share.pages.segments, originals, strict=True):
                    segment[sources] = original.to(segment.device)
    finally:
        path.close()


def _open_checked(kind: _PathKind, shares: Sequence[Share], settings: Settings) -> Path:
    # The real store first: the trial's would reclaim a pool that is waiting to be adopted.
    path = kind(shares, settings)
    try:
        _round_trip(kind, shares, settings)
    except BaseException:
        path.close()
        raise
    logger.info("copying KV on %s by the %s path", shares[0].pages.device, kind.name)
    return path


@torch.inference_mode()
def open_path(shares: Sequence[Share], settings: Settings, *, torch_only: bool = False) -> Path:
    """The engine must not be using its tensors yet."""
    if torch_only or not NativePath.reaches(shares[0].pages.device):
        return _open_checked(TorchPath, shares, settings)
    try:
        return _open_checked(NativePath, shares, settings)
    except StoreError as error:
        failure = str(error)
    path = _open_checked(TorchPath, shares, settings)  # a fault of the store stops here
    logger.warning("the native path failed (%s): copying through torch instead", failure)
    return path
