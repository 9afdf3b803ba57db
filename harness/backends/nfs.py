"""Two hosts' mounts of one directory. They are FUSE: caching_mount.c says what they model."""

import os
import shutil
import signal
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

from harness.backends.base import Files, Served, require_loopback_only


def build(source: str, output: Path, *flags: str) -> Path:
    """Compiles one of the harness's C files."""
    path = Path(__file__).parents[1] / source
    subprocess.run(["cc", "-std=c11", "-D_GNU_SOURCE", path, "-o", output, *flags], check=True)
    return output


class Nfs(Files, Served):
    """`root` is the server's own view."""

    tier = "NFS"
    caching: ClassVar[str] = "nfs"

    def __init__(self, root: Path) -> None:
        require_loopback_only()  # for its mount namespace
        super().__init__(root / "export")
        self.place = root
        self.mounts = [root / "mount0", root / "mount1"]
        for directory in (self.root, *self.mounts):
            directory.mkdir()
        self._program = build("caching_mount.c", root / "caching_mount", "-lfuse3")
        self._daemons: list[subprocess.Popen[bytes]] = []
        self._mounted: list[Path] = []
        self.restart()

    def settings(self, host: int = 0) -> dict[str, Any]:
        return {f"{self.tier.lower()}_storage_backends": str(self.mounts[host])}

    def clear(self) -> None:
        """Of the ledger too, and its budget."""
        for store in self.root.glob("ucm-*"):
            shutil.rmtree(store)

    @contextmanager
    def switch(self, name: str) -> Iterator[None]:
        """One of caching_mount.c's switches."""
        (self.place / name).touch()
        try:
            yield
        finally:
            (self.place / name).unlink()

    @contextmanager
    def paused(self) -> Iterator[None]:
        try:
            for daemon in self._daemons:
                daemon.send_signal(signal.SIGSTOP)
                os.waitid(os.P_PID, daemon.pid, os.WSTOPPED)
            yield
        finally:
            for daemon in self._daemons:
                daemon.send_signal(signal.SIGCONT)

    def kill(self) -> None:
        while self._daemons:
            with self._daemons.pop() as daemon:
                daemon.kill()

    def restart(self) -> None:
        for mount in self.mounts:
            command = [self._program, Path(self.caching), self.root, mount, self.place]
            daemon = subprocess.Popen(command, stdout=subprocess.PIPE)
            self._daemons.append(daemon)
            if not (daemon.stdout and daemon.stdout.readline()):
                raise RuntimeError(f"cannot mount {mount}: the tests of shared mounts need FUSE")
            self._mounted.append(mount)

    def close(self) -> None:
        self.kill()
        while self._mounted:
            subprocess.run(
                ["umount", "--lazy", "--no-canonicalize", self._mounted.pop()], check=True
            )


class PosixOnFuse(Nfs):
    """Plain Posix, which has to find out for itself that the mount is shared."""

    tier = "Posix"
    caching = "fuse"

    def settings(self, host: int = 0) -> dict[str, Any]:
        return {"storage_backends": str(self.mounts[host])}
