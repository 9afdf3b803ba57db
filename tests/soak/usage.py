"""What the soak's server takes of the disk, and of memory, descriptors and threads."""

import contextlib
import threading
from dataclasses import dataclass
from pathlib import Path

from harness.server import Server
from harness.workspace import Workspace

MIB = 1 << 20


@dataclass(frozen=True)
class Usage:
    private_bytes: int
    descriptors: int
    threads: int

    def has_grown_from(self, early: "Usage") -> bool:
        """The margins are for allocators, closing connections and threads that start on demand."""
        return (
            self.private_bytes > early.private_bytes + 32 * MIB
            or self.descriptors > early.descriptors + 2
            or self.threads > early.threads + 2
        )


def usage_by_process(server: Server) -> dict[str, Usage]:
    usage = {}
    for name, process in server.processes().items():
        lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
        fields = dict(line.split(":", 1) for line in lines)
        private = sum(int(fields[key].split()[0]) << 10 for key in ("RssAnon", "VmSwap"))
        usage[name] = Usage(private, process.num_fds(), process.num_threads())
    return usage


class DiskMonitor:
    def __init__(self, workspace: Workspace) -> None:
        self.peak_bytes = 0
        self.records_added = 0
        self.records_removed = 0
        self._workspace = workspace
        self._records: set[Path] = set()

    def run(self, stop: threading.Event) -> None:
        while not stop.wait(1):
            # Sized only after the listing, so that no file counts beside the one that replaced it.
            files, used = self._workspace.files(), 0
            for file in files:
                with contextlib.suppress(FileNotFoundError):
                    used += file.stat().st_size
            self.peak_bytes = max(self.peak_bytes, used)
            records = {file for file in files if not file.suffix}
            self.records_added += len(records - self._records)
            self.records_removed += len(self._records - records)
            self._records = records
