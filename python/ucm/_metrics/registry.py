"""This process's counts since they were last taken (src/base/metrics.h)."""

import ctypes
import functools
from typing import NamedTuple

from ucm import _native
from ucm._metrics.catalogue import CATALOGUE, Kind

_Found = ctypes.c_void_p * _native.MAX_METRICS


class Reading(NamedTuple):
    name: str
    kind: int
    labels: str  # their values, joined by commas
    values: list[float]  # a histogram's samples, or else one


def series(kind: Kind, name: str, labels: str = "") -> int | None:
    """None if the table has no room for it, or has it as another kind."""
    handle: int | None = _native.metric(kind, name.encode(), labels.encode())
    return handle


@functools.cache
def _listed(name: str, label: str) -> int | None:
    return series(CATALOGUE[name].kind, name, label)


def update(name: str, value: float, label: str = "") -> None:
    """Adds to a counter, sets a gauge, or gives a histogram a sample."""
    _native.metric_update(_listed(name, label), value)


def show_zero(name: str, *labels: str) -> None:
    """A rate misses the first count of a series that it has not seen before."""
    for label in labels or [""]:
        _listed(name, label)


def read(handle: int, *, takes: bool) -> Reading:
    found = _native.Reading()
    _native.metric_read(handle, takes, found)
    values = found.samples[: found.sample_count] if found.kind == Kind.HISTOGRAM else [found.value]
    _native.reading_free(found)
    return Reading(found.name.decode(), found.kind, found.labels.decode(), values)


def take() -> list[Reading]:
    """Those that are new or have changed."""
    handles = _Found()
    count = _native.metrics_changed(handles, len(handles))
    return [read(handle, takes=True) for handle in handles[:count] if handle]
