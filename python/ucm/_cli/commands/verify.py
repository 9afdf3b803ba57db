from typing import TYPE_CHECKING, Annotated

import typer

from ucm._cli import options
from ucm._cli.terminal import Exit, print_json, say
from ucm._cli.units import counted, size_text

if TYPE_CHECKING:
    from ucm._inspection.reports import Report


def _damaged(report: "Report") -> list[str]:
    return [report.tier.path_of(key) for key in report.found.damaged_keys]


def _print(report: "Report", removed: bool) -> None:
    tier, found = report.tier, report.found
    if tier.is_there:
        damage = f"{found.damaged:,} damaged" + (" and removed" if removed else "")
        checked = f"{counted(found.records, 'record')} checked ({size_text(found.size)})"
        say(f"{tier.name}: {checked}, {damage if found.damaged else 'none damaged'}")
    elif not report.gap:
        say(f"{tier.name}: nothing is stored in {tier.location}")
    for name in _damaged(report):
        say(f"  {name}")
    if unlisted := found.damaged - len(found.damaged_keys):
        say(f"  and {unlisted:,} more")
    if report.gap:
        say(f"{tier.name}: NOT all checked: {report.gap}", "yellow")


def verify(
    config: options.Config = None,
    remove: Annotated[bool, typer.Option("--remove", help="Remove the damaged records.")] = False,
    as_json: options.Json = False,
) -> None:
    """Read every record and check every sum."""
    from ucm._cli.store_contents import contents_of
    from ucm._inspection.scan import ScanOptions

    with contents_of(options.load_config(config).store) as contents:
        reports = contents.scan(
            "Checking", ScanOptions(verifies=True, removes=remove, only_damaged=True)
        )
    is_damaged = any(report.found.damaged for report in reports)
    if as_json:
        tiers = [contents.as_json(each) | {"damaged_records": _damaged(each)} for each in reports]
        print_json({"tiers": tiers, "removed": remove})
    else:
        for report in reports:
            _print(report, remove)
        if is_damaged and not remove:
            say("A damaged record is never served. `ucm verify --remove` removes them now.")
    if is_damaged:
        raise typer.Exit(Exit.PROBLEM)
    raise typer.Exit(Exit.UNREACHED if any(report.gap for report in reports) else Exit.OK)
