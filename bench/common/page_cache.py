"""Call these before each trial, since some kernels drop idle pages of their own accord."""

from collections.abc import Iterable
from pathlib import Path

from ucm._cli.probe import drop_from_page_cache as drop_from_page_cache


def read_into_page_cache(files: Iterable[Path]) -> None:
    buffer = bytearray(1 << 18)
    for path in files:
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass
