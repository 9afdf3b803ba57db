"""Counts of your own, which reach /metrics beside UCM's."""

from collections.abc import Mapping

from ucm import _native
from ucm._errors import BadInputError
from ucm._metrics import listing, registry
from ucm._metrics.catalogue import CATALOGUE, Kind

__all__ = ["create_stats", "get_all_stats_and_clear", "set_up", "update_stats"]


def set_up(max_histogram_len: int = 10000) -> None:
    if not isinstance(max_histogram_len, int) or max_histogram_len < 0:
        raise BadInputError(f"max_histogram_len is {max_histogram_len!r:.60}: give a count")
    _native.metrics_limit(min(max_histogram_len, 2**31))


def create_stats(name: str, type: str) -> None:
    if str(type).upper() not in Kind.__members__:
        raise BadInputError(f"a metric's type is {type!r:.60}: give counter, gauge or histogram")
    listing.declare(name, Kind[type.upper()])


def update_stats(name: str | Mapping[str, float], value: float = 0) -> None:
    """Unknown names are dropped."""
    for each, amount in ({name: value} if isinstance(name, str) else name).items():
        kind = listing.kind_of(each)
        if kind is not None and not (each in CATALOGUE and CATALOGUE[each].labels):
            _native.metric_update(registry.series(kind, each), float(amount))


def get_all_stats_and_clear() -> tuple[dict[str, float], dict[str, float], dict[str, list[float]]]:
    """Counters, gauges and histograms that have changed; a series with labels is `name{values}`.

    What this takes does not reach vLLM's /metrics.
    """
    numbers: dict[int, dict[str, float]] = {Kind.COUNTER: {}, Kind.GAUGE: {}}
    histograms = {}
    for name, kind, labels, values in registry.take():
        key = f"{name}{{{labels}}}" if labels else name
        if kind != Kind.HISTOGRAM:
            numbers[kind][key] = values[0]
        elif values:
            histograms[key] = values
    return numbers[Kind.COUNTER], numbers[Kind.GAUGE], histograms
