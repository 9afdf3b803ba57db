"""What the commands for a store share: finding it, scanning it and naming its models."""

import glob
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from ucm._cli.terminal import CommandError, Exit, progress
from ucm._cli.units import counted
from ucm._core import Settings
from ucm._errors import StoreError
from ucm._inspection.model_notes import read_notes
from ucm._inspection.scan import (
    Inspection,
    Medium,
    NamespaceTotals,
    ScanOptions,
    ScanResult,
    State,
    TierInfo,
)

_NOTHING = ScanResult([], 0, 0, [], 0, "")
# With HF_HUB_OFFLINE=1, vLLM replaces a hub's id by the path of its snapshot.
_SNAPSHOT = re.compile(r".*/models--([^/]+?)--([^/]+)/snapshots/\w+$")
_DEFAULT_TIMEOUT_MS = "30000"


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


def _is_unreadable_pool(tier: TierInfo) -> bool:
    return tier.medium is Medium.POOL and tier.state is State.UNLISTED


class StoreContents:
    def __init__(self, inspection: Inspection) -> None:
        self._inspection = inspection
        tiers = inspection.tiers()
        self.pools = [tier for tier in tiers if tier.medium is Medium.POOL]
        self.tiers = [tier for tier in tiers if not _is_unreadable_pool(tier)]
        self.notes = read_notes(self.tiers)

    def scan(self, title: str, options: ScanOptions) -> list[Report]:
        """Pools first, so that none writes a record to a tier that has been purged."""
        order = sorted(self.tiers, key=lambda tier: tier.medium is not Medium.POOL)
        return [self._scan(title, tier, options) for tier in order]

    def erase_pools(self, removals: list[Report]) -> list[Report]:
        """Adds its failures to the reports."""
        reports = {each.tier.index: each for each in removals}
        for pool in self.pools:
            try:
                if pool.is_there or _is_unreadable_pool(pool):
                    with progress(f"Erasing {pool.name}", None):
                        self._inspection.erase(pool)
            except StoreError as error:
                report = reports.get(pool.index, Report(pool, _NOTHING, ""))
                reports[pool.index] = replace(report, failure=report.failure or str(error))
        return list(reports.values())

    def _scan(self, title: str, tier: TierInfo, options: ScanOptions) -> Report:
        if not tier.is_there:
            return Report(tier, _NOTHING, tier.failure)
        try:
            with progress(f"{title} {tier.name}", tier.steps) as advance:
                found = self._inspection.scan(tier, options, advance)
        except StoreError as error:
            return Report(tier, _NOTHING, str(error))
        more = f", and {counted(found.failures - 1, 'other')}" if found.failures > 1 else ""
        fix = ": check this user's rights there" if found.failures else ""
        failure = found.first_failure + more + fix
        if found.newer and (options.verifies or options.namespaces is not None):
            newer = f"a newer UCM wrote {counted(found.newer, 'record')}: use that version"
            return Report(tier, replace(found, newer=0), failure or newer)
        return Report(tier, found, failure)

    def resize(self, tier: TierInfo, budget: int) -> None:
        with progress(f"Resizing {tier.name}", None):
            self._inspection.resize(tier, budget)

    def name_of(self, namespace: bytes) -> str:
        if note := self.notes.get(namespace):
            return f"{note.names[0]} ({note.dtype})"
        return namespace.hex()

    def namespaces_of(self, model: str, listing: Callable[[], list[Report]]) -> set[bytes]:
        """By a name that it was served with, else by the last part of one, else by namespace."""
        model = model.strip().rstrip("/")
        names = [
            (key, spelling)
            for key, note in self.notes.items()
            for name in note.names
            for spelling in (name.rstrip("/"), _SNAPSHOT.sub(r"\1/\2", name.rstrip("/")))
        ]
        if exact := {key for key, name in names if name == model}:
            return exact
        endings = [(key, name) for key, name in names if name.rpartition("/")[2] == model]
        if len(candidates := sorted({name for _, name in endings})) > 1:
            raise CommandError(f"{model!r} may be {' or '.join(candidates)}: give the whole name")
        if endings:
            return {key for key, _ in endings}
        held = {totals.namespace for report in listing() for totals in report.found.namespaces}
        chosen = {key for key in held if len(model) >= 8 and key.hex().startswith(model.lower())}
        if not chosen:
            known = ", ".join(sorted({self.name_of(key) for key in held})[:20]) or "no records"
            raise CommandError(f"no model here is named {model!r:.200}: the store has {known}")
        return chosen

    def unnamed(self, reports: Iterable[Report]) -> set[bytes]:
        """Namespaces whose note is gone. Programs that open a store save under the zero one."""
        held = {totals.namespace for report in reports for totals in report.found.namespaces}
        return {key for key in held - self.notes.keys() if any(key)}

    def pool_patterns(self) -> list[str]:
        folders = {os.path.realpath(pool.paths[0]) for pool in self.pools}
        return [f"{glob.escape(folder)}/ucm-pool-*" for folder in folders]

    def other_pools(self) -> list[str]:
        """They belong to other stores, or cannot be read."""
        known = {Path(tier.location) for tier in self.tiers}
        found = (path for pool in self.pools for path in Path(pool.paths[0]).glob("ucm-pool-*"))
        return sorted(map(str, set(found) - known))

    def as_json(self, report: Report) -> dict[str, Any]:
        tier, found = report.tier, report.found
        is_counted = tier.state not in (State.UNLISTED, State.FAILED)
        is_directory = tier.medium is Medium.DIRECTORY
        return {
            "tier": tier.name,
            "location": tier.location,
            "state": tier.state.name.lower(),
            "budget_bytes": tier.budget,
            "daily_write_bytes": tier.daily_writes if is_directory and is_counted else None,
            "daily_write_budget_bytes": tier.daily_write_budget if is_directory else None,
            "records": found.records if is_counted else None,
            "bytes": found.size if is_counted else None,
            "damaged": found.damaged if is_counted else None,
            "models": [self._model_as_json(totals) for totals in found.namespaces],
            "gap": report.gap or None,
        }

    def _model_as_json(self, totals: NamespaceTotals) -> dict[str, Any]:
        note = self.notes.get(totals.namespace)
        return {
            "namespace": totals.namespace.hex(),
            "names": note.names if note else [],
            "dtype": note.dtype if note else None,
            "settings": {**note.inputs, **note.effects, **note.keying} if note else {},
            "records": totals.records,
            "blocks": totals.blocks,
            "bytes": totals.bytes,
            "oldest_use": _moment(totals.oldest_ns),
            "newest_use": _moment(totals.newest_ns),
        }


def _moment(ns: int) -> str:
    """A file's time may lie ahead, by its bonus for use."""
    moment = min(datetime.fromtimestamp(ns / 1e9, UTC), datetime.now(UTC))
    return moment.isoformat(timespec="seconds")


def timeout_of(settings: Settings) -> float:
    """In seconds, for settings that the library has accepted."""
    return float(dict(settings).get("timeout_ms", _DEFAULT_TIMEOUT_MS)) / 1000


@contextmanager
def contents_of(settings: Settings) -> Iterator[StoreContents]:
    with closing(Inspection(settings)) as inspection:
        seconds = timeout_of(settings)
        try:
            inspection.reach(seconds)
        except TimeoutError:
            message = f"a tier has not answered in {seconds:g} s: check its mount or its server"
            raise CommandError(message, Exit.UNREACHED) from None
        yield StoreContents(inspection)
