"""What the commands for a store share: finding it, scanning it and naming its models."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from ucm._cli.tenant_use import use_as_json
from ucm._cli.terminal import CommandError, Exit, progress
from ucm._core import Settings
from ucm._errors import StoreUnhealthyError
from ucm._inspection.model_notes import read_notes
from ucm._inspection.reports import Report, Tiers, reach
from ucm._inspection.scan import (
    Inspection,
    Medium,
    NamespaceTotals,
    State,
    TierInfo,
)

# With HF_HUB_OFFLINE=1, vLLM replaces a hub's id by the path of its snapshot.
_SNAPSHOT = re.compile(r".*/models--([^/]+?)--([^/]+)/snapshots/\w+$")


class StoreContents(Tiers):
    def __init__(self, inspection: Inspection) -> None:
        super().__init__(inspection, progress)
        self.notes = read_notes(self.tiers)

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
            "tenants": use_as_json(found),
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


@contextmanager
def contents_of(settings: Settings) -> Iterator[StoreContents]:
    with closing(Inspection(settings)) as inspection:
        try:
            reach(inspection, settings)
        except StoreUnhealthyError as error:
            raise CommandError(str(error), Exit.UNREACHED) from None
        yield StoreContents(inspection)
