"""Saves of one writer and of eight to a stand-in for a shared mount, with a round trip of 2 ms.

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

WRITERS = 8
_ROUND_TRIP_US = 2000
_BUDGET_RECORDS = 100_000
_ROUND_RECORDS = 4000  # for each writer: eight of them replace a third of the directory
_ROUNDS = 3


def _cpu_seconds(writers: Sequence["subprocess.Popen[str]"]) -> float:
    fields = (Path(f"/proc/{each.pid}/stat").read_text().rpartition(")")[2] for each in writers)
    return sum(int(tick) for each in fields for tick in each.split()[11:13]) / os.sysconf(
        "SC_CLK_TCK"
    )


def _measure(evicts: bool, rounds: int, settings: dict[str, str]) -> list[Figure]:
    budget = _BUDGET_RECORDS * FILE_BYTES * (1 if evicts else 100)
    seconds: dict[int, list[float]] = {1: [], WRITERS: []}
    with temporary_workspace() as workspace, closing(SlowMount(workspace)) as mount:
        writers = mount.start_writers(
            WRITERS,
            store_pipeline="Cache|NFS",
            cache_buffer_capacity_gb="64MiB",  # a round fits, so that only the mount is waited for
            nfs_capacity_gb=f"{budget}B",
            **settings,
        )
        save(writers[:1], _BUDGET_RECORDS if evicts else _BUDGET_RECORDS // 5)
        counts = mount.controls
        counts.round_trip_us = _ROUND_TRIP_US
        _, dropped_before = save(writers, _ROUND_RECORDS // 8)
        counts.ledger_updates = counts.removals = 0
        counts.most_bytes = counts.bytes
        cores = []
        for _ in range(rounds):
            seconds[1].append(save(writers[:1], _ROUND_RECORDS)[0] / _ROUND_RECORDS)
            before = _cpu_seconds(writers)
            took, dropped = save(writers, _ROUND_RECORDS)
            cores.append((_cpu_seconds(writers) - before) / took)
            seconds[WRITERS].append(took / _ROUND_RECORDS / WRITERS)
        updates, removals, peak = counts.ledger_updates, counts.removals, counts.most_bytes / budget
    state, saved = "evicting" if evicts else "with room", rounds * (WRITERS + 1) * _ROUND_RECORDS
    one, all_ = (1 / statistics.median(series) for series in seconds.values())
    scaling = ratio_figure(
        f"Saves of {WRITERS} writers over one's, {state}",
        *seconds.values(),
        control=lag_control(seconds[1]),
        least=6,
    )
    detail = f"{all_:.0f} / {one:.0f} records/s on {statistics.median(cores):.1f} cores, n={rounds}"
    dropped -= dropped_before
    figures = [
        replace(scaling, detail=detail),
        Figure(f"Records a second of one writer, {state}", f"{one:.0f}", "", ">= 1000", one >= 1000),
        Figure(
            f"Records dropped, {state}",
            str(dropped),
            target="0",
            met=dropped == 0,
            detail=f"of {saved:,}, with {updates} updates of the ledger and {removals:,} evictions",
        ),
    ]
    if evicts:
        figures.append(Figure("Highest use of the budget", f"{peak:.3f}", "", "<= 1.15", peak <= 1.15))
    return figures


def measure(rounds: int = _ROUNDS, settings: Sequence[tuple[str, str]] = ()) -> list[Figure]:
    return [each for evicts in (False, True) for each in _measure(evicts, rounds, dict(settings))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=_ROUNDS, choices=range(2, 10))
    parser.add_argument("--threads", help="that write in each writer, in place of the default")
    arguments = parser.parse_args()
    settings = [("posix_data_trans_concurrency", arguments.threads)] if arguments.threads else []
    os.environ.setdefault("UC_LOGGER_LEVEL", "warning")
    print(markdown_table(measure(arguments.rounds, settings)))


if __name__ == "__main__":
    main()
