import math
import os
import re
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from ucm._cli import options
from ucm._cli.documents import read_documents
from ucm._cli.terminal import CommandError, Exit, print_json, print_table, progress, say
from ucm._cli.units import NUMBER, counted, parse_seconds
from ucm._cli.users_server import FAILURES, UsersServer, send_all
from ucm._cli.warm_ups import Role, WarmUp, prompt_tokens, warm_ups
from ucm._operator_key import OPERATOR_KEY_HEADER, read_operator_key


class BarePin(TyperCommand):
    """Typer has no option whose value may be left out."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        spelt = [
            "--pin=" if word == "--pin" and not re.fullmatch(rf"-?{NUMBER}[a-z]*", after) else word
            for word, after in zip(args, [*args[1:], ""], strict=False)
        ]
        return super().parse_args(ctx, spelt)


@dataclass
class Outcome:
    document: str
    tokens: int | None = None
    pinned_tokens: int | None = None  # None: the server did not say
    pinned_seconds: float | None = None  # None: without end
    seconds: float | None = None
    error: str | None = None


def _pin_parameter(pin: str) -> bool | float:
    if not pin:
        return True
    if (seconds := parse_seconds("--pin", pin, bare="s")) == 0:
        raise CommandError("--pin is 0: give more seconds, or no number to pin without a limit")
    return int(seconds) if seconds.is_integer() else seconds


def _headers(given: Sequence[str], operator_key: str | None) -> dict[str, str]:
    headers = {"Cache-Control": "no-cache"}  # a stored answer would leave the KV cold
    for text in given:
        if not (parts := re.fullmatch(r"([\w-]+):\s*(\S.*)", text.strip(), re.ASCII)):
            raise CommandError("--header must be a name and a value, such as 'X-Tenant: acme'")
        headers[parts[1]] = os.fsencode(parts[2]).decode("latin-1")
    return headers | ({OPERATOR_KEY_HEADER: operator_key} if operator_key else {})


def _send(server: UsersServer, request: WarmUp, more: dict[str, Any]) -> Outcome:
    started = time.perf_counter()
    try:
        reply = server.post(request.route, {"model": server.model, **request.body, **more})
        outcome = Outcome(request.name, prompt_tokens(reply["usage"]))
    except FAILURES as error:
        return Outcome(request.name, error=server.explain(error))
    outcome.seconds = time.perf_counter() - started
    match reply:
        case {"kv_transfer_params": {"ucm_pinned_tokens": int(tokens)}}:
            outcome.pinned_tokens = tokens
    match reply:
        case {"kv_transfer_params": {"ucm_pinned_seconds": int(seconds) | float(seconds)}}:
            outcome.pinned_seconds = seconds
    return outcome


def _print(outcomes: Sequence[Outcome], pin: bool | float) -> None:
    pins = bool(pin)
    sent = [each for each in outcomes if not each.error]
    rows = [
        [each.document, f"{each.tokens:,}", f"{each.seconds:.2f}"]
        + pins * [f"{each.pinned_tokens:,}" if each.pinned_tokens else "not pinned"]
        for each in sent
    ]
    if rows:
        print_table(["Document", "Tokens", "Seconds"] + pins * ["Pinned tokens"], rows)
    for each in outcomes:
        if each.error:
            say(f"{each.document} failed: {each.error}", "red")
    tokens = sum(each.tokens or 0 for each in sent)
    say(f"Sent {len(sent):,} of {counted(len(outcomes), 'document')}, {counted(tokens, 'token')}.")
    if pins and any(each.pinned_tokens is None for each in sent):
        say("Not pinned: the server did not confirm it. Check that it runs this UCM.", "yellow")
    if pins and any(each.pinned_tokens == 0 for each in sent):
        say(
            "Not pinned: a document needs a whole block, and room in Cache, of which a client "
            "gets less than the operator. A server with a tenant_header also needs --header. "
            "The server's log tells which is missing.",
            "yellow",
        )
    granted = min((each.pinned_seconds or math.inf for each in sent), default=math.inf)
    if pins and granted < (math.inf if pin is True else pin):
        say(
            f"Pinned for only {granted:,.0f} s, which is a client's limit. For longer, give the "
            "operator's key in UCM_OPERATOR_KEY or --operator-key-file.",
            "yellow",
        )


def warm(
    paths: Annotated[
        list[Path] | None, typer.Argument(help="Text files or folders. None, or -, is stdin.")
    ] = None,
    url: Annotated[str, typer.Option("--url", metavar="URL", help="The server.")] = (
        "http://127.0.0.1:8000"
    ),
    role: Annotated[
        Role,
        typer.Option("--as", help="A completion's prompt, a chat's message, or JSON requests."),
    ] = Role.PROMPT,
    pin: Annotated[
        str | None,
        typer.Option(metavar="[SECONDS]", help="Keep them in Cache, for this long if given."),
    ] = None,
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="Else the first that the server lists.")
    ] = None,
    cache_salt: Annotated[
        str | None, typer.Option(metavar="TEXT", help="The one that clients will send.")
    ] = None,
    encoding: Annotated[
        str, typer.Option(metavar="NAME", help="Of all the documents, such as utf-16.")
    ] = "utf-8",
    concurrency: Annotated[
        int, typer.Option(min=1, max=1024, metavar="N", help="Requests at once.")
    ] = 4,
    api_key: options.ApiKey = None,
    operator_key_file: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Lifts the limits on pins. Else UCM_OPERATOR_KEY."),
    ] = None,
    headers: Annotated[
        list[str] | None,
        typer.Option("--header", metavar="'NAME: VALUE'", help="Such as one that names a tenant."),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Send documents to a server, so that they are cached."""
    more: dict[str, Any] = {"cache_salt": cache_salt} if cache_salt else {}
    if model:
        more["model"] = model
    if life := pin is not None and _pin_parameter(pin):
        more["kv_transfer_params"] = {"ucm_pin": life}
    sent_headers = _headers(headers or [], read_operator_key(operator_key_file) if life else None)
    requests = warm_ups(read_documents(paths or [], encoding), role)
    server = UsersServer(url, api_key, model, sent_headers)
    with progress("Sending", len(requests)) as advance:
        outcomes = send_all(lambda each: _send(server, each, more), requests, concurrency, advance)
    if as_json:
        print_json({"model": server.model, "documents": [asdict(each) for each in outcomes]})
    else:
        _print(outcomes, life)
    failed = any(each.error or (pin is not None and not each.pinned_tokens) for each in outcomes)
    raise typer.Exit(Exit.PROBLEM if failed else Exit.OK)
