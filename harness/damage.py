"""Damage to record files. It is done in place, so that a reader may meet it half done."""

import os
from pathlib import Path


def flip(record: Path, place: float = 0.5) -> None:
    """One bit, at a fraction of the file's length."""
    with record.open("r+b", buffering=0) as file:
        offset = int(os.fstat(file.fileno()).st_size * place)
        if byte := os.pread(file.fileno(), 1, offset):
            os.pwrite(file.fileno(), bytes([byte[0] ^ 0x40]), offset)


def truncate(record: Path, place: float = 0.5) -> None:
    os.truncate(record, int(record.stat().st_size * place))


def swap(record: Path, other: Path) -> None:
    """Each file stays a valid record, under the other's name."""
    with record.open("r+b") as first, other.open("r+b") as second:
        for file, content in ((first, second.read()), (second, first.read())):
            file.seek(0)
            file.write(content)
            file.truncate()
