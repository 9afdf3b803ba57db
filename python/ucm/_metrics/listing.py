"""The file at `metrics_config_path`: a prefix, other buckets, and metrics of the user's own."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ucm import _native
from ucm._errors import BadInputError
from ucm._metrics import registry
from ucm._metrics.catalogue import CATALOGUE, PREFIX, Kind, Metric
from ucm._rate_limit import warn_limited
from ucm._settings.config_file import read_config_file
from ucm.logger import init_logger

logger = init_logger(__name__)

KEY = "metrics_config_path"
_NAME = re.compile("[a-zA-Z_:][a-zA-Z0-9_:]{0,99}")
_own_kinds: dict[str, Kind] = {}


@dataclass(frozen=True)
class Listing:
    prefix: str = PREFIX
    metrics: Mapping[str, Metric] = field(default_factory=lambda: CATALOGUE)
    interval: float = 10
    max_samples: int | None = None

    def declare(self) -> None:
        """Lets `update_stats` count the user's own."""
        if self.max_samples:
            _native.metrics_limit(self.max_samples)
        for name in self.metrics.keys() - CATALOGUE.keys():
            declare(name, self.metrics[name].kind)


def declare(name: str, kind: Kind) -> None:
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise BadInputError(f"a metric's name is {name!r:.60}: use up to 100 letters, digits and _")
    if kind_of(name) not in (None, kind) or not (name in CATALOGUE or registry.series(kind, name)):
        raise BadInputError(f"the metric {name} has another kind, or there are too many: rename it")
    if name not in CATALOGUE:
        _own_kinds[name] = kind


def kind_of(name: str) -> Kind | None:
    return CATALOGUE[name].kind if name in CATALOGUE else _own_kinds.get(name)


def _entries(content: Mapping[str, Any]) -> Iterator[tuple[str, Metric]]:
    for kind in Kind:
        word = kind.name.lower()
        for entry in content.get(word) or content.get(f"{word}s") or ():
            name, known = entry["name"], CATALOGUE.get(entry["name"])
            if not _NAME.fullmatch(name) or (known and known.kind is not kind):
                raise ValueError(f"{name!r:.60} cannot be a {word}'s name")
            metric = known or Metric(kind, str(entry.get("documentation") or name))
            buckets = sorted({float(each) for each in entry.get("buckets") or metric.buckets})
            if buckets and kind is not Kind.HISTOGRAM:
                raise ValueError(f"{name} has buckets, which only a histogram takes")
            yield name, replace(metric, buckets=buckets)


def _interpret(content: Mapping[str, Any]) -> Listing:
    inner = content.get("prometheus") or content  # as upstream's first releases had it
    prefix = inner.get("vllm_connector_prefix", inner.get("metric_prefix", PREFIX))
    interval = float(content.get("log_interval", 10))
    max_samples = int(inner.get("histogram_max_length", 0))
    is_prefix = isinstance(prefix, str) and _NAME.fullmatch(f"{prefix}a")
    if not (is_prefix and 0 < interval < 86400 and max_samples >= 0):
        raise ValueError("its metric_prefix, log_interval or histogram_max_length is not valid")
    return Listing(prefix, CATALOGUE | dict(_entries(inner)), interval, max_samples)


def read_listing(given: str | os.PathLike[str] | Mapping[str, Any] | None) -> Listing:
    """Metrics are not worth stopping a server for."""
    try:
        if not given:
            return Listing()
        return _interpret(given if isinstance(given, Mapping) else read_config_file(given, KEY))
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError) as error:
        cause = f"an entry lacks its {error}" if isinstance(error, KeyError) else error
        warn_limited(logger, "%s is left out, and the metrics are the usual ones: %s", KEY, cause)
        return Listing()
