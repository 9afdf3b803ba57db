"""Saves of one writer and of many to a stand-in for a shared mount, with a round trip of 2 ms.

The records are tiny, because the stand-in models round trips and not bandwidth.
"""

import argparse
import os
import statistics
import subprocess
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from bench.common.figures import Figure, lag_control, markdown_table, ratio_figure
from harness.slow_mount import FILE_BYTES, SlowMount, save
from harness.workspace import temporary_workspace

_WRITERS = 8
_ROUND_TRIP_US = 2000
_BUDGET_RECORDS = 100_000
_PROMPT_RECORDS = 100
_ROUND_PROMPTS = 20  # for each writer: eight of them replace a sixth of the directory
_ROUNDS = 3

# The example in docs/guides/sizing.md.
_FLEET_WRITERS = 100
_FLEET_BUDGET_RECORDS = 880_000
_FLEET_WRITER_RATE = 10
_FLEET_SECONDS = 12


def _cpu_seconds(writers: Sequence["subprocess.Popen[str]"]) -> float:
    fields = (Path(f"/proc/{each.pid}/stat").read_text().rpartition(")")[2] for each in writers)
    ticks = sum(int(tick) for each in fields for tick in each.split()[11:13])
    return ticks / os.sysconf("SC_CLK_TCK")


def _dropped(state: str, dropped: int, detail: str) -> Figure:
    return Figure(f"Records dropped, {state}", str(dropped), "", "0", dropped == 0, detail)


def _measure_scaling(evicts: bool, rounds: int, round_trip_us: int) -> list[Figure]:
    budget = _BUDGET_RECORDS * FILE_BYTES * (1 if evicts else 100)
    records = _ROUND_PROMPTS * _PROMPT_RECORDS
    alone, together, cores = [], [], []
    with temporary_workspace() as workspace, closing(SlowMount(workspace)) as mount:
        writers = mount.start_writers(
            _WRITERS,
            stores=1,
            store_pipeline="Cache|NFS",
            cache_buffer_capacity_gb="32MiB",  # a round fits, so that only the mount is waited for
            nfs_capacity_gb=f"{budget}B",
        )
        for _ in range(_BUDGET_RECORDS // records // (1 if evicts else 5)):
            save(writers[:1], _ROUND_PROMPTS, _PROMPT_RECORDS)
        counts = mount.controls
        counts.round_trip_us = round_trip_us
        counts.ledger_updates = counts.removals = 0
        counts.most_bytes = counts.bytes
        for _ in range(rounds):
            alone.append(save(writers[:1], _ROUND_PROMPTS, _PROMPT_RECORDS)[0] / records)
            before = _cpu_seconds(writers)
            took, dropped = save(writers, _ROUND_PROMPTS, _PROMPT_RECORDS)
            cores.append((_cpu_seconds(writers) - before) / took)
            together.append(took / records / _WRITERS)
        work = f"{counts.ledger_updates} updates of the ledger, {counts.removals:,} evictions"
        peak = counts.most_bytes / budget
    state = "evicting" if evicts else "with room"
    name = f"Saves of {_WRITERS} writers over one's, {state}"
    scaling = ratio_figure(name, alone, together, control=lag_control(alone), least=6)
    rates = " / ".join(f"{1 / statistics.median(series):.0f}" for series in (together, alone))
    detail = f"{rates} records/s, {statistics.median(cores):.1f} cores busy, n={rounds}"
    figures = [
        replace(scaling, detail=detail),
        _dropped(state, dropped, f"{rounds * (_WRITERS + 1) * records:,} saves, {work}"),
    ]
    if evicts:
        figures.append(
            Figure("Highest use of the budget", f"{peak:.3f}", "", "<= 1.15", peak <= 1.15)
        )
    return figures


def _measure_fleet(round_trip_us: int) -> Figure:
    """The writers all begin within a second, and none of them has any credit yet."""
    with temporary_workspace() as workspace, closing(SlowMount(workspace)) as mount:
        budget = f"{_FLEET_BUDGET_RECORDS * FILE_BYTES}B"
        writers = mount.start_writers(
            1, _FLEET_WRITERS, nfs_capacity_gb=budget, posix_data_trans_concurrency="16"
        )
        counts = mount.controls
        counts.round_trip_us, counts.ledger_updates = round_trip_us, 0
        took, dropped = save(writers, _FLEET_SECONDS, _FLEET_WRITER_RATE, period=1)
        updates, counts.round_trip_us = counts.ledger_updates, 0
    stored = _FLEET_WRITERS * _FLEET_WRITER_RATE * _FLEET_SECONDS - dropped
    return _dropped(
        f"{_FLEET_WRITERS} writers of {_FLEET_WRITER_RATE} a second",
        dropped,
        f"{stored:,} stored in {took:.1f} s, {updates} updates of the ledger",
    )


def measure(rounds: int = _ROUNDS, round_trip_us: int = _ROUND_TRIP_US) -> list[Figure]:
    return [
        *_measure_scaling(False, rounds, round_trip_us),
        *_measure_scaling(True, rounds, round_trip_us),
        _measure_fleet(round_trip_us),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=_ROUNDS, choices=range(2, 10))
    parser.add_argument("--round-trip-us", type=int, default=_ROUND_TRIP_US)
    arguments = parser.parse_args()
    print(markdown_table(measure(arguments.rounds, arguments.round_trip_us)))


if __name__ == "__main__":
    main()
