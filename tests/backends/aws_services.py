"""A stand-in for STS, the container endpoint and instance metadata, on loopback."""

import json
import threading
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, NamedTuple
from urllib.parse import parse_qsl

METADATA_TOKEN = "of-the-metadata-session"


class Call(NamedTuple):
    name: str  # STS's action, or else the path
    form: dict
    headers: Any


class _Handler(BaseHTTPRequestHandler):
    def serve(self):
        form = dict(parse_qsl(self.rfile.read(int(self.headers["Content-Length"] or 0)).decode()))
        call = Call(form.get("Action", self.path), form, self.headers)
        self.server.calls.append(call)
        status, text = self.server.fault(call) or (200, self.server.answer(call))
        self.send_response_only(status)
        self.send_header("Content-Length", len(text))
        self.end_headers()
        self.wfile.write(text.encode())

    do_GET = do_PUT = do_POST = serve


def refusal(status, code, text=""):
    error = f"<Error><Code>{code}</Code><Message>{text}</Message></Error>"
    return status, f"<ErrorResponse>{error}</ErrorResponse>"


class AwsServices(ThreadingHTTPServer):
    """Hands out `keys`, an id, a secret and a token, which it says last for `lifetime` seconds."""

    def __init__(self, keys):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.keys, self.lifetime, self.calls = keys, 3600, []
        self.fault = lambda call: None
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def answer(self, call):
        if call.name == "/latest/api/token":
            return METADATA_TOKEN
        if call.name.endswith("/security-credentials/"):
            return "engine"
        key_id, secret, token = self.keys
        expiry = datetime.now(UTC) + timedelta(seconds=self.lifetime)
        keys = {"AccessKeyId": key_id, "SecretAccessKey": secret, "Expiration": expiry.isoformat()}
        if not call.form:
            return json.dumps(keys | {"Token": token, "Code": "Success"})
        xml = "".join(f"<{k}>{v}</{k}>" for k, v in (keys | {"SessionToken": token}).items())
        for tag in ("Credentials", f"{call.name}Result", f"{call.name}Response"):
            xml = f"<{tag}>{xml}</{tag}>"
        return xml

    def close(self):
        self.shutdown()
        self.server_close()
