import time
from typing import TYPE_CHECKING

import typer

from ucm._cli import options, tenant_options, tenant_use
from ucm._cli.terminal import Exit, print_json, print_table, say
from ucm._cli.units import age_text, counted, size_text

if TYPE_CHECKING:
    from ucm._cli.store_contents import StoreContents
    from ucm._inspection.reports import Report


def _summary(report: "Report") -> str:
    from ucm._inspection.scan import State

    tier, found = report.tier, report.found
    if not tier.is_there:
        return report.gap or "nothing is stored"
    budget = f" of {size_text(tier.budget)}" if tier.budget else ""
    parts = [counted(found.records, "record"), size_text(found.size) + budget]
    if found.damaged:
        parts.append(f"{found.damaged:,} damaged (see `ucm verify`)")
    if found.newer:
        parts.append(f"{found.newer:,} of a newer format")
    if tier.state is State.LEFT_OVER:
        parts.append("kept for the next start")
    return ", ".join(parts) + (f"; {report.gap}" if report.gap else "")


def _print(contents: "StoreContents", report: "Report") -> None:
    say(f"{report.tier.name} {report.tier.location}".rstrip(), "bold")
    say(_summary(report))
    rate, limit = report.tier.daily_writes, report.tier.daily_write_budget
    if rate or limit:
        allowed = f", of {size_text(limit)} allowed" if limit else ""
        say(f"Writes in the last hour come to {size_text(rate)} a day{allowed}")
    rows = [
        (
            contents.name_of(totals.namespace),
            totals.namespace.hex()[:8],
            f"{totals.records:,}",
            size_text(totals.bytes),
            age_text(time.time() - totals.newest_ns / 1e9),
            age_text(time.time() - totals.oldest_ns / 1e9),
        )
        for totals in report.found.namespaces
    ]
    if rows:
        print_table(("Model", "Namespace", "Records", "Size", "Newest", "Oldest"), rows, (0, 1))
    tenant_use.print_use(report.found)


def _differences(contents: "StoreContents", reports: list["Report"]) -> list[str]:
    from ucm._inspection.lost_hits import explain_store

    sizes: dict[bytes, int] = {}
    for totals in (each for report in reports for each in report.found.namespaces):
        sizes[totals.namespace] = max(totals.bytes, sizes.get(totals.namespace, 0))
    return explain_store(contents.notes, sizes)


def stat(
    config: options.Config = None,
    cache_salt: tenant_options.CacheSalt = None,
    tenant: tenant_options.Tenant = None,
    as_json: options.Json = False,
) -> None:
    """Show what a store holds, by tier, model and tenant."""
    from ucm._cli.store_contents import contents_of
    from ucm._inspection.scan import ScanOptions
    from ucm._inspection.tenants import of_tenant

    tag = tenant_options.tag_of(cache_salt, tenant)
    with contents_of(options.load_config(config).store) as contents:
        reports = contents.scan("Listing", of_tenant(tag) if tag else ScanOptions())
    others = contents.other_pools()
    differences = _differences(contents, reports)
    if as_json:
        tiers = [contents.as_json(each) for each in reports]
        print_json({"tiers": tiers, "other_pools": others, "differences": differences})
    else:
        for report in reports:
            if report is not reports[0]:
                say()
            _print(contents, report)
        if differences:
            say("\n" + "\n".join(differences), "yellow")
        if others:
            say(f"\nNot listed, since other settings made them: {', '.join(others)}")
    raise typer.Exit(Exit.UNREACHED if any(each.failure for each in reports) else Exit.OK)
