"""How a command is told of one tenant. No message repeats the name: it is a secret."""

import getpass
import sys
from typing import Annotated

import typer

from ucm._cli.terminal import CommandError

CacheSalt = Annotated[
    str | None,
    typer.Option(metavar="SALT", help="One tenant, by its cache_salt. - reads that from stdin."),
]
Tenant = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help="One tenant of the request layer, by its header's value or its API key. - reads that "
        "from stdin.",
    ),
]


def _name(option: str, text: str) -> str:
    if text == "-" and sys.stdin.isatty():
        text = getpass.getpass(f"{option}: ")
    elif text == "-":
        text = sys.stdin.readline().removesuffix("\n").removesuffix("\r")
    if not text:
        raise CommandError(f"{option} is empty: give it as the tenant's requests do")
    return text


def tag_of(cache_salt: str | None, tenant: str | None) -> bytes | None:
    from ucm._ids import engine_salt, layer_tenant_tag, tenant_tag

    if cache_salt is not None and tenant is not None:
        raise CommandError("give --cache-salt or --tenant, and not both")
    if cache_salt is not None:
        return tenant_tag(engine_salt(_name("--cache-salt", cache_salt)))
    return None if tenant is None else layer_tenant_tag(_name("--tenant", tenant))
