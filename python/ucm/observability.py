"""Upstream's logger, for a program that has no vLLM to show its metrics."""

import threading
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ucm._metrics import registry
from ucm._metrics.exporter import Exporter
from ucm._metrics.listing import Listing, read_listing

__all__ = ["PrometheusStatsLogger"]


def _readings(listing: Listing, stats: Mapping[str, Any]) -> Iterator[registry.Reading]:
    for key, value in stats.items():
        name, _, labels = key.removesuffix("}").partition("{")
        if metric := listing.metrics.get(name):
            values = list(value) if isinstance(value, Iterable) else [value]
            yield registry.Reading(name, metric.kind, labels, values)


class PrometheusStatsLogger:
    """Moves this process's counts to prometheus_client's registry, each `log_interval`."""

    def __init__(self, model_name: str, worker_id: str | int, config_path: str = "") -> None:
        self._listing = read_listing(config_path)
        self._listing.declare()
        self._exporter, self._worker_id = Exporter(self._listing, model_name), str(worker_id)
        self._is_stopping = threading.Event()
        self._thread = threading.Thread(target=self._work, name="ucm-metrics", daemon=True)
        self._thread.start()

    def update_stats(
        self,
        counter_stats: Mapping[str, float],
        gauge_stats: Mapping[str, float],
        histogram_stats: Mapping[str, list[float]],
    ) -> None:
        stats = {**counter_stats, **gauge_stats, **histogram_stats}
        self._exporter.publish(self._worker_id, _readings(self._listing, stats))

    def shutdown(self) -> None:
        self._is_stopping.set()
        self._thread.join()

    def _work(self) -> None:
        is_last = False
        while not is_last:
            is_last = self._is_stopping.wait(self._listing.interval)
            self._exporter.publish(self._worker_id, registry.take())
