"""Documents from files, folders and stdin. Their text is kept exactly, since a prompt hits only as
far as it is the same."""

import codecs
import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ucm._cli.terminal import CommandError, remark

_MOST_BYTES = 1 << 28
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


@dataclass(frozen=True)
class Document:
    name: str
    text: str


class _NoTextError(CommandError):
    """In a folder, such a file is passed over."""


def _decode(name: str, content: bytes, encoding: str) -> Document:
    if len(content) > _MOST_BYTES:
        raise _NoTextError(f"{name} is larger than 256 MiB, so it is no prompt: split it")
    encoding = next((kind for mark, kind in _MARKS.items() if content.startswith(mark)), encoding)
    if content.startswith(b"%PDF-") or "\0" in content.decode(encoding, "replace"):
        raise _NoTextError(f"{name} is not plain text: save it as the text that clients will send")
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(encoding, "replace").count("\n") + 1
        raise CommandError(
            f"{name}, line {line}, is not {encoding}: give its --encoding, such as cp1252"
        ) from None
    if not text.strip():
        raise _NoTextError(f"{name} is empty")
    return Document(name, text)


def _read(path: Path, encoding: str) -> Document:
    with path.open("rb") as file:
        return _decode(str(path), file.read(_MOST_BYTES + 1), encoding)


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
                documents.append(_decode("stdin", sys.stdin.buffer.read(_MOST_BYTES + 1), encoding))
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
