"""Erases one tenant from a store and from the answers, and has other hosts do the same."""

import time
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path

from ucm._core import Settings
from ucm._errors import BadInputError, StoreError
from ucm._inspection import erasure_logs
from ucm._inspection.answers import answer_patterns, erase_answers, may_hold_answers
from ucm._inspection.erasure_logs import LOCAL_NOTICE_SECONDS, REMOTE_NOTICE_SECONDS, Log
from ucm._inspection.model_notes import make_home_folder
from ucm._inspection.purges import deleted_but_open
from ucm._inspection.reports import Progress, Report, Tiers, reach, unseen
from ucm._inspection.scan import ANY_AGE, Inspection, ScanOptions

_ATTEMPTS = 10
_FORMAT_1 = (
    "NOT purged: {0:,} records of format 1 name no tenant, so they may be this one's. To remove "
    "them and keep all others, run `ucm purge --format-1`."
)
_UNANNOUNCED = (
    "Running engines may keep this tenant's records, or save them again: {0}. Repair that, or run "
    "this as the server's user, and purge again."
)


@dataclass(frozen=True)
class Erasure:
    reports: list[Report]  # of what this call removed: other hosts remove some records too
    answers: int | None  # None if there is no answer file, or it could not be changed
    failures: list[str]  # beside the reports' gaps

    @property
    def gaps(self) -> list[str]:
        """Why some of the tenant's data may remain. Empty if none does."""
        gaps = [f"{each.tier.name}: {each.gap}" for each in self.reports if each.gap]
        return [*gaps, *self.failures]


def of_tenant(tag: bytes, *, removes: bool = False) -> ScanOptions:
    return ScanOptions(tenants={tag: ANY_AGE}, removes=removes)


def format_1_gaps(reports: Sequence[Report]) -> list[str]:
    count = sum(report.found.format_1 for report in reports)
    return [_FORMAT_1.format(count)] if count else []


def erase(
    settings: Settings, tag: bytes, answers_file: Path | None, progress: Progress = unseen
) -> Erasure:
    """`tag` is from `ucm._ids`. It blocks while every tier is listed, and any thread may call it.

    Raises StoreError if the tiers cannot be reached: nothing has then been removed.
    """
    if not any(tag):
        raise BadInputError("the tenant's name is empty: give its cache salt")
    with ExitStack() as cleanup:
        inspection = cleanup.enter_context(closing(Inspection(settings)))
        reach(inspection, settings)
        tiers = Tiers(inspection, progress)
        logs = erasure_logs.logs_of(settings, [each for each in tiers.tiers if each.is_there])
        for log in logs.values():
            cleanup.callback(log.close)
        return _erase(tiers, [*logs.values()], tag, answers_file)


def _erase(tiers: Tiers, logs: Sequence[Log], tag: bytes, answers_file: Path | None) -> Erasure:
    file = answers_file if answers_file and may_hold_answers(answers_file) else None
    options = of_tenant(tag, removes=True)
    # Before this host's engines hear of it, since they would remove the same records uncounted.
    early = tiers.scan("Purging", options, only_pools=True)
    _announce(logs, file, tag)
    reports = tiers.scan("Purging", options)
    failures = _announce(logs, file, tag)  # again, for what was loaded meanwhile
    late = tiers.scan("Purging", options, only_pools=True)
    for more in (*early, *late):
        reports = [each.plus(more) if each.tier == more.tier else each for each in reports]
    reports = tiers.erase_pools(reports, drops_unfinished=False)
    answers = None
    try:
        answers = erase_answers(file, tag) if file else None
    except StoreError as error:
        failures.append(f"Answers: NOT purged, so their text may remain: {error}")
    patterns = answer_patterns(answers_file) if answers_file else []
    failures += deleted_but_open([*patterns, *tiers.pool_patterns()])
    return Erasure(reports, answers, [*format_1_gaps(reports), *failures])


def _announce(logs: Sequence[Log], answers_file: Path | None, tag: bytes) -> list[str]:
    """Returns once engines have had the time to stop saving, with the reasons why some cannot know.

    From the top down, since engines erase a place whose log lacks what a lower one has.
    """
    failures, pending, at = [], [], time.time_ns()
    for log in logs:
        try:
            at = max(at, log.read().get(tag, 0) + 1)  # an earlier one's clock may have been ahead
            pending.append(log)
        except StoreError as error:
            failures.append(str(error))
    if answers_file:
        with suppress(StoreError):  # then engines erase them too
            erasure_logs.log_of_answers(answers_file).add({tag: at})
    with suppress(OSError):  # and so will writing there
        make_home_folder()
    # A directory may have been deleted under a running engine.
    home = erasure_logs.home_log()
    pending.append(home)
    for _ in range(_ATTEMPTS):
        for log in list(pending):
            try:
                log.add({tag: at})
            except StoreError as error:
                pending.remove(log)
                failures += [str(error)] * (log is not home or not logs)
        is_remote = any(log.is_remote for log in pending if log is not home)
        time.sleep(REMOTE_NOTICE_SECONDS if is_remote else LOCAL_NOTICE_SECONDS)
        if not (pending := [log for log in pending if not _has(log, tag, at)]):
            break
    else:
        failures.append("other purges keep replacing the log of erased tenants")
    return [_UNANNOUNCED.format(failure) for failure in failures]


def _has(log: Log, tag: bytes, at: int) -> bool:
    try:
        return log.read().get(tag, 0) >= at
    except StoreError:
        return False
