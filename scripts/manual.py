"""`make docs`: rewrites the manual's tables of settings and metrics from the code."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import pydantic

from scripts import manual_rows
from scripts.manual_rows import Row
from ucm._metrics.catalogue import CATALOGUE, MISS_REASONS, Kind
from ucm._settings.clients import Clients
from ucm._settings.config import Options
from ucm._settings.store import STORE_KEYS
from ucm._settings.upstream import UNNEEDED_STORE_KEYS, UNNEEDED_TOP_KEYS
from ucm.serving import Features, HandlerConfig

DOCS = Path(__file__).parents[1] / "docs"
_MARKED = re.compile(r"(<!-- (\w+), from `make docs` -->\n).*?(<!-- end -->)", re.DOTALL)


def _table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [" | ".join(cell.replace("|", r"\|") for cell in row) for row in (head, *rows)]
    lines.insert(1, " | ".join("---" for _ in head))
    return "".join(f"| {line} |\n" for line in lines)


def _quoted(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _default(model: type[pydantic.BaseModel] | None, key: str) -> str:
    assert model
    value = model.model_fields[key].get_default(call_default_factory=True)
    if value is None or value == {}:
        return "None"
    return f"`{str(value).lower()}`" if isinstance(value, bool) else f"`{value}`"


def _settings(
    rows: Sequence[Row], keys: Iterable[str], model: type[pydantic.BaseModel] | None = None
) -> str:
    listed = {key for row in rows for key in row.keys.split()}
    mentioned = {key for row in rows for key in re.findall(r"`(\w+)`", row.meaning)}
    if wrong := (set(keys) - listed - mentioned) | (listed - set(keys)):
        raise ValueError(f"scripts/manual_rows.py and the code disagree on {_quoted(wrong)}")
    cells = []
    for row in rows:
        defaults = (_default(model, key) for key in row.keys.split())
        default = ", ".join(defaults) if row.default is None else row.default
        cells.append((_quoted(row.keys.split()), default, row.meaning))
    return _table(("Key", "Default", "Meaning"), cells)


def _metrics() -> str:
    rows = (
        (
            f"`{name}{'_total' * (metric.kind is Kind.COUNTER)}`",
            metric.kind.name.capitalize(),
            _quoted(metric.labels),
            metric.meaning,
        )
        for name, metric in CATALOGUE.items()
    )
    return _table(("After `ucm:`", "Kind", "Labels", "Meaning"), rows)


def _parts() -> dict[str, str]:
    connector_keys = [*Options.model_fields, "clients", "ucm_sparse_config", "ucm_serving"]
    serving_keys = HandlerConfig.model_fields.keys() - {"features"}
    reasons = ((f"`{reason}`", meaning) for reason, meaning in MISS_REASONS.items())
    return {
        "store": _settings(manual_rows.STORE, STORE_KEYS - UNNEEDED_STORE_KEYS),
        "connector": _settings(manual_rows.CONNECTOR, connector_keys, Options),
        "clients": _settings(manual_rows.CLIENTS, Clients.model_fields, Clients),
        "serving": _settings(manual_rows.SERVING, serving_keys, HandlerConfig),
        "features": _settings(manual_rows.FEATURES, Features.model_fields, Features),
        "unneeded": f"{_quoted(sorted(UNNEEDED_STORE_KEYS | UNNEEDED_TOP_KEYS))}.\n",
        "metrics": _metrics(),
        "reasons": _table(("Reason", "Meaning"), reasons),
    }


def refreshed(page: str) -> str:
    parts = _parts()
    return _MARKED.sub(lambda found: f"{found[1]}\n{parts[found[2]]}\n{found[3]}", page)


if __name__ == "__main__":
    for file in DOCS.rglob("*.md"):
        file.write_text(refreshed(file.read_text()))
