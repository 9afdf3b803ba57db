from typing import TYPE_CHECKING, Annotated

import typer

from ucm._cli import options
from ucm._cli.terminal import CommandError, Exit, print_json, say
from ucm._cli.units import budget_text, parse_size

if TYPE_CHECKING:
    from ucm._inspection.scan import TierInfo


def _budget(size: str) -> int:
    budget = 0 if size.strip() == "0" else parse_size("SIZE", size, bare_unit=1 << 30)
    if budget and not 2**20 <= budget <= 2**60:
        raise CommandError(f"SIZE is {size!r:.60}: give from 1MiB to 1024PiB, or 0 for no limit")
    return budget


def _directory(tiers: list["TierInfo"], name: str | None) -> "TierInfo":
    from ucm._inspection.scan import Medium

    directories = [tier for tier in tiers if tier.medium is Medium.DIRECTORY]
    if not directories:
        raise CommandError("this store has no directory: give the --config of one that has")
    named = [tier for tier in directories if name is None or tier.name.lower() == name.lower()]
    if len(named) != 1:
        raise CommandError(f"give --tier {' or '.join(tier.name for tier in directories)}")
    (tier,) = named
    if not tier.is_there:
        absent = f"nothing is stored in {tier.location}: give the server's --config"
        raise CommandError(tier.failure or absent, Exit.UNREACHED)
    return tier


def resize(
    size: Annotated[str, typer.Argument(help="GiB, or a size such as 2TB. 0 is unlimited.")],
    config: options.Config = None,
    tier: Annotated[
        str | None, typer.Option(metavar="NAME", help="Posix, NFS or DS3FS, if there are several.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Set a directory's budget for all its writers, and evict down to it."""
    from ucm._cli.store_contents import contents_of
    from ucm._inspection.scan import tiers_of

    budget, settings = _budget(size), options.load_config(config).store
    with contents_of(settings) as contents:
        directory = _directory(contents.tiers, tier)
        contents.resize(directory, budget)
    if as_json:
        print_json({"tier": directory.name, "location": directory.location, "budget_bytes": budget})
        return
    say(f"{directory.name}: the budget of {directory.location} is now {budget_text(budget)}")
    if 0 < budget < (configured := tiers_of(settings)[directory.index].budget or 0):
        say(
            f"This config gives it {budget_text(configured)}, and would raise it again at the next "
            "start: lower that for every writer.",
            "yellow",
        )
