"""SHA-256 of weight files, as cheaply as can be done without doubt."""

import contextlib
import hashlib
import os
import re
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

_DIGEST = re.compile("[0-9a-f]{64}")
_MAX_THREADS = 16
_READ_BYTES = 1 << 20


class UnknownContentError(Exception):
    """Says why nobody can tell what the engine has loaded."""


def identity(file: Path) -> str:
    """Changes whenever the file's content may have: unlike mtime, ctime cannot be set back."""
    status = file.stat()
    return f"{status.st_dev}-{status.st_ino}-{status.st_size}-{status.st_ctime_ns}"


def _blob_name(file: Path) -> str | None:
    """The Hugging Face cache names a large file by its digest, and links to it afterwards."""
    blob = file.resolve()
    is_blob = file.is_symlink() and blob.parent.name == "blobs" and _DIGEST.fullmatch(blob.name)
    return blob.name if is_blob and blob.stat().st_ctime_ns <= file.lstat().st_ctime_ns else None


def _memo_directory() -> Path:
    cache = os.environ.get("XDG_CACHE_HOME", "")
    # By host, since a home directory may be shared and device numbers are not.
    root = Path(cache if cache.startswith("/") else os.path.expanduser("~/.cache"))
    return root / "ucm" / "digests" / os.uname().nodename


def _remember(memo: Path, digest: str) -> None:
    with contextlib.suppress(OSError):  # it only saves time
        memo.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=memo.parent, delete=False) as draft:
            draft.write(digest)
        os.replace(draft.name, memo)


def _was_moved(folder: Path, since_ns: int) -> bool:
    """A move leaves the times of a folder's files, and sets its ctime but not its mtime."""
    status = folder.stat()
    return status.st_ctime_ns > max(since_ns, status.st_mtime_ns)


def _digest(file: Path, read_at_ns: int) -> str:
    for folder in file.absolute().parents:
        if folder.is_symlink() and folder.lstat().st_ctime_ns > read_at_ns:
            raise UnknownContentError(f"{folder} changed after the engine started")
    if name := _blob_name(file):
        return name
    before = identity(file)
    downloaded = file.is_symlink() and file.resolve().parent.name == "blobs"
    if not downloaded and max(file.stat().st_ctime_ns, file.lstat().st_ctime_ns) > read_at_ns:
        raise UnknownContentError(f"{file} changed after the engine started")
    if not downloaded and _was_moved(file.parent, read_at_ns):
        raise UnknownContentError(f"{file.parent} changed after the engine started")
    memo = _memo_directory() / before
    with contextlib.suppress(OSError, UnicodeError):
        if _DIGEST.fullmatch(known := memo.read_text()):
            return known
    state = hashlib.sha256()
    with file.open("rb", buffering=0) as stream:
        while chunk := stream.read(_READ_BYTES):
            state.update(chunk)
    if identity(file) != before:
        raise UnknownContentError(f"{file} changed while it was read")
    _remember(memo, state.hexdigest())
    return state.hexdigest()


def digest_files(files: Sequence[Path], read_at_ns: int) -> bytes:
    """One digest of the files' contents, whatever their names, as they were at `read_at_ns`."""
    try:
        with ThreadPoolExecutor(min(_MAX_THREADS, os.cpu_count() or 1)) as threads:
            jobs = {file: threads.submit(_digest, file, read_at_ns) for file in set(files)}
        digests = sorted(jobs[file].result() for file in files)
    except OSError as error:
        raise UnknownContentError(f"cannot read {error.filename} ({error.strerror})") from None
    return hashlib.sha256("".join(digests).encode()).digest()
