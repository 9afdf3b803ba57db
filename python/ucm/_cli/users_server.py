"""The server that a user names with --url, and its failures in words."""

import http.client
import json
import os
import re
import threading
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import TypeVar
from urllib.parse import urlsplit

from ucm._background import in_background
from ucm._cli.client import Client, RefusalError
from ucm._cli.terminal import CommandError, Exit
from ucm._operator_key import OPERATOR_KEY_HEADER

# The last three come of an answer that is not what vLLM would send.
FAILURES = (RefusalError, OSError, http.client.HTTPException, ValueError, LookupError, TypeError)

_Item = TypeVar("_Item")
_Reply = TypeVar("_Reply")


def _base(url: str) -> str:
    """People give what they give to an OpenAI client, or to curl."""
    text = url.strip() if "://" in url else f"http://{url.strip()}"
    try:
        parts = urlsplit(text)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or re.search(r"[@?#\s]", text):
        raise CommandError("--url must be http[s]://host[:port][/path]; a key goes in --api-key")
    return re.sub(r"(?<!/)(/v1(/models|(/chat)?/completions)?)?/*$", "", text, count=1)


class UsersServer(Client):
    def __init__(
        self, url: str, api_key: str | None, model: str | None, headers: Mapping[str, str] = {}
    ) -> None:
        """Asks which models it serves. With no `model`, takes the first."""
        keys = (api_key, os.environ.get("OPENAI_API_KEY"), os.environ.get("VLLM_API_KEY"))
        self._key = next((key.strip() for key in keys if key), "")
        if not (self._key.isascii() and self._key.isprintable()):
            raise CommandError("the API key has characters that HTTP cannot carry: copy it again")
        super().__init__(_base(url), self._key, headers)
        try:
            served = {
                card["id"]: card.get("max_model_len") for card in self.get("/v1/models")["data"]
            }
            self.model: str = model or [*served][0]  # noqa: RUF015
        except FAILURES as error:
            status = error.status if isinstance(error, RefusalError) else None
            is_denied = status in (401, 403)
            fix = "give its key in --api-key" if is_denied else "start it, or correct --url"
            if status == 403 and OPERATOR_KEY_HEADER in headers:
                fix = "correct or drop the operator's key"
            message = f"cannot use the server at {self.url} ({self.explain(error)}): {fix}"
            raise CommandError(message, Exit.UNREACHED) from None
        if self.model not in served:
            raise CommandError(f"--model is {model!r:.200}, but the server has {', '.join(served)}")
        self.max_model_len: int | None = served[self.model]  # in tokens, with the answer

    def explain(self, error: Exception) -> str:
        if isinstance(error, RefusalError):
            text = f"HTTP {error.status}: {_message_in(error.body)}"
        elif isinstance(error, OSError | http.client.HTTPException):
            text = getattr(error, "strerror", None) or str(error) or type(error).__name__
        else:
            text = "its answer is not that of an OpenAI server"
        return (text.replace(self._key, "***") if self._key else text)[:400]


def _message_in(body: bytes) -> str:
    try:
        content = json.loads(body)
    except (ValueError, RecursionError):
        content = None
    match content:
        case {"error": {"message": str(text)}} | {"error": str(text)} | {"detail": str(text)}:
            return text
    return " ".join(body.decode(errors="replace").split())


def send_all(
    send: Callable[[_Item], _Reply], items: Iterable[_Item], limit: int, advance: Callable[[], None]
) -> list[_Reply]:
    """Starts each as `items` gives it, with `limit` at once, and calls `advance` as each ends."""
    slots = threading.Semaphore(limit)

    def run(item: _Item) -> _Reply:
        try:
            return send(item)
        finally:
            slots.release()
            advance()

    sent = []
    for item in items:
        slots.acquire()
        sent.append(in_background(partial(run, item)))  # an executor would hold up Ctrl-C
    return [each.result() for each in sent]
