"""A tier's use by tenant, as `ucm stat` shows it."""

from typing import TYPE_CHECKING, Any

from ucm._cli.terminal import print_table
from ucm._cli.units import size_text

if TYPE_CHECKING:
    from ucm._inspection.scan import ScanResult

_ROWS, _JSON_ROWS = 10, 1000


def _rows(found: "ScanResult", most: int) -> list[tuple[str, int, int]]:
    """The largest tenants, then the rest together, then the records that have none."""
    named = [each for each in found.tenants if any(each.tag)]
    rows = [(each.tag.hex(), each.records, each.bytes) for each in named[:most]]
    unnamed = [("none", each.records, each.bytes) for each in found.tenants if not any(each.tag)]
    records = sum(each.records for each in found.namespaces) - sum(r[1] for r in rows + unnamed)
    size = sum(each.bytes for each in found.namespaces) - sum(r[2] for r in rows + unnamed)
    return [*rows, *[("others", records, size)] * (records > 0), *unnamed]


def print_use(found: "ScanResult") -> None:
    rows = [(name[:8], f"{count:,}", size_text(size)) for name, count, size in _rows(found, _ROWS)]
    if any(any(each.tag) for each in found.tenants):
        print_table(("Tenant", "Records", "Size"), rows)


def use_as_json(found: "ScanResult") -> list[dict[str, Any]]:
    rows = _rows(found, _JSON_ROWS)
    return [{"tenant": name, "records": count, "bytes": size} for name, count, size in rows]
