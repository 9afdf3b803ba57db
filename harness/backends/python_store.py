"""The example of a user's V1 store. Records are put together from their pieces, and cut again."""

from pathlib import Path
from typing import Any

from harness.backends.base import Files
from ucm._bridge.own_store import PIECE_BYTES, piece_ids
from ucm.store.factory_v1 import UcmConnectorFactoryV1

UcmConnectorFactoryV1.register_connector("Folder", "examples.folder_store", "FolderStore")

_PAGE_BYTES = 4096
_MAX_PIECES = 1024


class PythonStore(Files):
    tier = "Folder"

    def settings(self, host: int = 0) -> dict[str, Any]:
        return {"folder": str(self.root)}

    def names(self) -> list[str]:
        blocks = super().names()
        return [name for name in blocks if bytes.fromhex(name) in self._first_page(name)]

    def pieces(self, name: str) -> list[Path]:
        ids = piece_ids(bytes.fromhex(name), self._first_page(name), _MAX_PIECES)
        return [file for each in ids if (file := self.root / each.hex()).exists()]

    def get(self, name: str) -> bytes:
        data = b"".join(piece.read_bytes() for piece in self.pieces(name)).rstrip(b"\0")
        return data + bytes(-len(data) % _PAGE_BYTES)

    def put(self, name: str, data: bytes) -> None:
        for index, piece in enumerate(self.pieces(name)):
            if part := data[index * PIECE_BYTES :][:PIECE_BYTES]:
                piece.write_bytes(part.ljust(PIECE_BYTES, b"\0"))
            else:
                piece.unlink()

    def clear(self) -> None:
        for name in super().names():
            self.delete(name)

    def _first_page(self, name: str) -> bytes:
        with (self.root / name).open("rb") as file:
            return file.read(_PAGE_BYTES)
