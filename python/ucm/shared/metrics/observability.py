"""Upstream's first loggers, for a program that has no vLLM to show its metrics."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from ucm._metrics.exporter import Exporter
from ucm._metrics.listing import read_listing
from ucm.observability import PrometheusStatsLogger, _readings

__all__ = ["PrometheusLogger", "UCMEngineMetadata", "UCMStatsLogger"]


@dataclass
class UCMEngineMetadata:
    model_name: str
    worker_id: str | int


class PrometheusLogger:
    _instance: ClassVar["PrometheusLogger | None"] = None

    def __init__(
        self, metadata: UCMEngineMetadata, config: Mapping[str, Any] | str | None = None
    ) -> None:
        self.metadata = metadata
        self._listing = read_listing(config)
        self._exporter = Exporter(self._listing, metadata.model_name)

    def log_prometheus(self, stats: Mapping[str, Any]) -> None:
        """Each value is a number or a list of them. Unknown names are dropped."""
        self._exporter.publish(str(self.metadata.worker_id), _readings(self._listing, stats))

    @staticmethod
    def GetOrCreate(metadata: UCMEngineMetadata, config_path: str = "") -> "PrometheusLogger":
        if PrometheusLogger._instance is None:
            PrometheusLogger._instance = PrometheusLogger(metadata, config_path)
        return PrometheusLogger._instance

    @staticmethod
    def GetInstance() -> "PrometheusLogger":
        if PrometheusLogger._instance is None:
            raise RuntimeError("there is no PrometheusLogger yet: call GetOrCreate first")
        return PrometheusLogger._instance

    @staticmethod
    def GetInstanceOrNone() -> "PrometheusLogger | None":
        return PrometheusLogger._instance


class UCMStatsLogger(PrometheusStatsLogger):
    def __init__(self, model_name: str, rank: int, config_path: str = "") -> None:
        super().__init__(model_name, rank, config_path)
        PrometheusLogger.GetOrCreate(UCMEngineMetadata(model_name, rank), config_path)
