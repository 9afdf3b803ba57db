"""Scans of a store's tiers, with what each one found and failed to cover."""

import errno
import glob
import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace

from ucm._core import Settings
from ucm._errors import StoreError, StoreUnhealthyError
from ucm._inspection.scan import (
    Inspection,
    Medium,
    NamespaceTotals,
    ScanOptions,
    ScanResult,
    State,
    TierInfo,
)

# Takes a title and a number of steps, and gives a call for each step.
Progress = Callable[[str, int | None], AbstractContextManager[Callable[[], None]]]

_NOTHING = ScanResult([], 0, 0, [], 0, "")
_DEFAULT_TIMEOUT_MS = "30000"


def unseen(title: str, steps: int | None) -> AbstractContextManager[Callable[[], None]]:
    return nullcontext(lambda: None)


def timeout_of(settings: Settings) -> float:
    """In seconds, for settings that the library has accepted."""
    return float(dict(settings).get("timeout_ms", _DEFAULT_TIMEOUT_MS)) / 1000


def reach(inspection: Inspection, settings: Settings) -> None:
    seconds = timeout_of(settings)
    try:
        inspection.reach(seconds)
    except TimeoutError:
        message = f"a tier has not answered in {seconds:g} s: check its mount or its server"
        raise StoreUnhealthyError(message) from None


@dataclass(frozen=True)
class Report:
    tier: TierInfo
    found: ScanResult
    failure: str

    @property
    def gap(self) -> str:
        """Why some of the tier was not covered, or nothing."""
        if self.tier.state is State.UNLISTED and not self.failure:
            return f"UCM cannot list {self.tier.name}: use that store's own tools"
        return self.failure

    def plus(self, other: "Report") -> "Report":
        """With another removal from the same tier."""
        found = replace(
            self.found,
            namespaces=_joined([*self.found.namespaces, *other.found.namespaces]),
            damaged=self.found.damaged + other.found.damaged,
            damaged_bytes=self.found.damaged_bytes + other.found.damaged_bytes,
        )
        return Report(self.tier, found, self.failure or other.failure)


def _joined(parts: list[NamespaceTotals]) -> list[NamespaceTotals]:
    joined: dict[bytes, NamespaceTotals] = {}
    for part in parts:
        if (earlier := joined.setdefault(part.namespace, part)) is not part:
            joined[part.namespace] = NamespaceTotals(
                part.namespace,
                earlier.records + part.records,
                earlier.blocks + part.blocks,
                earlier.bytes + part.bytes,
                min(earlier.oldest_ns, part.oldest_ns),
                max(earlier.newest_ns, part.newest_ns),
            )
    return list(joined.values())


def _is_unreadable_pool(tier: TierInfo) -> bool:
    return tier.medium is Medium.POOL and tier.state is State.UNLISTED


class Tiers:
    def __init__(self, inspection: Inspection, progress: Progress = unseen) -> None:
        self._inspection = inspection
        self._progress = progress
        tiers = inspection.tiers()
        self.pools = [tier for tier in tiers if tier.medium is Medium.POOL]
        self.tiers = [tier for tier in tiers if not _is_unreadable_pool(tier)]

    def scan(self, title: str, options: ScanOptions, *, only_pools: bool = False) -> list[Report]:
        """Pools first, so that none writes a record to a tier that has been purged."""
        order = sorted(self.tiers, key=lambda tier: tier.medium is not Medium.POOL)
        wanted = (tier for tier in order if tier.medium is Medium.POOL or not only_pools)
        return [self.scan_tier(title, tier, options) for tier in wanted]

    def erase_pools(self, removals: list[Report], *, drops_unfinished: bool) -> list[Report]:
        """Adds its failures to the reports."""
        reports = {each.tier.index: each for each in removals}
        for pool in self.pools:
            try:
                if pool.is_there or _is_unreadable_pool(pool):
                    with self._progress(f"Erasing {pool.name}", None):
                        self._inspection.erase(pool, drops_unfinished=drops_unfinished)
            except StoreError as error:
                report = reports.get(pool.index, Report(pool, _NOTHING, ""))
                reports[pool.index] = replace(report, failure=report.failure or str(error))
        return list(reports.values())

    def scan_tier(self, title: str, tier: TierInfo, options: ScanOptions) -> Report:
        if not tier.is_there:
            return Report(tier, _NOTHING, tier.failure)
        try:
            with self._progress(f"{title} {tier.name}", tier.steps) as advance:
                found = self._inspection.scan(tier, options, advance)
        except StoreError as error:
            return Report(tier, _NOTHING, str(error))
        more = f", and {found.failures - 1:,} more" if found.failures > 1 else ""
        # Any other message has its own fix.
        fix = ": check this user's rights there" if found.first_failure.endswith(")") else ""
        if os.strerror(errno.ENOKEY) in found.first_failure:
            fix = ": give encryption_key_file the key that it was stored with"
        failure = found.first_failure + more + fix
        if found.newer and (options.verifies or options.needs_labels):
            newer = f"a newer UCM wrote {found.newer:,} of the records: use that version"
            return Report(tier, replace(found, newer=0), failure or newer)
        return Report(tier, found, failure)

    def pool_patterns(self) -> list[str]:
        folders = {os.path.realpath(pool.paths[0]) for pool in self.pools}
        return [f"{glob.escape(folder)}/ucm-pool-*" for folder in folders]
