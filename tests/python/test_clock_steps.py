"""Eviction after the wall clock steps back. Each case is a process with a clock of its own."""

import json
import os
import subprocess
import sys

import pytest

from harness.backends.nfs import build

HOUR = 3600
START = """
import json, os, sys, time
import numpy as np
from ucm._core import Blocks, Layout, Memory, Store

store, layout = Store(json.loads(sys.argv[1]).items()), Layout([[1 << 16]])
page = np.ones(1 << 16, np.uint8)

def set_lead(seconds):
    os.environ["UCM_CLOCK_LEAD"] = str(seconds)

def save(chains, used_at_ns=0):
    made = [Blocks(os.urandom(16 * 10), used_at_ns=used_at_ns) for _ in range(chains)]
    for chain in made:
        store.dump(layout, chain, Memory(np.full(10, page.ctypes.data, np.uint64))).finish()
        store.flush().finish()
    return made

def hits(chains):
    return sum(int((store.lookup(layout, chain).results() >= 0).sum()) for chain in chains)
"""


@pytest.fixture(scope="module")
def clock_shim(tmp_path_factory):
    return build("clock_shim.c", tmp_path_factory.mktemp("clock") / "shim.so", "-shared", "-fPIC")


@pytest.fixture(params=["Cache", "Posix"])
def run(request, workspace, clock_shim):
    """In a tier that holds five chains."""
    config = workspace.store_config(
        store_pipeline=request.param, cache_buffer_capacity_gb="4MiB", posix_capacity_gb="4MiB"
    )

    def output_of(program):
        command = [sys.executable, "-c", START + program, json.dumps(config)]
        environment = os.environ | {"LD_PRELOAD": str(clock_shim)}
        return int(subprocess.check_output(command, env=environment))

    return output_of


@pytest.mark.parametrize("lead", [60, 8 * HOUR, 9000 * HOUR])
def test_new_records_outlive_those_from_before_the_clock_stepped_back(run, lead):
    program = f"""
set_lead({lead}); save(5); began = time.time_ns()
set_lead(0); save(6, used_at_ns=began)  # requests that were under way
print(hits(save(8)[-3:]))
"""
    assert run(program) == 30


def test_so_they_do_after_a_restart(run):
    run(f"set_lead({HOUR}); print(len(save(5)), flush=True); os._exit(0)")
    assert run("print(hits(save(8)[-3:]))") == 30
