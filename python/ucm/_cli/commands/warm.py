import enum
import re
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from ucm._cli import options
from ucm._cli.documents import Document, read_documents
from ucm._cli.terminal import CommandError, Exit, print_json, print_table, progress, say
from ucm._cli.units import NUMBER, counted, parse_seconds
from ucm._cli.users_server import FAILURES, UsersServer, send_all


class Role(enum.StrEnum):
    PROMPT = "prompt"
    SYSTEM = "system"
    USER = "user"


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
    seconds: float | None = None
    error: str | None = None


def _pin_parameter(pin: str) -> bool | float:
    if not pin:
        return True
    if (seconds := parse_seconds("--pin", pin, bare="s")) == 0:
        raise CommandError("--pin is 0: give more seconds, or no number to pin without a limit")
    return int(seconds) if seconds.is_integer() else seconds


def _request(role: Role, text: str) -> tuple[str, dict[str, Any]]:
    if role is Role.PROMPT:
        return "/v1/completions", {"prompt": text}
    # Many chat templates refuse a conversation that no user speaks in.
    rest = [{"role": "user", "content": "."}] if role is Role.SYSTEM else []
    return "/v1/chat/completions", {"messages": [{"role": role.value, "content": text}, *rest]}


def _send(server: UsersServer, document: Document, role: Role, more: dict[str, Any]) -> Outcome:
    route, body = _request(role, document.text)
    started = time.perf_counter()
    try:
        reply = server.post(route, {"model": server.model, "max_tokens": 1, **body, **more})
        outcome = Outcome(document.name, int(reply["usage"]["prompt_tokens"]))
    except FAILURES as error:
        return Outcome(document.name, error=server.explain(error))
    outcome.seconds = time.perf_counter() - started
    match reply:
        case {"kv_transfer_params": {"ucm_pinned_tokens": int(tokens)}}:
            outcome.pinned_tokens = tokens
    return outcome


def _print(outcomes: Sequence[Outcome], pins: bool) -> None:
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
            "Not pinned: a document needs a whole block, and room in Cache. The server's log and "
            "cache_buffer_capacity_gb tell which is missing.",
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
        Role, typer.Option("--as", help="A completion's prompt, or a chat's message.")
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
    as_json: options.Json = False,
) -> None:
    """Send documents to a server, so that they are cached."""
    more: dict[str, Any] = {"cache_salt": cache_salt} if cache_salt else {}
    if pin is not None:
        more["kv_transfer_params"] = {"ucm_pin": _pin_parameter(pin)}
    documents = read_documents(paths or [], encoding)
    server = UsersServer(url, api_key, model)
    with progress("Sending", len(documents)) as advance:
        outcomes = send_all(
            lambda document: _send(server, document, role, more), documents, concurrency, advance
        )
    if as_json:
        print_json({"model": server.model, "documents": [asdict(each) for each in outcomes]})
    else:
        _print(outcomes, pin is not None)
    failed = any(each.error or (pin is not None and not each.pinned_tokens) for each in outcomes)
    raise typer.Exit(Exit.PROBLEM if failed else Exit.OK)
