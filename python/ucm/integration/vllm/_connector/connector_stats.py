"""Metrics on their way to /metrics. vLLM carries them with each step, also from other hosts."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)
from vllm.v1.engine.core import EngineCore

from ucm._metrics import registry
from ucm._metrics.catalogue import CATALOGUE, Kind
from ucm._metrics.exporter import Exporter
from ucm._metrics.listing import read_listing
from ucm._settings.config import ConnectorConfig, config_of

IDLE_CALL = "ucm_idle_metrics"  # an API server may call any method of the engine core by name
_SUMMED = ("hit_tokens", "missed_tokens", "loaded_bytes", "saved_bytes")  # for vLLM's log line
# One process may have both sides, and either may take the other's counts. By is_scheduler.
_sources: "WeakValueDictionary[bool, Source]" = WeakValueDictionary()


@dataclass
class Stats(KVConnectorStats):
    """Its data has, by worker_id, readings as plain lists."""

    data: dict[str, Any]

    def reset(self) -> None:
        self.data = {}

    def is_empty(self) -> bool:
        return not self.data

    def aggregate(self, other: Any) -> "Stats":
        """vLLM's log adds up ten seconds of steps, so equal series become one."""
        for worker_id, readings in other.data.items():
            self.data[worker_id] = _merged([*self.data.get(worker_id, ()), *readings])
        return self

    def to_dict(self) -> dict[str, Any]:
        return self.data

    def reduce(self) -> dict[str, int | float]:
        sums: Counter[str] = Counter()
        for readings in self.data.values():
            for name, _, labels, values in readings:
                if name in _SUMMED and values[0]:
                    sums[f"{name}[{labels}]"] += int(values[0])
        return dict(sums)


def _merged(readings: Iterable[Sequence[Any]]) -> list[list[Any]]:
    by_series: dict[tuple[str, str], list[Any]] = {}
    for name, kind, labels, values in readings:
        earlier = by_series.get((name, labels))
        if earlier and kind != Kind.GAUGE:
            values = (
                [*earlier[3], *values] if kind == Kind.HISTOGRAM else [earlier[3][0] + values[0]]
            )
        by_series[name, labels] = [name, kind, labels, values]
    return list(by_series.values())


class Source:
    """One side of a connector."""

    def __init__(self, vllm_config: Any, config: ConnectorConfig, is_scheduler: bool) -> None:
        self._is_scheduler = is_scheduler
        self._is_on = config.options.enable_metrics
        parallel = vllm_config.parallel_config
        rank = parallel.data_parallel_index * parallel.world_size + parallel.rank
        # Not vLLM's engine_id, which is new at each start.
        self._own_id = f"scheduler-{parallel.data_parallel_index}" if is_scheduler else str(rank)
        self.before_taking: Callable[[bool], None] = lambda is_idle: None
        _sources[is_scheduler] = self
        read_listing(config.options.metrics_config_path).declare()
        if is_scheduler:
            registry.show_zero("sparse_blocks", "attended", "skipped")
            registry.update("cache_impaired", 1, "unusable")  # until the workers' handshake
            setattr(EngineCore, IDLE_CALL, _take_if_idle)
        names: Sequence[str] = ("sparse_freed_blocks", "blended_tokens")
        if not is_scheduler:
            names = ("load_requests_num", "save_requests_num", "failed_loads", "failed_save_blocks")
        for name in names:
            registry.show_zero(name)

    def take(self, *, is_idle: bool = False) -> Stats | None:
        self.before_taking(is_idle)
        data: dict[str, list[list[Any]]] = {}
        for reading in registry.take():
            metric = CATALOGUE.get(reading.name)
            side = metric.is_schedulers if metric else self._is_scheduler
            data.setdefault(_sources.get(side, self)._own_id, []).append(list(reading))
        return Stats(data) if data and self._is_on else None

    def close(self) -> None:
        if _sources.get(self._is_scheduler) is self:
            del _sources[self._is_scheduler]


def _take_here(_worker: Any, is_scheduler: bool = False) -> dict[str, Any]:
    source = _sources.get(is_scheduler)
    stats = source and source.take(is_idle=True)
    return stats.data if stats else {}


def _take_if_idle(core: Any) -> dict[str, Any]:
    """A busy engine's steps carry its metrics, and its workers must not be held up."""
    stats = Stats({})
    if not (core.scheduler.has_requests() or core.batch_queue):
        for data in (_take_here(None, True), *core.model_executor.collective_rpc(_take_here)):
            stats.aggregate(Stats(data))
    return stats.data


def exporter_for(vllm_config: Any, config: ConnectorConfig, types: Any = None) -> Exporter:
    listing = read_listing(config.options.metrics_config_path)
    return Exporter(listing, vllm_config.model_config.served_model_name, types or {})


class Sink(KVConnectorPromMetrics):
    """In the API server."""

    def __init__(self, vllm_config: Any, metric_types: Any, *more: Any, **options: Any) -> None:
        super().__init__(vllm_config, metric_types, *more, **options)
        config = config_of(vllm_config)
        self._exporter = exporter_for(vllm_config, config, metric_types)

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        for worker_id, readings in transfer_stats_data.items():
            self._exporter.publish(worker_id, readings)
