"""What a store counts, and upstream's views of it. tests/engine has the way to /metrics."""

import contextlib
import random
import subprocess
import sys
import time
from collections import defaultdict

import numpy as np
import prometheus_client
import pytest

from ucm._core import Blocks, Layout, Memory, Store, leading_successes
from ucm._metrics import registry
from ucm._metrics.catalogue import CATALOGUE
from ucm._metrics.listing import Listing, read_listing
from ucm.observability import PrometheusStatsLogger
from ucm.shared.metrics import ucmmetrics
from ucm.shared.metrics.observability import PrometheusLogger, UCMEngineMetadata
from ucm.shared.metrics.ucmmonitor import StatsMonitor

BLOCK = 8192
LAYOUT = Layout([[BLOCK]])
PAGE = np.ones(BLOCK, np.uint8)


class Counts(defaultdict):
    def __init__(self):
        super().__init__(float)
        registry.take()

    def now(self, key):
        counters, gauges, histograms = ucmmetrics.get_all_stats_and_clear()
        assert {name.partition("{")[0] for name in counters | gauges | histograms} <= {*CATALOGUE}
        self.update(gauges)
        for name, value in [*counters.items(), *((n, sum(v)) for n, v in histograms.items())]:
            self[name] += value
        return self[key]

    def wait_for(self, key, condition):
        deadline = time.monotonic() + 30
        while not condition(self.now(key)):
            assert time.monotonic() < deadline, dict(self)
            time.sleep(0.01)


def opened(workspace, **settings):
    return contextlib.closing(Store(workspace.store_config(**settings).items()))


def chain(*numbers):
    ids = b"".join(number.to_bytes(16) for number in numbers)
    return Blocks(ids), Memory(np.full(len(numbers), PAGE.ctypes.data, np.uint64))


def test_a_store_counts_bytes_by_tier_damage_and_use(workspace):
    counts, budgets = Counts(), {"cache_buffer_capacity_gb": "2MiB", "posix_capacity_gb": "3MiB"}
    with opened(workspace, **budgets) as store:
        store.dump(LAYOUT, *chain(1, 2, 3)).finish()
        store.load(LAYOUT, *chain(1, 2)).finish()
        store.flush().finish()
        counts.wait_for("used_bytes{Posix}", lambda used: used > 3 * BLOCK)
        counts.wait_for("used_bytes{Cache}", lambda used: used == store.stats().cache_used_bytes)
    assert counts["saved_bytes{Cache}"] == counts["saved_bytes{Posix}"] == 3 * (BLOCK + 4096)
    assert (counts["save_blocks_num"], counts["load_blocks_num"]) == (3, 2)
    assert counts["load_speed"] * counts["load_duration"] == pytest.approx(2 * BLOCK / 2**20)

    workspace.records()[0].write_bytes(b"spoilt")
    with opened(workspace, **budgets) as store:
        store.load(LAYOUT, *chain(1, 2, 3)).wait()
    assert counts.now("loaded_bytes{Cache}") == counts["loaded_bytes{Posix}"] == 2 * BLOCK
    assert counts["damaged_records{Posix}"] == 1


def test_an_idle_store_shows_what_others_have_written(workspace):
    counts, settings = Counts(), workspace.store_config(store_pipeline="Posix")
    program = f"""
import numpy
from ucm._core import *
page = numpy.ones(1 << 20, numpy.uint8)
memory = Memory(numpy.uint64([page.ctypes.data]))
Store({settings!r}.items()).dump(Layout([[page.size]]), Blocks(bytes(16)), memory).finish()
"""
    with opened(workspace, store_pipeline="Posix"):
        time.sleep(1.2)  # past its first scan
        subprocess.run([sys.executable, "-c", program], check=True)
        counts.wait_for("used_bytes{Posix}", lambda used: used > 1 << 20)


def test_a_record_that_finds_no_room_counts_as_dropped(workspace):
    counts, page = Counts(), np.ones(2 << 20, np.uint8)
    with opened(workspace, store_pipeline="Posix", posix_capacity_gb="1MiB") as store:
        memory = Memory(np.array([page.ctypes.data], np.uint64))
        store.dump(Layout([[page.size]]), chain(1)[0], memory).wait()
    assert counts.now("dropped_records") == counts["failed_calls{Posix}"] == 1


def test_a_record_past_the_write_budget_counts_as_declined_and_not_as_dropped(workspace):
    counts, stored = Counts(), BLOCK + 4096
    with opened(workspace, store_pipeline="Posix", posix_daily_write_gb="1MiB") as store:
        for block in range(3):
            store.dump(LAYOUT, *chain(block)).finish()
        counts.wait_for("daily_write_bytes{Posix}", lambda rate: 23 < rate / stored <= 24)
    assert counts["daily_write_budget_bytes{Posix}"] == 1 << 20
    assert (counts["declined_records{Posix}"], counts["saved_bytes{Posix}"]) == (2, stored)
    assert counts["dropped_records"] == counts["failed_calls{Posix}"] == 0


def test_the_estimate_foretells_the_hits_of_other_capacities(workspace):
    def hit_ratio(store):
        draw, hits = random.Random(0), 0
        for _ in range(6000):
            blocks, memory = chain(draw.randrange(1200))
            if leading_successes(store.lookup_prefix(LAYOUT, blocks).results()):
                hits += 1
            else:
                store.dump(LAYOUT, blocks, memory).finish()
        return hits / 6000

    counts, measured = Counts(), {}
    for factor in ("0.5", "2", "4", "1"):
        size = f"{float(factor) * 4}MiB"
        with opened(workspace, store_pipeline="Cache", cache_buffer_capacity_gb=size) as store:
            measured[factor] = hit_ratio(store)
            for each in measured if factor == "1" else ():
                key, truth = f"estimated_hit_ratio{{Cache,{each}}}", measured[each]
                counts.wait_for(key, lambda ratio, truth=truth: abs(ratio - truth) < 0.06)
    assert measured["4"] > measured["0.5"] + 0.4


def test_ucmmetrics():
    registry.take()
    ucmmetrics.set_up(3)
    for name, kind in (("a", "counter"), ("b", "gauge"), ("c", "histogram")):
        ucmmetrics.create_stats(name, kind)
    for value in range(1, 6):
        ucmmetrics.update_stats({"a": value, "b": value, "unknown": value})
        ucmmetrics.update_stats("c", value)
    assert ucmmetrics.get_all_stats_and_clear() == ({"a": 15}, {"b": 5}, {"c": [1, 2, 3]})
    assert ucmmetrics.get_all_stats_and_clear() == ({}, {}, {})
    ucmmetrics.set_up()
    for name, kind in (("a", "gauge"), ("load_speed", "counter"), ("a b", "gauge"), ("d", "meter")):
        with pytest.raises(ValueError, match="metric"):
            ucmmetrics.create_stats(name, kind)


def sample(name, **labels):
    labels = {"model_name": "m", "worker_id": "3", **labels}
    return prometheus_client.REGISTRY.get_sample_value(name, labels)


def test_the_monitor_and_the_first_logger():
    monitor = StatsMonitor.get_instance()
    monitor.reset_all()
    StatsMonitor.get_instance().update_stats("ConnStats", {"load_speed": 2.5, "unknown": 1})
    assert monitor.get_stats("ConnStats") == {"load_speed": [2.5]}
    logger = PrometheusLogger.GetOrCreate(UCMEngineMetadata("m", 3))
    logger.log_prometheus({**monitor.get_stats_and_clear("ConnStats"), "unknown": [1]})
    assert (monitor.get_stats("ConnStats"), PrometheusLogger.GetInstance()) == ({}, logger)
    assert [sample("ucm:load_speed_bucket", le=le) for le in ("2.0", "3.0")] == [0, 1]


def test_a_file_gives_a_prefix_buckets_and_metrics_of_its_own(tmp_path):
    (tmp_path / "metrics.yaml").write_text("""
log_interval: 5
multiproc_dir: /vllm-workspace
metric_prefix: "mine:"
gauge:
  - {name: warmth, documentation: Degrees, multiprocess_mode: all}
histogram:
  - {name: save_speed, documentation: Speed, buckets: [7, 0.5]}
""")
    logger = PrometheusStatsLogger("m", 3, str(tmp_path / "metrics.yaml"))
    ucmmetrics.update_stats({"warmth": 21, "save_speed": 1})
    logger.update_stats({"hit_tokens{Posix}": 2}, {}, {"save_speed": [0.1]})
    logger.shutdown()
    assert (sample("mine:warmth"), sample("mine:hit_tokens_total", tier="Posix")) == (21, 2)
    assert [sample("mine:save_speed_bucket", le=le) for le in ("0.5", "7.0")] == [1, 2]


@pytest.mark.parametrize(
    "text",
    [
        None,
        "[",
        "gauge: 7",
        "gauge: [{}]",
        "counter: [{name: load_speed}]",
        "log_interval: 0",
        "metric_prefix:",
        "counter: [{name: mine, buckets: [1]}]",
    ],
)
def test_a_bad_file_costs_a_warning(tmp_path, text, ucm_log):
    if text:
        (tmp_path / "file").write_text(text)
    assert read_listing(tmp_path / "file") == Listing()
    assert "metrics_config_path is left out" in ucm_log.text
