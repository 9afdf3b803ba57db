"""The environments of scripts/make-peers, and objects that live in a process of one."""

import importlib
import os
import socket
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from bench.common.results import ROOT

OURS = Path(sys.prefix)
PEERS = ROOT / ".venv/peers"
UPSTREAM = ROOT / ".venv/peers-upstream"
NEWEST_VLLM = ROOT / ".venv/vllm/0.36.0"  # of scripts/make-vllm-environment
SGLANG = ROOT / ".venv/sglang"

NO_TELEMETRY = {"DO_NOT_TRACK": "1", "LMCACHE_TRACK_USAGE": "false", "VLLM_NO_USAGE_STATS": "1"}
_TIMEOUT_SECONDS = 180
_QUIET = {"UC_LOGGER_LEVEL": "warning", "UCM_LOG_TO_FILE": "0"}


def program(environment: Path, name: str = "python") -> Path:
    path = environment / "bin" / name
    if not path.exists():
        raise SystemExit(f"{path} is missing: `make bench` installs the peers")
    return path


class RemoteError(RuntimeError):
    pass


class Remote:
    """An instance of `kind`, in a process of its own."""

    def __init__(self, environment: Path, kind: type, files: Sequence[int] = ()) -> None:
        self._name = kind.__name__
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        ours, theirs = socket.socketpair()
        arguments = [kind.__module__, kind.__name__, str(theirs.fileno())]
        with theirs:
            self._process = subprocess.Popen(
                [program(environment), "-m", __name__, *arguments],
                cwd=ROOT,
                env={**os.environ, **NO_TELEMETRY, **_QUIET, **_own_path(environment)},
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno(), *files],
            )
        self._connection = Connection(ours.detach())

    def close(self) -> None:
        self._connection.close()
        self._process.kill()
        self._process.wait()
        self._log.close()

    def call(self, method: str, *arguments: Any) -> Any:
        try:
            self._connection.send((method, arguments))
            answered = self._connection.poll(_TIMEOUT_SECONDS)
            failure, result = self._connection.recv() if answered else ("it hangs", "")
        except (EOFError, OSError):
            failure, result = "its process ended", ""
        if failure:
            self._log.seek(0)
            error = RemoteError(f"{self._name}.{method}: {failure}")
            error.add_note(result + self._log.read()[-3000:].decode(errors="replace"))
            raise error
        return result


def _own_path(environment: Path) -> dict[str, str]:
    """Our package must not hide upstream's, which has the same name."""
    return {} if environment == OURS else {"PYTHONPATH": ""}


def _serve(module: str, kind: str, descriptor: str) -> None:
    instance = getattr(importlib.import_module(module), kind)()
    connection = Connection(int(descriptor))
    while True:
        try:
            method, arguments = connection.recv()
        except EOFError:
            return
        try:
            connection.send(("", getattr(instance, method)(*arguments)))
        except Exception as error:
            connection.send((str(error) or repr(error), traceback.format_exc()))


if __name__ == "__main__":
    _serve(*sys.argv[1:])
