import functools
import sys
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ucm._cli import options, tenant_options
from ucm._cli.terminal import CommandError, Exit, print_json, progress, remark, say
from ucm._cli.units import counted, parse_seconds, size_text
from ucm._errors import StoreError

if TYPE_CHECKING:
    from ucm._cli.store_contents import StoreContents
    from ucm._inspection.reports import Report


_RESET = (
    "If a vLLM is running, its own prefix cache still holds these blocks. UCM will not save them "
    "from there. To empty it, restart vLLM, or POST /reset_prefix_cache (which needs "
    "VLLM_SERVER_DEV_MODE=1). For a running SGLang, POST /flush_cache."
)
_NONE_FOUND = (
    "No record of this tenant was found. If it had some, check its name: a request layer with "
    "several tenants files every salt under --tenant."
)
_UNNAMED = (
    "NOT purged: the namespace {0} has lost its model's name, and may be this model's. To remove "
    "it too, give --model {0}"
)


@dataclass(frozen=True)
class _Answers:
    location: str
    removed: int | None = None
    gap: str | None = None


def _purge_answers(file: Path, used_before_ns: int) -> _Answers:
    from ucm._inspection.answers import purge_answers

    try:
        return _Answers(str(file), purge_answers(file, used_before_ns))
    except StoreError as error:
        return _Answers(str(file), gap=str(error))


def _lines(
    contents: "StoreContents",
    reports: Sequence["Report"],
    answers: _Answers | None,
    verb: str,
    *,
    is_of_tenant: bool,
) -> list[str]:
    lines = []
    for report in reports:
        tier, found = report.tier, report.found
        if tier.is_there or not report.gap:
            amount = f"{counted(found.records, 'record')} ({size_text(found.size)})"
            lines.append(f"{tier.name}: {verb} {amount} from {tier.location}")
        lines += [
            f"  {contents.name_of(each.namespace)}: {each.records:,}" for each in found.namespaces
        ]
        if report.gap:
            lines.append(f"{tier.name}: NOT purged, so its records may remain: {report.gap}")
    if answers and answers.gap:
        lines.append(f"Answers: NOT purged, so their text may remain: {answers.gap}")
    elif answers:
        amount = "the answers" if answers.removed is None else counted(answers.removed, "answer")
        whose = "this tenant" if is_of_tenant else "every model"
        lines.append(f"Answers: {verb} {amount} of {whose} from {answers.location}")
    if others := contents.other_pools():
        lines.append(f"Left alone, since other settings made them: {', '.join(others)}")
    return lines


def _confirm(plan: Sequence[str]) -> None:
    remark("\n".join(plan))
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
    everything: Annotated[bool, typer.Option("--all", help="Every record and answer.")] = False,
    cache_salt: tenant_options.CacheSalt = None,
    tenant: tenant_options.Tenant = None,
    format_1: Annotated[
        bool, typer.Option("--format-1", help="The records of format 1, which name no tenant.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would go.")] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    as_json: options.Json = False,
) -> None:
    """Remove records and answers by model, by age, by tenant, or all."""
    from ucm._cli.store_contents import contents_of
    from ucm._inspection import tenants
    from ucm._inspection.answers import answer_patterns, answers_file_of, may_hold_answers
    from ucm._inspection.purges import announce_purge, deleted_but_open
    from ucm._inspection.scan import ScanOptions

    is_of_tenant = cache_salt is not None or tenant is not None
    if sum((everything, bool(models) or older_than is not None, is_of_tenant, format_1)) != 1:
        raise CommandError(
            "say what to remove: --model, --older-than or both, or else one of --cache-salt, "
            "--tenant, --format-1 and --all"
        )
    tag = tenant_options.tag_of(cache_salt, tenant)
    scan_options = tenants.of_tenant(tag) if tag else ScanOptions(only_format_1=format_1)
    if older_than is not None:
        age_ns = round(parse_seconds("--older-than", older_than) * 1e9)
        scan_options = ScanOptions(used_before_ns=max(time.time_ns() - age_ns, 0))

    given = options.load_config(config)
    file = answers_file_of(given)
    answers = _Answers(str(file)) if may_hold_answers(file) and not format_1 else None
    failures: list[str] = []
    with contents_of(given.store) as contents:
        if models:
            listing = functools.cache(lambda: contents.scan("Listing", ScanOptions()))
            chosen = [contents.namespaces_of(model, listing) for model in models]
            scan_options = replace(scan_options, namespaces=set().union(*chosen))
            pairs = zip(models, chosen, strict=True)
            if any(not key.hex().startswith(name.lower()) for name, keys in pairs for key in keys):
                unnamed = contents.unnamed(listing()).difference(*chosen)
                failures += [_UNNAMED.format(key.hex()) for key in sorted(unnamed)]
        reports = contents.scan("Listing", scan_options) if dry_run or not yes else []
        if not (dry_run or yes) and (answers or any(report.found.records for report in reports)):
            _confirm(_lines(contents, reports, answers, "will remove", is_of_tenant=is_of_tenant))
        if dry_run:
            failures += tenants.format_1_gaps(reports) if tag else []
        elif tag:
            erasure = tenants.erase(given.store, tag, file, progress)
            reports, failures = erasure.reports, erasure.failures
            answers = None if erasure.answers is None else _Answers(str(file), erasure.answers)
        elif format_1:  # engines need not know: what they save again names its tenant
            reports = contents.scan("Purging", replace(scan_options, removes=True))
            reports = contents.erase_pools(reports, drops_unfinished=False)
        else:
            announce_purge(contents.tiers, scan_options)
            reports = contents.scan("Purging", replace(scan_options, removes=True))
            # Again, for what was loaded meanwhile.
            failures += filter(None, [announce_purge(contents.tiers, scan_options)])
            reports = contents.erase_pools(reports, drops_unfinished=True)
            answers = answers and _purge_answers(file, scan_options.used_before_ns)
            failures += deleted_but_open([*answer_patterns(file), *contents.pool_patterns()])
    if as_json:
        print_json(
            {
                "tiers": [contents.as_json(report) for report in reports],
                "answers": answers and asdict(answers),
                "other_pools": contents.other_pools(),
                "dry_run": dry_run,
            }
        )
    else:
        verb = "would remove" if dry_run else "removed"
        say("\n".join(_lines(contents, reports, answers, verb, is_of_tenant=is_of_tenant)))
        if tag and not any(report.found.namespaces for report in reports):
            say(_NONE_FOUND)
    for line in failures if dry_run or format_1 else [*failures, _RESET]:
        (remark if as_json else say)(line)
    is_complete = not (failures or (answers and answers.gap) or any(each.gap for each in reports))
    raise typer.Exit(Exit.OK if is_complete else Exit.UNREACHED)
