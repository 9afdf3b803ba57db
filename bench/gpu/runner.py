"""Runs parts in turn, so that one that fails, hangs or faults the device costs only itself."""

import contextlib
import os
import re
import signal
import subprocess
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from bench.common.results import ROOT
from bench.gpu.report import Report
from harness.workspace import Workspace, temporary_workspace

_STACKS_SECONDS = 1
_EXIT_SECONDS = 5
_ENVIRONMENT = {"PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1"}
_ERROR = re.compile(r"(?m)^(?!.*\bWARNING\b).*?(\b[\w.]*(?:Error|Exception): .*)")


@dataclass(frozen=True)
class Part:
    name: str
    seconds: float  # its deadline, which grows by whatever time the later parts cannot use
    command: Callable[[Workspace], Sequence[str]]
    obstacle: str = ""  # why this machine cannot run it
    is_tool: bool = False  # which writes no results, so its last line stands for them


def _kill(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(ProcessLookupError):
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGABRT)  # each Python prints its threads' stacks
            time.sleep(_STACKS_SECONDS)
        os.killpg(process.pid, signal.SIGKILL)
    with contextlib.suppress(subprocess.TimeoutExpired):  # it may be stuck in the driver
        process.wait(_EXIT_SECONDS)


def _execute(part: Part, seconds: float, report: Report) -> str:
    """Returns how it failed, if it did."""
    with temporary_workspace() as workspace, report.log.path.open("ab") as log:
        process = subprocess.Popen(
            part.command(workspace),
            cwd=ROOT,
            env=os.environ | _ENVIRONMENT,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            process_group=0,
        )
        try:
            status = process.wait(seconds)
        except subprocess.TimeoutExpired:
            return "timed out"
        finally:
            _kill(process)
    if status < 0:
        return f"crashed ({signal.strsignal(-status)})"
    return "failed" if status else ""


def _run_part(part: Part, seconds: float, report: Report) -> bool:
    """A part that this machine cannot run is no failure."""
    if part.obstacle or seconds <= 0:
        report.results.add(f"**not run**: {part.obstacle or 'no time was left'}")
        return bool(part.obstacle)
    report.log.add(f"\n===== {part.name}")
    report.log.news()
    started = time.monotonic()
    failure = _execute(part, seconds, report)
    output = report.log.news()
    if part.is_tool:
        for line in output.strip().splitlines()[-1:]:
            report.results.add(f"- {line.strip('= ')}")
    elif failure:  # vLLM's last error only points to its first
        errors = _ERROR.findall(output)
        for error in dict.fromkeys(errors[:1] + errors[-1:]):
            report.results.add(f"- {error[:400]}")
    report.results.add(f"\n**{failure or 'ran'}** after {time.monotonic() - started:.0f} s")
    return not failure


def run(parts: Sequence[Part], report: Report, seconds: float) -> list[str]:
    """Returns the names of those that failed, or found no time. Killing the last one may take
    a few seconds more than `seconds`."""
    deadline, unfinished = time.monotonic() + seconds, []
    for number, part in enumerate(parts):
        report.results.add(f"\n## {part.name}\n")
        print(report.results.news(), end="", flush=True)
        left = deadline - time.monotonic()
        spare = left - sum(later.seconds for later in parts[number + 1 :] if not later.obstacle)
        if not _run_part(part, min(left, max(part.seconds, spare)), report):
            unfinished.append(part.name)
    print(report.results.news(), end="", flush=True)
    return unfinished
