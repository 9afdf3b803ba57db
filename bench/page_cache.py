"""Call these before each trial, since some kernels drop idle pages of their own accord."""

import os
from collections.abc import Iterable
from pathlib import Path


def read_into_page_cache(files: Iterable[Path]) -> None:
    buffer = bytearray(1 << 18)
    for path in files:
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def drop_from_page_cache(files: Iterable[Path]) -> None:
    for path in files:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
