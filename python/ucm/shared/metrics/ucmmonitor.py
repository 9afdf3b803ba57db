"""Upstream's first interface to its nine histograms."""

import functools
from collections.abc import Mapping

from ucm._metrics import registry
from ucm._metrics.catalogue import UPSTREAMS, Kind

__all__ = ["StatsMonitor"]

_GROUP = "ConnStats"


def _samples(group: str, *, takes: bool) -> dict[str, list[float]]:
    handles = (registry.series(Kind.HISTOGRAM, name) for name in UPSTREAMS if group == _GROUP)
    readings = (registry.read(handle, takes=takes) for handle in handles if handle)
    return {reading.name: reading.values for reading in readings if reading.values}


class StatsMonitor:
    """`name` is that of a group, and the only one is ConnStats."""

    @staticmethod
    @functools.cache
    def get_instance() -> "StatsMonitor":
        return StatsMonitor()

    def update_stats(self, name: str, params: Mapping[str, float]) -> None:
        for metric in params.keys() & UPSTREAMS.keys() if name == _GROUP else ():
            registry.update(metric, float(params[metric]))

    def get_stats(self, name: str) -> dict[str, list[float]]:
        return _samples(name, takes=False)

    def get_stats_and_clear(self, name: str) -> dict[str, list[float]]:
        return _samples(name, takes=True)

    def reset_all(self) -> None:
        _samples(_GROUP, takes=True)
