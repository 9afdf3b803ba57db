"""The runner of `make gpu-check`, with small programs as its parts."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from bench.common.results import ROOT
from bench.gpu.report import Report
from bench.gpu.runner import Part, run
from bench.gpu.setups import FULL_TOKENS, LLAMA_8B

HANG = "import time; time.sleep(600)"


@pytest.fixture
def report(tmp_path):
    return Report(tmp_path / "results")


def part(name, program, seconds=60, **more):
    def command(workspace):
        return [sys.executable, "-c", program, str(workspace.pools)]

    return Part(name, seconds, command, **more)


def outcomes(results):
    return dict(re.findall(r"(?s)## (\S+).*?\*\*(.*?)\*\*", results.read_text()))


def test_a_failure_a_crash_and_a_hang_each_cost_only_their_part(report):
    parts = [
        part("fails", "print('ValueError: the cause'); raise OSError('its effect')"),
        part("crashes", "import os; os.kill(os.getpid(), 9)"),
        part("hangs", HANG, seconds=2),
        part("lacks", HANG, obstacle="it needs a hammer"),
        part("works", "print('first'); print('3 passed')", is_tool=True),
    ]
    assert run(parts, report, 60) == ["fails", "crashes", "hangs"]
    assert outcomes(report.results.path) == {
        "fails": "failed",
        "crashes": "crashed (Killed)",
        "hangs": "timed out",
        "lacks": "not run",
        "works": "ran",
    }
    for words in ("ValueError: the cause", "OSError: its effect", "a hammer", "- 3 passed"):
        assert words in report.results.path.read_text()
    assert "most recent call first" in report.log.path.read_text()  # where it hung


def test_the_overall_deadline_cuts_a_part_short_and_leaves_out_the_rest(report):
    assert run([part("long", HANG, seconds=600), part("late", "")], report, 0.5) == ["long", "late"]
    assert outcomes(report.results.path) == {"long": "timed out", "late": "not run"}


def test_a_part_gets_the_time_that_later_parts_cannot_use(report):
    parts = [part("slow", "import time; time.sleep(0.2)", seconds=0.01), part("last", "", 10)]
    assert run(parts, report, 60) == []


def test_results_are_on_disk_before_the_next_part_starts(report, tmp_path):
    copy = f"import shutil; shutil.copy('{report.results.path}', '{tmp_path}/seen')"
    run([part("first", ""), part("second", copy)], report, 60)
    assert outcomes(tmp_path / "seen") == {"first": "ran"}


def test_a_part_that_dies_leaves_no_process_and_no_pool(report, tmp_path):
    lock = tmp_path / "lock"
    program = f"""
import fcntl, os, sys, time
fcntl.flock(held := open('{lock}', 'w'), fcntl.LOCK_EX)
open(sys.argv[1] + '/pool', 'w').close()
print(sys.argv[1])
os.fork() or time.sleep(600)
os._exit(1)
"""
    assert run([part("dies", program)], report, 60) == ["dies"]
    assert not Path(report.log.path.read_text().split()[-1]).exists()
    take = f"import fcntl; fcntl.flock(open('{lock}'), fcntl.LOCK_EX)"  # which its child held
    subprocess.run([sys.executable, "-c", take], check=True, timeout=20)


@pytest.mark.parametrize(("mib", "tokens"), [(65536, 16384), (3072, 7168), (512, 1024), (48, 0)])
def test_prompts_shrink_to_the_room_in_shared_memory(mib, tokens):
    assert LLAMA_8B.tokens_that_fit(mib << 20, FULL_TOKENS) == tokens


def test_chosen_parts_run_with_no_program_on_the_path(tmp_path):
    def check(*parts):
        command = [sys.executable, "-m", "bench.gpu.main", "--device=cpu", f"--results={tmp_path}"]
        environment = os.environ | {"PATH": str(tmp_path)}
        return subprocess.run(
            [*command, *parts], cwd=ROOT, env=environment, capture_output=True, text=True
        )

    assert "there is no part copy. The parts are: connector ucm" in check("copy").stderr
    done = check("driver-abi", "copies")
    assert done.returncode == 0, done.stdout
    (results,) = tmp_path.glob("*/results.md")
    assert list(outcomes(results).items()) == [("copies", "ran"), ("driver-abi", "not run")]
    assert "speed over one pinned copy" in results.read_text()
    assert "nvcc is not on the PATH" in results.read_text()
