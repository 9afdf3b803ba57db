"""An HTTP relay in front of the real server, which notes each request and can spoil its answer."""

import contextlib
import http.client
import socket
import ssl
import struct
import subprocess
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any


@dataclass
class Answer:
    status: int
    body: bytes = b""
    headers: dict = field(default_factory=dict)
    cut_at: int | None = None  # the connection ends after this much of the body


def error(status, code, text="", **headers):
    xml = f"<Error><Code>{code}</Code><Message>{text}</Message></Error>"
    return Answer(status, xml.encode(), headers)


RESET = Answer(0)


@dataclass
class Request:
    method: str
    path: str
    headers: Any
    body: bytes
    connection: object
    port: int

    def forward(self):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as server:
            server.request(self.method, self.path, self.body or None, dict(self.headers))
            answer = server.getresponse()
            return Answer(answer.status, answer.read(), dict(answer.headers))

    @property
    def first_byte(self):
        return int(self.headers["Range"].removeprefix("bytes=").partition("-")[0])


def _reset_on_close(connection):
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def serve(self):
        relay = self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = Request(self.command, self.path, self.headers, body, self.request, relay.target)
        relay.requests.append(request)
        answer = relay.answer(request) or request.forward()
        self.close_connection = answer is RESET or answer.cut_at is not None
        if answer is RESET:
            _reset_on_close(self.request)
            return
        self.send_response_only(answer.status)
        for name, value in {"Content-Length": len(answer.body), **answer.headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(answer.body[: answer.cut_at])

    do_GET = do_HEAD = do_PUT = do_DELETE = serve


class Relay(ThreadingHTTPServer):
    """Set `answer` to a function of the request. If it gives None, the server's answer is sent."""

    request_queue_size = 512

    def __init__(self, target):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.target, self.port = target, self.server_address[1]
        self.requests, self.connections = [], []
        self.answer = lambda request: None
        self._tls = None
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def use_tls(self, directory, name):
        """Returns its certificate, which is its own authority."""
        key, certificate = directory / "key.pem", directory / "certificate.pem"
        subprocess.run(
            [
                *("openssl", "req", "-x509", "-newkey", "ec", "-nodes", "-subj", "/CN=relay"),
                *("-pkeyopt", "ec_paramgen_curve:P-256", "-addext", f"subjectAltName=DNS:{name}"),
                *("-keyout", key, "-out", certificate),
            ],
            check=True,
            capture_output=True,
        )
        self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._tls.load_cert_chain(certificate, key)
        return certificate

    def get_request(self):
        connection, peer = super().get_request()
        if self._tls:
            connection = self._tls.wrap_socket(connection, True, do_handshake_on_connect=False)
        self.connections.append(connection)
        return connection, peer

    def shutdown_request(self, request):
        request.close()

    def handle_error(self, request, client_address):
        """Clients hang up on answers that they no longer want."""

    def seen(self, method):
        return [request for request in self.requests if request.method == method]

    def reset_connections(self):
        for connection in self.connections:
            with contextlib.suppress(OSError):
                _reset_on_close(connection)
                connection.shutdown(socket.SHUT_RDWR)

    def close(self):
        self.shutdown()
        self.server_close()
        self.reset_connections()
