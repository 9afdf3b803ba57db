"""The soak's faults, which come and go one at a time."""

import contextlib
import random
import threading
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from harness import damage, faults
from harness.workspace import Workspace

DEADLINE_SECONDS = 2
_DAMAGED_SHARE = 0.15

_CALL_FAULTS = {
    "full disk": faults.FULL_DISK,
    "read-only": faults.READ_ONLY,
    "read errors": faults.READ_ERRORS,
    "I/O errors": faults.IO_ERRORS,
    "no direct I/O": faults.NO_DIRECT_IO,
    "slow disk": faults.SLOW_DISK,
    "hung reads": faults.HUNG_READS,
    "hung writes": faults.HUNG_WRITES,
    "hung mount": faults.HUNG_MOUNT,
}
_FILE_FAULTS: dict[str, Callable[[Path, Path, float], None]] = {
    "flipped": lambda record, _, place: damage.flip(record, place),
    "truncated": lambda record, _, place: damage.truncate(record, place),
    "swapped": lambda record, other, _: damage.swap(record, other),
    "deleted": lambda record, *_: record.unlink(),
}


class FaultInjector:
    def __init__(self, workspace: Workspace, shim: faults.Faults, seed: int) -> None:
        self.episodes: Counter[str] = Counter()
        self.affected: Counter[str] = Counter()  # calls or files
        self._workspace = workspace
        self._shim = shim
        self._random = random.Random(seed)
        self._pending: list[str] = []

    def run(self, stop: threading.Event) -> None:
        while not stop.wait(self._random.uniform(1, 4)):
            if not self._pending:
                self._pending = [*_CALL_FAULTS, *_FILE_FAULTS]
                self._random.shuffle(self._pending)
            kind = self._pending.pop()
            self.episodes[kind] += 1
            if kind in _FILE_FAULTS:
                self._damage_files(kind, random.Random(self._random.random()))
            else:
                self._fail_calls(kind, stop)

    def _fail_calls(self, kind: str, stop: threading.Event) -> None:
        fault = _CALL_FAULTS[kind]
        before = self._shim.affected(fault)
        with self._shim.during(fault):
            stop.wait(self._random.uniform(0.5, 3) * DEADLINE_SECONDS)
        self.affected[kind] += self._shim.affected(fault) - before

    def _damage_files(self, kind: str, rng: random.Random) -> None:
        records = self._workspace.records()
        rng.shuffle(records)
        count = int(len(records) * _DAMAGED_SHARE)
        for record, other in zip(records[:count], reversed(records), strict=False):
            with contextlib.suppress(FileNotFoundError):  # evicted meanwhile
                _FILE_FAULTS[kind](record, other, rng.random())
                self.affected[kind] += 1


def spoil_cache(workspace: Workspace, stop: threading.Event) -> None:
    """The control: makes KV wrong in Cache's memory, where no checksum looks."""
    (pool,) = workspace.pools.iterdir()
    size = pool.stat().st_size
    with pool.open("r+b", buffering=0) as file:
        while not stop.wait(1):
            # 512 bytes are one token's key and value in one head. The index is at the pool's start.
            for offset in range(size // 2, size - 512, 1 << 16):
                file.seek(offset - offset % 4096 + 2048)
                file.write(bytes(512))
