"""The answer cache's file, from outside the servers that use it."""

import glob
import os
import time
from pathlib import Path
from typing import Any

from ucm import _native
from ucm._errors import BadInputError, StoreError
from ucm._paths import ANSWERS_FILE
from ucm._settings.config import ConnectorConfig
from ucm._settings.serving import ServingSettings


def answers_file(path: Path) -> Path:
    if "\0" in str(path):
        raise BadInputError("the answer cache's path holds a NUL: correct it")
    path = Path(os.path.expanduser(path)).absolute()
    return path / ANSWERS_FILE if os.path.isdir(path) else path


def answers_file_of(config: ConnectorConfig) -> Path:
    return answers_file((config.serving or ServingSettings()).cache_path)


def _is_absent(file: Path) -> bool:
    """Not if this user merely may not look."""
    try:
        os.stat(file)
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False


def may_hold_answers(file: Path) -> bool:
    return not (_is_absent(file) and _is_absent(Path(f"{file}-wal")))


def answer_patterns(file: Path) -> list[str]:
    name = glob.escape(os.path.realpath(file))  # or a folder that has been deleted
    return [name, f"{name}/{ANSWERS_FILE}"]


def purge_answers(file: Path, used_before_ns: int) -> int:
    return _remove(file, _native.answers_purge, used_before_ns)


def erase_answers(file: Path, tag: bytes) -> int:
    """Removes a tenant's answers, and those from before answers had tags. Gives their number."""
    return _remove(file, _native.answers_erase, tag)


def _remove(file: Path, removal: Any, which: object) -> int:
    """The time of the file `.purged` beside it stops the answers that are being generated."""
    try:
        Path(f"{file}.purged").touch(0o600)
        os.utime(f"{file}.purged", ns=(time.time_ns(),) * 2)  # the kernel's own clock is coarse
        if not file.exists():
            Path(f"{file}-wal").unlink(missing_ok=True)
            return 0
    except OSError as error:
        raise StoreError(f"cannot change {error.filename}: run this as the server's user") from None
    return _native.check(removal(os.fsencode(file), which))
