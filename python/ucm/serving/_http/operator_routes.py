"""The operator's routes. They lie outside /v1, and so need no client's key."""

import asyncio
import json
import re
from http import HTTPStatus
from typing import Any
from urllib.parse import parse_qsl

from ucm._background import in_background
from ucm._errors import BadInputError, StoreError
from ucm._ids import layer_tenant_tag, tenant_tag
from ucm._inspection.answers import answers_file_of
from ucm._inspection.tenants import erase
from ucm._operator_key import OPERATOR_KEY_HEADER
from ucm._settings.config import ConnectorConfig
from ucm.integration.vllm._serving.served_engines import call_engines, look_up
from ucm.serving._http.asgi import App, Message, Receive, Send, path_of, read_body
from ucm.serving._http.callers import caller_now
from ucm.serving._http.responder import Responder

_ROUTES = "POST /ucm/lookup, GET /ucm/pins, DELETE /ucm/pins[/ID] and POST /ucm/erase"


def _hex(what: str, text: object) -> str:
    if not (isinstance(text, str) and re.fullmatch("[0-9a-fA-F]{32}", text)):
        raise BadInputError(f"{what} must be 32 hexadecimal digits, as GET /ucm/pins shows it")
    return text.lower()


def _tag_in_query(scope: Message) -> str | None:
    """A mistake in it must not choose every pin."""
    match parse_qsl(scope["query_string"].decode("latin-1"), keep_blank_values=True):
        case []:
            return None
        case [("tag", tag)]:
            return _hex("tag", tag)
    raise BadInputError("the query may only be one tag=TAG")


def _tag_in_body(raw: bytes) -> bytes:
    """Not in the query, since a salt or a key would then reach the access log."""
    try:
        fields = list(json.loads(raw).items())
    except (ValueError, AttributeError, RecursionError):
        fields = []
    match fields:
        case [("cache_salt", str(salt))] if salt:
            return tenant_tag(salt)
        case [("tenant", str(name))] if name:
            return layer_tenant_tag(name)
        case [("tag", tag)]:
            return bytes.fromhex(_hex("tag", tag))
    raise BadInputError("name the tenant in a JSON body, by one of cache_salt, tenant and tag")


async def _erase(config: ConnectorConfig, tag: bytes) -> dict[str, Any]:
    """It goes on to its end if the operator hangs up."""
    work = in_background(lambda: erase(config.store, tag, answers_file_of(config)))
    erasure = await asyncio.wrap_future(work)
    if erasure.gaps:
        raise StoreError(f"some of the tenant's data may remain. {' '.join(erasure.gaps)}")
    records = {report.tier.name: report.found.records for report in erasure.reports}
    return {"tag": tag.hex(), "records": records, "answers": erasure.answers or 0}


async def _list_pins(state: Any, tag: str | None) -> dict[str, Any]:
    replies = await call_engines(state, "list_pins")
    pins = [pin | {"engine": at} for at, reply in enumerate(replies) for pin in reply["pins"]]
    return {"pins": [pin for pin in pins if tag in (None, pin["tag"])]}


async def _drop_pins(state: Any, pin_id: str | None, tag: str | None) -> dict[str, Any]:
    replies = await call_engines(state, "drop_pins", pin_id=pin_id, tag=tag)
    return {"dropped": sum(reply["dropped"] for reply in replies)}


class OperatorRoutes:
    """ASGI middleware, for a server that has an operator's key. `Callers` checks the key."""

    def __init__(self, app: App, config: ConnectorConfig) -> None:
        self._app, self._config = app, config

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or not path_of(scope).startswith("/ucm/"):
            return await self._app(scope, receive, send)
        responder = Responder(send)
        if not caller_now().is_operator:
            advice = f"give the operator's key in {OPERATOR_KEY_HEADER}"
            return await responder.fail(HTTPStatus.FORBIDDEN, advice)
        if (raw := await read_body(receive)) is None:
            return None
        try:
            reply = await self._answer(scope, raw)
        except BadInputError as error:
            return await responder.fail(HTTPStatus.BAD_REQUEST, str(error))
        except StoreError as error:
            return await responder.fail(HTTPStatus.SERVICE_UNAVAILABLE, str(error))
        if reply is None:
            return await responder.fail(HTTPStatus.NOT_FOUND, f"the routes are {_ROUTES}")
        return await responder.json(reply)

    async def _answer(self, scope: Message, raw: bytes) -> dict[str, Any] | None:
        state = scope["app"].state
        match scope["method"], path_of(scope).split("/")[2:]:
            case "POST", ["lookup"]:
                return await look_up(state, raw, caller_now())
            case "POST", ["erase"]:
                return await _erase(self._config, _tag_in_body(raw))
            case "GET", ["pins"]:
                return await _list_pins(state, _tag_in_query(scope))
            case "DELETE", ["pins"]:
                return await _drop_pins(state, None, _tag_in_query(scope))
            case "DELETE", ["pins", pin_id]:
                return await _drop_pins(state, _hex("a pin's id", pin_id), _tag_in_query(scope))
        return None
