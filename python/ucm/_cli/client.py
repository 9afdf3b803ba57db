"""A client of vLLM's OpenAI routes. It uses no proxy and follows no redirect, so an API key goes to
the server that was named and to no other."""

import http.client
import json
import time
from collections.abc import Generator, Mapping
from typing import Any
from urllib.parse import urlsplit

_TIMEOUT_SECONDS = 600


class RefusalError(RuntimeError):
    def __init__(self, route: str, status: int, body: bytes) -> None:
        super().__init__(f"{route} answered {status}: {body[:500]!r}")
        self.status = status
        self.body = body


class Client:
    def __init__(
        self, url: str, api_key: str | None = None, headers: Mapping[str, str] = {}
    ) -> None:
        self._address = urlsplit(url)
        self.url = self._address.geturl()
        self._headers = {"Content-Type": "application/json", "Connection": "close", **headers}
        if api_key:
            self._headers["Authorization"] = f"Bearer {api_key}"

    def get(self, route: str) -> Any:
        return json.loads(self.read(route) or "null")

    def read(self, route: str) -> bytes:
        with self._request("GET", route, None) as response:
            return response.read()

    def post(self, route: str, body: Mapping[str, Any] = {}) -> Any:
        with self._request("POST", route, body) as response:
            return json.loads(response.read() or "null")

    def stream(self, route: str, body: Mapping[str, Any]) -> tuple[float, str]:
        """The seconds until the first token, and the whole text."""
        started = time.perf_counter()
        if not (events := list(self.events(route, body))):
            raise RuntimeError(f"{route} sent no token")
        choices = (event["choices"][0] for _, event in events)
        texts = (each.get("text") or each.get("delta", {}).get("content") for each in choices)
        return events[0][0] - started, "".join(filter(None, texts))

    def events(self, route: str, body: Mapping[str, Any]) -> Generator[tuple[float, Any]]:
        """Each event of a streamed answer, and the `time.perf_counter` at which it came."""
        with self._request("POST", route, {**body, "stream": True}) as response:
            for line in response:
                if line.startswith(b"data: {"):
                    yield time.perf_counter(), json.loads(line.removeprefix(b"data: "))

    def _request(
        self, method: str, route: str, body: Mapping[str, Any] | None
    ) -> http.client.HTTPResponse:
        address = self._address
        is_secure = address.scheme == "https"
        kind = http.client.HTTPSConnection if is_secure else http.client.HTTPConnection
        connection = kind(address.netloc, timeout=_TIMEOUT_SECONDS)
        content = None if body is None else json.dumps(body)
        connection.request(method, address.path + route, content, self._headers)
        response = connection.getresponse()
        if response.status != 200:
            with response:
                raise RefusalError(route, response.status, response.read())
        return response
