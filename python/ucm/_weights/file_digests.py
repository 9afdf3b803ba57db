"""SHA-256 of files as the engine read them. Each is hashed once for a host."""

import contextlib
import fcntl
import hashlib
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PosixPath
from typing import Protocol, TextIO

from ucm._background import in_background
from ucm._paths import cache_home

_DIGEST = re.compile("[0-9a-f]{64}")
_GIT_ID = re.compile("[0-9a-f]{40}")
_MAX_THREADS = 16
# A thread waits for the GIL twice for each read, and a busy scheduler keeps it for 5 ms.
_READ_BYTES = 8 << 20
_SAMPLES, _SAMPLE_BYTES = 16, 4096


class UnknownContentError(Exception):
    """Says why nobody can tell what the engine has loaded."""


class Download(Protocol):
    """A revision of a hub's repository, which the engine fetches as it starts."""

    def check_revision(self, since_ns: int) -> None:
        """Raises if the revision may have stood for other files since then."""

    def listed_hash(self, file: Path, since_ns: int) -> str | None:
        """The SHA-256 or Git id that the hub has given for the file since then."""


class ModelFile(PosixPath):
    role = ""  # empty if its contents tell what it is for
    download: Download | None = None


def identity(file: Path) -> str:
    """Changes whenever the file's content may have: unlike mtime, ctime cannot be set back."""
    status = file.stat()
    return f"{status.st_dev}-{status.st_ino}-{status.st_size}-{status.st_ctime_ns}"


def _sample(file: Path) -> str:
    """An image with fixed times, such as squashfs, can give another file the same identity."""
    with file.open("rb", buffering=0) as stream:
        size = file.stat().st_size
        starts = range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES))
        pieces = (os.pread(stream.fileno(), _SAMPLE_BYTES, start) for start in starts)
        return hashlib.sha256(b"".join(pieces)).hexdigest()[:32]


def _memo_path(file: Path) -> Path:
    # By host, since a home directory may be shared and device numbers are not.
    return cache_home() / "digests" / os.uname().nodename / f"{identity(file)}-{_sample(file)}"


def _recall(memo: Path) -> str | None:
    with contextlib.suppress(OSError, UnicodeError):
        if _DIGEST.fullmatch(known := memo.read_text()):
            return known
    return None


@contextlib.contextmanager
def _locked(memo: Path) -> Iterator[TextIO | None]:
    """The memo only saves time, so none of its errors counts."""
    stream = None
    with contextlib.suppress(OSError):
        memo.parent.mkdir(parents=True, exist_ok=True)
        stream = memo.open("a")
        fcntl.flock(stream, fcntl.LOCK_EX)
    try:
        yield stream
    finally:
        with contextlib.suppress(OSError):
            if stream:
                with stream:
                    stream.flush()
                    fcntl.flock(stream, fcntl.LOCK_UN)  # a forked child would keep it past close


def _hash(file: Path) -> str:
    state, buffer = hashlib.sha256(), memoryview(bytearray(_READ_BYTES))
    with file.open("rb", buffering=0) as stream:
        while count := stream.readinto(buffer):
            state.update(buffer[:count])
    return state.hexdigest()


def _sha256(file: Path, expected_identity: str) -> str:
    memo = _memo_path(file)
    if identity(file) != expected_identity:
        raise UnknownContentError(f"{file} changed while it was read")
    if known := _recall(memo):
        return known
    with _locked(memo) as stream:
        if known := _recall(memo):
            return known
        digest = _hash(file)
        if identity(file) != expected_identity:
            raise UnknownContentError(f"{file} changed while it was read")
        with contextlib.suppress(OSError):
            if stream:
                stream.truncate(0)
                stream.write(digest)
    return digest


def _links_to(path: Path) -> Iterator[Path]:
    for step in (path, *path.parents):
        if step.is_symlink():
            yield step
            yield from _links_to(step.parent / step.readlink())


def _newer_part(file: Path, since_ns: int) -> Path | None:
    """The file, a link on the way to it or its folder, if that has changed since then."""
    for part in (file.resolve(), *_links_to(file.absolute())):
        if part.lstat().st_ctime_ns > since_ns:
            return part
    # A move leaves the times of a folder's files, and sets its ctime but not its mtime.
    folder = file.parent.stat()
    return file.parent if folder.st_ctime_ns > max(since_ns, folder.st_mtime_ns) else None


def has_changed(file: Path, since_ns: int) -> bool:
    try:
        return _newer_part(file, since_ns) is not None
    except OSError:
        return True


def _blob_name(file: Path) -> str | None:
    """The Hugging Face cache links a file to a blob that is named by the hash it should have."""
    if file.is_symlink() and (blob := file.readlink()).parent.name == "blobs":
        return blob.name
    return None


def _has_hash(file: Path, sha256: str, expected: str | None) -> bool:
    if not _GIT_ID.fullmatch(expected or ""):
        return sha256 == expected
    content = file.read_bytes()  # the Hub keeps only small files in Git
    git_id = hashlib.sha1(b"blob %d\0" % len(content) + content, usedforsecurity=False)
    return git_id.hexdigest() == expected and hashlib.sha256(content).hexdigest() == sha256


def _digest(file: Path, read_at_ns: int) -> str:
    before = identity(file)
    download = file.download if isinstance(file, ModelFile) else None
    if download:
        download.check_revision(read_at_ns)
    if not (newer := _newer_part(file, read_at_ns)):
        return _sha256(file, before)
    # The engine read a file that it downloaded as the hub has it. It may have read anything from
    # one that was there before.
    if download and file.lstat().st_ctime_ns > read_at_ns:
        digest = _sha256(file, before)
        if _has_hash(file, digest, download.listed_hash(file, read_at_ns) or _blob_name(file)):
            return digest
        raise UnknownContentError(
            f"{file} changed after the engine started, and its hub does not confirm its contents"
        )
    raise UnknownContentError(f"{newer} changed after the engine started")


def bytes_to_hash(files: Iterable[Path]) -> int:
    return sum(file.stat().st_size for file in set(files) if not _recall(_memo_path(file)))


def digest_files(files: Sequence[Path], read_at_ns: int) -> bytes:
    """One digest of the files' contents and roles, as they were at `read_at_ns`."""
    waiting = sorted(files, reverse=True)
    queue = iter(waiting)  # the threads share it
    entries: list[str] = []

    def work() -> None:
        for file in queue:
            try:
                digest = _digest(file, read_at_ns)
            except Exception:
                waiting.clear()
                raise
            role = file.role if isinstance(file, ModelFile) else ""
            entries.append(f"\0{role}\0{digest}" if role else digest)

    threads = min(_MAX_THREADS, len(files), max(1, len(os.sched_getaffinity(0)) // 2))
    try:
        for job in [in_background(work) for _ in range(threads)]:
            job.result()
    except OSError as error:
        raise UnknownContentError(f"cannot read {error.filename} ({error.strerror})") from None
    return hashlib.sha256(os.fsencode("".join(sorted(entries)))).digest()
