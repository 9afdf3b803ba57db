"""Documents from files, folders and stdin. Their text is kept exactly, since a prompt hits only as
far as it is the same."""

import codecs
import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ucm._cli.terminal import CommandError, remark

_MAX_BYTES = 1 << 28


@dataclass(frozen=True)
class Document:
    name: str
    text: str


class _NoTextError(CommandError):
    """In a folder, such a file is passed over."""


def _decode(name: str, content: bytes, encoding: str) -> Document:
    if len(content) > _MAX_BYTES:
        raise _NoTextError(f"{name} is larger than 256 MiB, so it is no prompt: split it")
    if content.startswith(b"%PDF-"):
        raise _NoTextError(f"{name} is not plain text: save it as the text that clients will send")
    binary = _NoTextError(
        f"{name} is not plain text in {encoding}: give its --encoding, such as utf-16 or "
        "utf-16-le, or save it as the text that clients will send"
    )
    try:  # bytes.decode would take almost any bytes for utf-16, even with no byte-order mark
        text = codecs.getincrementaldecoder(encoding)().decode(content, final=True)
    except UnicodeError as error:
        before = error.object[: error.start] if isinstance(error, UnicodeDecodeError) else b""
        line = before.count(b"\n") + 1
        message = f"{name}, line {line}, is not {encoding}: give its --encoding, such as cp1252"
        raise (binary if b"\0" in content else CommandError(message)) from None
    if "\0" in text:
        raise binary
    if content.startswith(codecs.BOM_UTF8) and "utf-8" not in codecs.lookup(encoding).name:
        raise CommandError(f"{name} is UTF-8, not {encoding}: send it without --encoding")
    if not (text := text.removeprefix("\ufeff")).strip():
        raise _NoTextError(f"{name} is empty")
    return Document(name, text)


def _read(path: Path, encoding: str) -> Document:
    with path.open("rb") as file:
        return _decode(str(path), file.read(_MAX_BYTES + 1), encoding)


def _raise(error: OSError) -> None:
    raise error


def _in_folder(folder: Path, encoding: str) -> Iterator[Document]:
    for parent, folders, names in os.walk(folder, onerror=_raise):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for path in (Path(parent, name) for name in sorted(names) if not name.startswith(".")):
            try:
                if path.is_file():
                    yield _read(path, encoding)
            except _NoTextError as error:
                remark(f"Skipped: {error}", "yellow")


def read_documents(paths: Sequence[Path], encoding: str) -> list[Document]:
    try:
        b"a".decode(encoding, "replace")
    except (LookupError, ValueError):
        raise CommandError(f"--encoding is {encoding!r:.40}: give one such as cp1252") from None
    if not paths and sys.stdin.isatty():
        raise CommandError("give files or folders, or pipe a document in")
    documents: list[Document] = []
    for path in paths or [Path("-")]:
        try:
            if str(path) == "-":
                documents.append(_decode("stdin", sys.stdin.buffer.read(_MAX_BYTES + 1), encoding))
            else:
                documents += (
                    _in_folder(path, encoding) if path.is_dir() else [_read(path, encoding)]
                )
        except OSError as error:
            name = error.filename or path
            raise CommandError(f"cannot read {name} ({error.strerror}): check the path") from None
    if not documents:
        raise CommandError(f"there is no text in {', '.join(map(str, paths))}: give text files")
    return documents
