"""Erases on this host the tenants that a purge elsewhere has erased from a shared tier."""

import threading
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from ucm._background import in_background
from ucm._core import Settings
from ucm._errors import StoreError
from ucm._inspection.answers import erase_answers, may_hold_answers
from ucm._inspection.erasure_logs import Erasures, ErasureWatch, Log, log_of_answers, logs_of, newer
from ucm._inspection.reports import Report, Tiers
from ucm._inspection.scan import Inspection, ScanOptions
from ucm._rate_limit import warn_limited
from ucm.logger import init_logger

logger = init_logger(__name__)

_LOOK_SECONDS, _START_SECONDS = 2.0, 10.0  # that a start waits for the logs, and for Cache
AGAIN_SECONDS = 30.0  # after a failure, and once for the saves of a step that was under way


def _removal(erasures: Erasures) -> ScanOptions:
    """This host may have written a record back after the purge had passed its place."""
    return ScanOptions(tenants=erasures, removes=True, removes_below=True)


def _failures(reports: list[Report]) -> list[str]:
    return [each.failure for each in reports if each.failure]


class Follower:
    def __init__(self, settings: Settings, answers_file: Path) -> None:
        """Make it before the store is opened, which writes back a left-over pool's records."""
        self._settings, self._answers_file = settings, answers_file
        self._changed = threading.Condition()
        self._due: dict[bytes, int] = {}
        self._has_news = self._is_closed = False
        self._watch = ErasureWatch(settings, self._note)
        self._watch.wait_for_first_look(_LOOK_SECONDS)
        if due := dict(self._due):
            with suppress(StoreError, TimeoutError):  # its thread will try again, and warn
                in_background(lambda: self._drop_from_pools(due)).result(_START_SECONDS)

    def start(self) -> None:
        """One on each host is enough."""
        threading.Thread(None, self._run, "ucm-follower", daemon=True).start()

    def close(self) -> None:
        self._watch.close()
        with self._changed:
            self._is_closed = True
            self._changed.notify()

    def _note(self, erasures: Erasures) -> None:
        with self._changed:
            self._due |= newer(erasures, self._due)
            self._has_news = True
            self._changed.notify()

    def _run(self) -> None:
        while True:
            with self._changed:
                pause = AGAIN_SECONDS if self._due else None
                self._changed.wait_for(lambda: self._has_news or self._is_closed, pause)
                if self._is_closed:
                    return
                due, is_last, self._has_news = dict(self._due), not self._has_news, False
            try:
                failures = self._erase(due)
            except (StoreError, OSError) as error:
                failures = [str(error)]
            if failures:
                warn_limited(
                    logger, "an erased tenant's data remains on this host: %s", failures[0]
                )
            elif is_last:
                with self._changed:
                    self._due = newer(self._due, due)

    def _drop_from_pools(self, due: Erasures) -> None:
        with closing(Inspection(self._settings, threads=1)) as inspection:
            inspection.reach(None)
            Tiers(inspection).scan("", _removal(due), only_pools=True)

    def _erase(self, due: Erasures) -> list[str]:
        """From the bottom up, since a load copies a record into the tiers above."""
        with ExitStack() as cleanup:
            inspection = cleanup.enter_context(closing(Inspection(self._settings, threads=1)))
            inspection.reach(None)
            tiers = Tiers(inspection)
            reports = tiers.scan("", _removal(due), only_pools=True)
            failures, below = [], dict[bytes, int]()
            for index, log in reversed(logs_of(self._settings, tiers.tiers).items()):
                cleanup.callback(log.close)
                try:
                    known = log.read()
                    if (missing := newer(below, known)) and tiers.tiers[index].is_there:
                        reports += self._erase_tier(tiers, index, log, missing, due)
                    below |= newer(known, below)
                except StoreError as error:
                    failures.append(str(error))
            for pool in (each for each in tiers.pools if each.is_there):
                inspection.erase(pool, drops_unfinished=False)
            self._erase_answers(below)
            return [*failures, *_failures(reports)]

    def _erase_tier(
        self, tiers: Tiers, index: int, log: Log, missing: Erasures, due: Erasures
    ) -> list[Report]:
        removal = _removal({tag: max(at, due.get(tag, 0)) for tag, at in missing.items()})
        report = tiers.scan_tier("", tiers.tiers[index], removal)
        if not report.failure:
            log.add(missing)
        return [report, *tiers.scan("", removal, only_pools=True)]

    def _erase_answers(self, erasures: Erasures) -> None:
        log = log_of_answers(self._answers_file)
        missing = newer(erasures, log.read())
        if may_hold_answers(self._answers_file):
            for tag in missing:
                erase_answers(self._answers_file, tag)
            log.add(missing)
        else:
            with suppress(StoreError):  # it only spares later answers
                log.add(missing)
