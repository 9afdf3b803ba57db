"""A Hugging Face Hub on loopback with one model, whose weights come by Xet as the real one's do."""

import contextlib
import hashlib
import json
import re
import threading
from collections.abc import Iterator, Mapping
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import hf_xet

_COMMIT = "c0" * 20
_CHUNK_BYTES = 64 << 10


class _File:
    def __init__(self, path: Path) -> None:
        self.data = data = path.read_bytes()
        self.etag = hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()
        self.entry = {"type": "file", "path": path.name, "size": len(data), "oid": self.etag}
        self.xet_hash = None
        if path.suffix == ".safetensors":
            self.etag = hashlib.sha256(data).hexdigest()
            self.xet_hash = hf_xet.hash_files([str(path)])[0].hash
            large = {"oid": self.etag, "size": len(data), "pointerSize": 134}
            self.entry |= {"lfs": large, "xetHash": self.xet_hash}

    def chunks(self) -> list[bytes]:
        """Each has a version, a length, no compression and the length again."""
        parts = (self.data[at : at + _CHUNK_BYTES] for at in range(0, len(self.data), _CHUNK_BYTES))
        return [(b"\0" + len(part).to_bytes(3, "little")) * 2 + part for part in parts]


class _Hub(ThreadingHTTPServer):
    def __init__(self, name: str, folder: Path) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.name, self.url = name, f"http://127.0.0.1:{self.server_port}"
        self.files = {path.name: _File(path) for path in folder.iterdir()}
        self.by_xet_hash = {file.xet_hash: file for file in self.files.values()}


class _Handler(BaseHTTPRequestHandler):
    server: _Hub

    def do_GET(self) -> None:
        hub = self.server
        path = unquote(urlsplit(self.path).path).replace(f"/{hub.name}", "", 1)
        match path.strip("/").split("/"):
            case ["resolve", _, name] if name in hub.files:
                self._resolve(hub.files[name])
            case ["api", "models"] | ["api", "models", "revision", _]:
                siblings = [{"rfilename": name} for name in hub.files]
                self._reply({"id": hub.name, "sha": _COMMIT, "siblings": siblings})
            case ["api", "models", "tree", _]:
                self._reply([file.entry for file in hub.files.values()])
            case ["api", "models", "xet-read-token", _]:
                names = ("X-Xet-Cas-Url", "X-Xet-Access-Token", "X-Xet-Token-Expiration")
                token = {"casUrl": hub.url, "accessToken": "none", "exp": 2**32}
                self._reply(token, dict(zip(names, token.values(), strict=True)))
            case ["v1", "reconstructions", xet_hash]:
                self._reconstruct(hub.by_xet_hash[xet_hash])
            case ["xorbs", xet_hash]:
                self._reply(b"".join(hub.by_xet_hash[xet_hash].chunks()))
            case _:
                self._reply({}, {"X-Error-Code": "EntryNotFound"}, HTTPStatus.NOT_FOUND)

    do_HEAD = do_GET

    def log_message(self, *_: Any) -> None:
        """The client's own log has what failed."""

    def _resolve(self, file: _File) -> None:
        headers, hub = {"ETag": f'"{file.etag}"'}, self.server
        if file.xet_hash:
            route = f"{hub.url}/api/models/{hub.name}/xet-read-token/{_COMMIT}"
            headers |= {"X-Xet-Hash": file.xet_hash, "X-Xet-Refresh-Route": route}
        self._reply(file.data, headers)

    def _reconstruct(self, file: _File) -> None:
        if re.match(r"bytes=[1-9]", self.headers.get("Range", "")):  # the first range has it all
            self._reply({}, {}, HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE)
            return
        chunks = file.chunks()
        whole = {"range": {"start": 0, "end": len(chunks)}}
        source = {
            "url": f"{self.server.url}/xorbs/{file.xet_hash}",
            "url_range": {"start": 0, "end": sum(map(len, chunks)) - 1},
        }
        self._reply(
            {
                "offset_into_first_range": 0,
                "terms": [{"hash": file.xet_hash, "unpacked_length": len(file.data), **whole}],
                "fetch_info": {file.xet_hash: [source | whole]},
            }
        )

    def _reply(
        self, body: Any, headers: Mapping[str, Any] = {}, status: HTTPStatus = HTTPStatus.OK
    ) -> None:
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {
            "X-Repo-Commit": _COMMIT,
            "Content-Length": len(data),
            **headers,
        }.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(data)


@contextlib.contextmanager
def serving_hub(name: str, folder: Path) -> Iterator[str]:
    """Yields the address to put in HF_ENDPOINT."""
    with _Hub(name, folder) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        try:
            yield hub.url
        finally:
            hub.shutdown()
