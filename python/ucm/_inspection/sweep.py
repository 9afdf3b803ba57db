"""Removes the records that are older than `max_age`, which already miss."""

import fcntl
import os
import stat
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from ucm._core import Settings
from ucm._errors import StoreError
from ucm._inspection.model_notes import store_folders
from ucm._inspection.reports import Tiers
from ucm._inspection.scan import Inspection, Medium, ScanOptions, TierInfo, tiers_of
from ucm._rate_limit import warn_limited
from ucm._settings.store import max_age_of
from ucm.logger import init_logger

logger = init_logger(__name__)

_SHORTEST_PERIOD, _LONGEST_PERIOD = 1.0, 6 * 3600.0


@contextmanager
def _turn(folder: Path, period: float) -> Iterator[bool]:
    """Whether this process is to sweep the directory now. The file says when the latest sweep
    began, which still spaces the sweeps on a mount whose locks do not reach other hosts."""
    mode = 0o660 if folder.stat().st_mode & stat.S_IWGRP else 0o600
    flags = os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK
    with open(os.open(folder / "swept", flags, mode), "r+b", buffering=0) as file:
        with suppress(OSError):  # another user's
            os.fchmod(file.fileno(), mode)
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            yield False
            return
        except OSError:  # the mount has no locks
            pass
        now, latest = time.time_ns(), int.from_bytes(file.read(8), "little")
        # A little early, or a lone engine would take only every other turn.
        if is_due := abs(now - latest) >= 0.9e9 * period:
            os.pwrite(file.fileno(), now.to_bytes(8, "little"), 0)
        yield is_due


class Sweeper:
    """Does nothing without `max_age`."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._age = max_age_of(settings) or 0
        self._period = min(max(self._age / 10, _SHORTEST_PERIOD), _LONGEST_PERIOD)
        self._closed = threading.Event()
        self._has_freed = True  # in Cache, and not overwritten since

    def start(self) -> None:
        """Cache has a thread of its own, since a large directory takes long."""
        media = {tier.medium for tier in tiers_of(self._settings)} if self._age else set()
        for medium in media & {Medium.POOL, Medium.DIRECTORY}:
            threading.Thread(None, self._run, "ucm-sweep", (medium,), daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def _run(self, medium: Medium) -> None:
        while not self._closed.is_set():
            try:
                self.sweep(medium)
            except (StoreError, OSError) as error:
                warn_limited(logger, "records older than max_age miss, but remain: %s", error)
            self._closed.wait(self._period)

    def sweep(self, medium: Medium) -> None:
        with closing(Inspection(self._settings, threads=1)) as inspection:
            # Other pools follow the pipeline's tiers, and may have another limit.
            configured = len(inspection.tiers())
            inspection.reach(None)
            for tier in inspection.tiers()[:configured]:
                if tier.is_there and tier.medium is medium is Medium.POOL:
                    self._sweep_pool(inspection, tier)
                elif tier.is_there and tier.medium is medium:
                    with _turn(store_folders([tier])[0], self._period) as is_due:
                        if is_due:
                            self._remove(inspection, tier)

    def _sweep_pool(self, inspection: Inspection, tier: TierInfo) -> None:
        self._has_freed |= self._remove(inspection, tier) > 0
        if self._has_freed:
            inspection.erase(tier, drops_unfinished=False)
            self._has_freed = False

    def _remove(self, inspection: Inspection, tier: TierInfo) -> int:
        options = ScanOptions(created_before_ns=time.time_ns() - int(self._age * 1e9), removes=True)
        report = Tiers(inspection).scan_tier("", tier, options)
        if report.failure:
            raise StoreError(report.failure)
        return report.found.records
