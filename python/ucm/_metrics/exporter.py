"""Readings into prometheus_client, whose registry vLLM's /metrics shows."""

import math
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import prometheus_client

from ucm._metrics.catalogue import Kind, Metric
from ucm._metrics.listing import Listing
from ucm._rate_limit import warn_limited
from ucm.logger import init_logger

logger = init_logger(__name__)

_CLASSES: dict[Kind, Any] = {
    Kind.COUNTER: prometheus_client.Counter,
    Kind.GAUGE: prometheus_client.Gauge,
    Kind.HISTOGRAM: prometheus_client.Histogram,
}
# A name can be registered only once in a process, however many engines it starts.
_families: dict[str, Any] = {}
_lock = threading.Lock()


class Exporter:
    def __init__(self, listing: Listing, model_name: str, types: Mapping[Any, Any] = {}) -> None:
        """`types` has what stands in for each of prometheus_client's classes, as under Ray."""
        self._listing, self._model_name, self._types = listing, model_name, types

    def publish(self, worker_id: str, readings: Iterable[Sequence[Any]]) -> None:
        """An exception here would end vLLM's handler of outputs."""
        for name, number, labels, values in readings:
            try:
                self._publish(worker_id, name, Kind(number), labels, values)
            except Exception as error:
                warn_limited(logger, "the metric %s is not shown: %s", name, error)

    def _publish(
        self, worker_id: str, name: str, kind: Kind, labels: str, values: Sequence[float]
    ) -> None:
        metric = self._listing.metrics.get(name) or Metric(kind, name)
        own_labels = labels.split(",") if metric.labels else []
        series = self._family(name, metric).labels(self._model_name, worker_id, *own_labels)
        change = getattr(series, ("inc", "set", "observe")[metric.kind])
        for value in filter(math.isfinite, values):
            change(value)

    def _family(self, name: str, metric: Metric) -> Any:
        full_name = self._listing.prefix + name
        with _lock:
            if full_name not in _families:
                options: dict[str, Any] = {"buckets": metric.buckets} if metric.buckets else {}
                if metric.kind is Kind.GAUGE:
                    options = {"multiprocess_mode": "mostrecent"}
                usual = _CLASSES[metric.kind]
                _families[full_name] = self._types.get(usual, usual)(
                    name=full_name,
                    documentation=metric.meaning.replace("`", ""),
                    labelnames=["model_name", "worker_id", *metric.labels],
                    **options,
                )
            return _families[full_name]
