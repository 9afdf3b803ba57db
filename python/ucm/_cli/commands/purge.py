import functools
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import typer

from ucm._cli import options
from ucm._cli.terminal import CommandError, Exit, print_json, remark, say
from ucm._cli.units import counted, parse_seconds, size_text

if TYPE_CHECKING:
    from ucm._cli.holdings import Holdings, Report


def _lines(holdings: "Holdings", reports: Sequence["Report"], verb: str) -> list[str]:
    lines = []
    for report in reports:
        place, found = report.place, report.found
        if place.is_there or not report.gap:
            amount = f"{counted(found.records, 'record')} ({size_text(found.size)})"
            lines.append(f"{place.tier}: {verb} {amount} from {place.location}")
        lines += [
            f"  {holdings.name_of(each.namespace)}: {each.records:,}" for each in found.namespaces
        ]
        if report.gap:
            lines.append(f"{place.tier}: NOT purged, so its records may still hit: {report.gap}")
    if others := holdings.other_pools():
        lines.append(f"Left alone, since other settings made them: {', '.join(others)}")
    return lines


def _confirm(holdings: "Holdings", planned: Sequence["Report"]) -> None:
    remark("\n".join(_lines(holdings, planned, "will remove")))
    print("Remove them? [y/N] ", end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise CommandError("nothing was removed: answer y, or give --yes", Exit.PROBLEM)


def purge(
    config: options.Config = None,
    models: Annotated[
        list[str] | None,
        typer.Option("--model", metavar="NAME", help="A name or namespace that `ucm stat` shows."),
    ] = None,
    older_than: Annotated[
        str | None, typer.Option(metavar="AGE", help="Unused for this long, such as 12h or 7d.")
    ] = None,
    everything: Annotated[bool, typer.Option("--all", help="Every record.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would go.")] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    as_json: options.Json = False,
) -> None:
    """Remove records by model, by age, by both, or all."""
    from ucm._cli.holdings import holdings_of
    from ucm._inspection import ScanOptions

    if everything == (bool(models) or older_than is not None):
        raise CommandError("say what to remove: --model, --older-than or both, or else --all")
    scan_options = ScanOptions()
    if older_than is not None:
        age_ns = round(parse_seconds("--older-than", older_than) * 1e9)
        scan_options = ScanOptions(used_before_ns=max(time.time_ns() - age_ns, 0))

    with holdings_of(options.load_config(config).store) as holdings:
        if models:
            listing = functools.cache(lambda: holdings.walk("Listing", ScanOptions()))
            chosen = [holdings.namespaces_of(model, listing) for model in models]
            scan_options = replace(scan_options, namespaces=set().union(*chosen))
        reports = holdings.walk("Listing", scan_options) if dry_run or not yes else []
        if not dry_run and (yes or any(report.found.records for report in reports)):
            if not yes:
                _confirm(holdings, reports)
            reports = holdings.walk("Purging", replace(scan_options, removes=True))
    if as_json:
        tiers = [holdings.as_json(report) for report in reports]
        print_json({"tiers": tiers, "other_pools": holdings.other_pools(), "dry_run": dry_run})
    else:
        say("\n".join(_lines(holdings, reports, "would remove" if dry_run else "removed")))
    raise typer.Exit(Exit.UNREACHED if any(report.gap for report in reports) else Exit.OK)
