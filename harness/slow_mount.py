"""Writers on a stand-in for a shared mount, whose round trips slow_mount.c adds and counts."""

import ctypes
import json
import mmap
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any

import numpy as np

from harness.backends.nfs import build
from harness.workspace import Workspace
from ucm._core import Blocks, Layout, Memory, Store, Task
from ucm._errors import StoreError

FILE_BYTES = 8192
_BLOCK_BYTES = 64
_PATH_MAX = 4096


class _Controls(ctypes.Structure):
    _fields_ = (
        ("root", ctypes.c_char * _PATH_MAX),
        ("round_trip_us", ctypes.c_int64),
        ("ledger_updates", ctypes.c_int64),
        ("removals", ctypes.c_int64),
        ("bytes", ctypes.c_int64),
        ("most_bytes", ctypes.c_int64),
    )


class SlowMount:
    """It lies in shared memory, so that no disk's speed is measured."""

    def __init__(self, workspace: Workspace) -> None:
        self.root = workspace.pools.resolve() / "mount"
        self.root.mkdir()
        flags = ("-U_FORTIFY_SOURCE", "-O2", "-shared", "-fPIC")
        shim = build("slow_mount.c", workspace.root / "slow_mount.so", *flags)
        controls = workspace.root / "slow_mount_controls"
        with controls.open("w+b") as file:
            file.truncate(ctypes.sizeof(_Controls))
            self.controls = _Controls.from_buffer(mmap.mmap(file.fileno(), 0))
        self.controls.root = bytes(self.root)
        self.environment = {
            "LD_PRELOAD": f"{os.environ.get('LD_PRELOAD', '')} {shim}",
            "UCM_SLOW_MOUNT": str(controls),
        }
        self._workspace = workspace
        self._writers = ExitStack()

    def start_writers(
        self, count: int, stores: int, **settings: str
    ) -> list["subprocess.Popen[str]"]:
        """Each is a process with so many stores, which share nothing but the mount."""
        config = {"store_pipeline": "NFS", "storage_backends": str(self.root), **settings}
        writers = []
        for _ in range(count):
            own = [
                self._workspace.store_config(unique_id=os.urandom(8).hex(), **config)
                for _ in range(stores)
            ]
            writer = subprocess.Popen(
                [sys.executable, "-m", __name__, json.dumps(own)],
                cwd=Path(__file__).parents[1],
                env={"UC_LOGGER_LEVEL": "warning"} | os.environ | self.environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
            writers.append(self._writers.enter_context(writer))
        for writer in writers:
            _answer_of(writer)
        return writers

    def close(self) -> None:
        self._writers.close()


def _answer_of(writer: "subprocess.Popen[str]") -> Any:
    line = writer.stdout.readline() if writer.stdout else ""
    if not line:
        raise RuntimeError("a writer has ended: see its error above")
    return json.loads(line)


def save(
    writers: Sequence["subprocess.Popen[str]"], prompts: int, records: int, period: float = 0
) -> tuple[float, int]:
    """Each store saves so many new prompts of so many records, at most one in a period. Returns the
    seconds until all are on the mount, and how many records they have dropped since they opened."""
    started = time.perf_counter()
    for writer in writers:
        print(json.dumps([prompts, records, period]), file=writer.stdin, flush=True)
    dropped = sum(map(_answer_of, writers))
    return time.perf_counter() - started, dropped


def _finish(task: Task) -> None:
    """What fails is counted as dropped."""
    with suppress(StoreError):
        task.finish()


def _save(stores: Sequence[Store], prompts: int, records: int, period: float) -> None:
    layout, page = Layout([[_BLOCK_BYTES]]), np.zeros(_BLOCK_BYTES, np.uint8)
    memory = Memory(np.full(records, page.ctypes.data, np.uint64))
    started, tasks = time.monotonic(), []
    for turn in range(prompts * len(stores)):
        time.sleep(max(0, started + turn * period / len(stores) - time.monotonic()))
        blocks = Blocks(os.urandom(16 * records))
        tasks.append(stores[turn % len(stores)].dump(layout, blocks, memory))
    for task in tasks:
        _finish(task)
    for store in stores:
        _finish(store.flush())


def _serve(configs: Sequence[dict[str, str]]) -> None:
    with ExitStack() as stack:
        stores = [stack.enter_context(closing(Store(config.items()))) for config in configs]
        print(0, flush=True)
        for line in sys.stdin:
            _save(stores, *json.loads(line))
            print(sum(store.stats().dropped_records for store in stores), flush=True)


if __name__ == "__main__":
    _serve(json.loads(sys.argv[1]))
