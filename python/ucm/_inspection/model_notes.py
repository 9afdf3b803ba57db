"""Notes that say which model and settings a namespace stands for. No hit needs them."""

import json
import os
import re
import secrets
import stat
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from ucm._inspection.scan import FORMAT_DIRECTORY, Medium, TierInfo
from ucm._paths import cache_home

OR = " or "  # in keying, between the value that a server saves with and others that it loads
_NAME = re.compile(r"[0-9a-f]{32}\.model")
_MAX_NOTES = 1000  # each run with a private namespace leaves one
_MAX_NAMES = 16
_MAX_BYTES = 1 << 17
_TABLES = ("inputs", "effects", "keying", "earlier_keying")


@dataclass(frozen=True)
class Note:
    names: list[str]  # the latest server's first: its model, then the names that it serves it by
    dtype: str
    # The rest are by the names that people know. An older release's note has none of them.
    inputs: Mapping[str, str] = field(default_factory=dict)  # of the namespace
    effects: Mapping[str, str] = field(default_factory=dict)  # mostly follow from the inputs
    keying: Mapping[str, str] = field(default_factory=dict)  # how records are found within it
    earlier_keying: Mapping[str, str] = field(default_factory=dict)  # before its latest change
    time: float = 0  # of the latest start


def changed_names(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    """A name that only one of them has did not apply to the other's server."""
    saved_with = {name: value.split(OR)[0] for name, value in old.items()}
    return [name for name in new if name in old and saved_with[name] not in new[name].split(OR)]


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


def _texts(value: object) -> dict[str, str]:
    pairs = value.items() if isinstance(value, dict) else ()
    return {
        name: text for name, text in pairs if isinstance(text, str) and (name + text).isprintable()
    }


def _read(path: Path) -> Note | None:
    match read_json(path):
        case {"names": [_, *_] as names, "dtype": str(dtype), **rest}:
            if all(isinstance(name, str) for name in names):
                tables = {key: _texts(rest.get(key)) for key in _TABLES}
                at = rest.get("time")
                return Note(names, dtype, **tables, time=at if isinstance(at, int | float) else 0)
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
    earlier = _read(path) or replace(note, keying={})
    names = [*dict.fromkeys([*note.names, *earlier.names])][:_MAX_NAMES]
    before = (
        earlier.keying if changed_names(earlier.keying, note.keying) else earlier.earlier_keying
    )
    write_json(path, asdict(replace(note, names=names, earlier_keying=before, time=time.time())))
    if len(notes := _notes_in(folder)) > _MAX_NOTES:
        for old in sorted(notes, key=lambda each: each.lstat().st_mtime_ns)[:-_MAX_NOTES]:
            old.unlink(missing_ok=True)


def write_note(tiers: Sequence[TierInfo], namespace: bytes, note: Note) -> None:
    for folder in store_folders(tiers) or [make_home_folder()]:
        _write(folder, namespace, note)
