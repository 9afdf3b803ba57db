"""Notes that say which model a namespace stands for. Only people need them: no hit does."""

import json
import os
import re
import secrets
import stat
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ucm._core import Settings
from ucm._errors import StoreError
from ucm._inspection.scan import FORMAT_DIRECTORY, Medium, TierInfo, tiers_of
from ucm._paths import cache_home
from ucm.logger import init_logger

logger = init_logger(__name__)

_NAME = re.compile(r"[0-9a-f]{32}\.model")
_MAX_NOTES = 1000  # each run with a private namespace leaves one
_MAX_NAMES = 16
_MAX_BYTES = 1 << 17


@dataclass(frozen=True)
class Note:
    names: list[str]  # the latest server's first: its model, then the names that it serves it by
    dtype: str


def home_folder() -> Path:
    return cache_home() / "models"


def store_folders(tiers: Sequence[TierInfo]) -> list[Path]:
    roots = (tier.paths[0] for tier in tiers if tier.medium is Medium.DIRECTORY)
    return [Path(root, FORMAT_DIRECTORY) for root in roots]


def make_home_folder() -> Path:
    folder = home_folder()
    folder.parent.mkdir(0o700, parents=True, exist_ok=True)
    folder.mkdir(0o700, exist_ok=True)
    return folder


def write_json(path: Path, content: object) -> None:
    """Readers see all of it or none."""
    mode = 0o660 if path.parent.stat().st_mode & stat.S_IWGRP else 0o600
    temporary = path.with_suffix(f".{secrets.token_hex(8)}.tmp")
    try:
        with open(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "w") as file:
            json.dump(content, file)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def read_json(path: Path, max_bytes: int = _MAX_BYTES) -> object:
    """None if it is absent or broken."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            return json.loads(os.read(descriptor, max_bytes))
        finally:
            os.close(descriptor)
    except (OSError, ValueError, RecursionError):
        return None


def _read(path: Path) -> Note | None:
    match read_json(path):
        case {"names": [_, *_] as names, "dtype": str(dtype)}:
            return Note(names, dtype) if all(isinstance(name, str) for name in names) else None
    return None


def _notes_in(folder: Path) -> list[Path]:
    try:
        return [folder / name for name in os.listdir(folder) if _NAME.fullmatch(name)]
    except OSError:
        return []


def read_notes(tiers: Sequence[TierInfo]) -> dict[bytes, Note]:
    folders = store_folders(tiers) or [home_folder()]
    paths = (path for folder in folders for path in _notes_in(folder))
    return {bytes.fromhex(path.stem): note for path in paths if (note := _read(path))}


def _write(folder: Path, namespace: bytes, note: Note) -> None:
    path = folder / f"{namespace.hex()}.model"
    earlier = _read(path)
    names = [*dict.fromkeys([*note.names, *(earlier.names if earlier else ())])][:_MAX_NAMES]
    write_json(path, {"names": names, "dtype": note.dtype, "time": int(time.time())})
    if len(notes := _notes_in(folder)) > _MAX_NOTES:
        for old in sorted(notes, key=lambda each: each.lstat().st_mtime_ns)[:-_MAX_NOTES]:
            old.unlink(missing_ok=True)


def _leave(settings: Settings, namespace: bytes, note: Note) -> None:
    try:
        for folder in store_folders(tiers_of(settings)) or [make_home_folder()]:
            _write(folder, namespace, note)
    except (OSError, StoreError) as error:
        logger.debug("`ucm stat` may not know this model's name: %s", error)


def leave_note(settings: Settings, namespace: bytes, note: Note) -> threading.Thread:
    """On a thread that nothing waits for, since a mount may hang."""
    thread = threading.Thread(None, _leave, "ucm-note", (settings, namespace, note), daemon=True)
    thread.start()
    return thread
