"""What a server's /metrics say of UCM, over all of its engines and ranks."""

import time
from collections import defaultdict
from dataclasses import dataclass

from prometheus_client.parser import text_string_to_metric_families

from ucm._cli.terminal import CommandError, Exit
from ucm._cli.users_server import FAILURES, UsersServer
from ucm._metrics.catalogue import CATALOGUE, Kind

_LANDMARK = "missed_tokens"  # shows the prefix, which a metrics file may change


@dataclass(frozen=True)
class Snapshot:
    seconds: float  # by the monotonic clock
    values: dict[str, dict[str, float]]  # by metric, and then by its own labels, joined

    def of(self, name: str) -> dict[str, float]:
        return self.values.get(name, {})

    def since(self, earlier: "Snapshot") -> "Snapshot | None":
        """The counters' growth, and the seconds that it took. None if the server has restarted."""
        growth = {
            name: {label: value - earlier.of(name).get(label, 0) for label, value in series.items()}
            for name, series in self.values.items()
            if CATALOGUE[name].kind is Kind.COUNTER
        }
        if any(value < 0 for series in growth.values() for value in series.values()):
            return None
        return Snapshot(self.seconds - earlier.seconds, growth)


def _parse(text: str) -> dict[str, dict[str, float]]:
    families = {family.name: family for family in text_string_to_metric_families(text)}
    prefixes = [name.removesuffix(_LANDMARK) for name in families if name.endswith(_LANDMARK)]
    values = {}
    for name, metric in CATALOGUE.items():
        family = families.get(prefixes[0] + name) if prefixes else None
        if family and metric.kind is not Kind.HISTOGRAM:
            series: dict[str, list[float]] = defaultdict(list)
            for sample in family.samples:
                if not sample.name.endswith("_created"):
                    series[",".join(sample.labels[key] for key in metric.labels)] += [sample.value]
            # Ranks share their tiers, so each reports the same gauges.
            combine = sum if metric.kind is Kind.COUNTER else max
            values[name] = {label: float(combine(each)) for label, each in series.items()}
    return values


def take_snapshot(server: UsersServer) -> Snapshot:
    try:
        values = _parse(server.read("/metrics").decode())
    except FAILURES as error:
        message = f"cannot read {server.url}/metrics ({server.explain(error)}): check the server"
        raise CommandError(message, Exit.UNREACHED) from None
    if not values:
        raise CommandError(
            f"{server.url}/metrics has nothing from UCM: run the server with UCM, and without "
            "--disable-log-stats or enable_metrics: false",
            Exit.UNREACHED,
        )
    return Snapshot(time.monotonic(), values)
