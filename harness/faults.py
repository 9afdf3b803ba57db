"""Faults of the file system under a running server, made by fault_shim.c."""

import ctypes
import enum
import errno
import mmap
import os
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from harness.workspace import Workspace

_PATH_MAX = 4096


class Call(enum.IntEnum):
    LOOK_UP = 0
    OPEN = 1
    READ = 2
    WRITE = 3
    CHANGE = 4  # of names, sizes and times, and opening to write
    GO_DIRECT = 5
    RESERVE_MEMORY = 6  # for a pool; the others are calls on the disk


@dataclass(frozen=True)
class Fault:
    calls: tuple[Call, ...]
    error: int = 0
    delay_ms: int = 0
    hangs: bool = False


_ON_THE_DISK = (Call.LOOK_UP, Call.OPEN, Call.READ, Call.WRITE, Call.CHANGE)

FULL_DISK = Fault((Call.WRITE,), errno.ENOSPC)
READ_ONLY = Fault((Call.WRITE, Call.CHANGE), errno.EROFS)
READ_ERRORS = Fault((Call.READ,), errno.EIO)
IO_ERRORS = Fault(_ON_THE_DISK, errno.EIO)
NO_DIRECT_IO = Fault((Call.GO_DIRECT,), errno.EINVAL)
NO_FALLOCATE = Fault((Call.RESERVE_MEMORY,), errno.EOPNOTSUPP)
SLOW_DISK = Fault(_ON_THE_DISK, delay_ms=5)
HUNG_OPENS = Fault((Call.OPEN,), hangs=True)
HUNG_READS = Fault((Call.READ,), hangs=True)
HUNG_WRITES = Fault((Call.WRITE,), hangs=True)
HUNG_MOUNT = Fault(_ON_THE_DISK, hangs=True)


class _Rule(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_int32) for name in ("error", "delay_ms", "hangs", "affected", "hanging")
    )


class _Controls(ctypes.Structure):
    _fields_ = (
        ("disk", ctypes.c_char * _PATH_MAX),
        ("pools", ctypes.c_char * _PATH_MAX),
        ("free_shared_memory", ctypes.c_int64),
        ("read_bytes_per_second", ctypes.c_int64),
        ("reading_until_ns", ctypes.c_int64),
        ("rules", _Rule * len(Call)),
    )


class Faults:
    """Reaches the processes that start with `environment`, and only the workspace's store."""

    def __init__(self, workspace: Workspace) -> None:
        shim, controls = workspace.root / "fault_shim.so", workspace.root / "fault_controls"
        source = Path(__file__).with_name("fault_shim.c")
        flags = ["-std=c11", "-D_GNU_SOURCE", "-U_FORTIFY_SOURCE", "-O2", "-shared", "-fPIC"]
        subprocess.run(["cc", *flags, source, "-o", shim, "-ldl"], check=True)
        with controls.open("w+b") as file:
            file.truncate(ctypes.sizeof(_Controls))
            self._controls = _Controls.from_buffer(mmap.mmap(file.fileno(), 0))
        self._controls.disk = bytes(workspace.disk.resolve())
        self._controls.pools = bytes(workspace.pools.resolve())
        self.environment = {
            "LD_PRELOAD": f"{shim} {os.environ.get('LD_PRELOAD', '')}".strip().replace(" ", ":"),
            "UCM_FAULT_CONTROLS": str(controls),
        }

    @contextmanager
    def during(self, fault: Fault) -> Iterator[None]:
        """Calls that hang go on when it ends. Faults that overlap must be on different calls."""
        self._apply(fault)
        try:
            yield
        finally:
            self._apply(Fault(fault.calls))

    def report_free_shared_memory(self, size: int) -> None:
        self._controls.free_shared_memory = size

    def throttle_reads(self, bytes_per_second: int) -> None:
        """For all processes together. 0 lifts the limit."""
        self._controls.read_bytes_per_second = bytes_per_second

    def seconds_since_a_throttled_read(self) -> float:
        return float(time.monotonic() - self._controls.reading_until_ns / 1e9)

    def affected(self, fault: Fault) -> int:
        """How many of the fault's calls have met any fault so far."""
        return sum(self._controls.rules[call].affected for call in fault.calls)

    def hanging(self) -> int:
        return sum(rule.hanging for rule in self._controls.rules)

    def _apply(self, fault: Fault) -> None:
        for call in fault.calls:
            rule = self._controls.rules[call]
            rule.error, rule.delay_ms, rule.hangs = fault.error, fault.delay_ms, fault.hangs
