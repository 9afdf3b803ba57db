"""`ucm free`, on the pools of killed processes."""

import os
import signal
import subprocess
import sys

import pytest

from harness.faults import FULL_DISK, HUNG_WRITES, Faults
from tests.python.test_cli_store import LLAMA, Rig
from ucm._core import Store

RECORDS = 3


@pytest.fixture(autouse=True)
def _own_home(workspace, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(workspace.root / "home"))


@pytest.fixture
def faults(workspace):
    return Faults(workspace)


def be_killed_before_writing_back(rig, faults):
    program = f"""
import os, numpy
from ucm._core import *
store, page = Store({[*rig.settings]!r}), numpy.full(8192, 7, numpy.uint8)
print(flush=True), input()
for _ in range({RECORDS}):
    blocks = Blocks(os.urandom(16), namespace={LLAMA!r})
    store.dump(Layout([[8192]]), blocks, Memory(numpy.uint64([page.ctypes.data]))).finish()
os.kill(os.getpid(), 9)
"""
    command, environment = [sys.executable, "-c", program], os.environ | faults.environment
    with subprocess.Popen(command, stdin=-1, stdout=-1, env=environment) as server:
        server.stdout.readline()
        with faults.during(HUNG_WRITES):
            server.communicate(b"\n")
    assert server.returncode == -signal.SIGKILL
    assert not rig.workspace.records()
    (pool,) = rig.workspace.pools.iterdir()
    return pool


def test_the_pool_goes_and_the_disk_stays(workspace):
    rig = Rig(workspace)
    pool, records = rig.be_killed_after_saving(), workspace.records()
    size = pool.stat().st_blocks * 512
    freed = rig.ucm("free", "--json")
    assert (freed.code, freed.json["pools"]) == (
        0,
        [{"location": str(pool), "freed_bytes": size, "written_back": 0, "problem": None}],
    )
    assert (pool.exists(), workspace.records(), len(records)) == (False, records, 3)
    again = rig.ucm("free")
    assert (again.code, again.out) == (0, "This store has no pool in shared memory\n")


@pytest.mark.parametrize("flags", [(), ("--discard",)])
def test_a_running_servers_pool_stays(workspace, flags):
    rig = Rig(workspace)
    with rig.open():
        blocks, refused = rig.save(LLAMA, 2), rig.ucm("free", *flags)
        assert (refused.code, rig.hits(blocks), len([*workspace.pools.iterdir()])) == (1, 2, 1)
        assert "NOT freed" in refused.out
        assert "stop the servers" in refused.out


def test_records_that_only_the_pool_has_reach_the_disk_first(workspace, faults):
    rig = Rig(workspace)
    pool = be_killed_before_writing_back(rig, faults)
    command = [sys.executable, "-m", "ucm", "free", "--config", rig.file]
    with faults.during(FULL_DISK):
        refused = subprocess.run(command, env=os.environ | faults.environment, stdout=-1, text=True)
    assert (refused.returncode, pool.exists()) == (1, True)
    assert "3 of its records are not in Posix" in refused.stdout

    freed = rig.ucm("free")
    assert (freed.code, pool.exists()) == (0, False)
    assert "Wrote 3 records to the lower tiers" in freed.out
    assert rig.held()["Posix"] == {LLAMA: RECORDS}
    assert rig.ucm("verify").code == 0


@pytest.mark.parametrize("kind", ["another config's", "another version's", "no lower tier"])
def test_records_are_lost_only_with_discard(workspace, faults, kind):
    if kind == "no lower tier":
        rig = Rig(workspace, store_pipeline="Cache")
        pool = rig.be_killed_after_saving()
    else:
        pool = be_killed_before_writing_back(Rig(workspace), faults)
        rig = Rig(workspace, unique_id="other")
    if kind == "another version's":
        pool = pool.rename(pool.with_name(pool.name.replace("-v", "-v9")))
    refused = rig.ucm("free")
    assert (refused.code, pool.exists()) == (1, True)
    assert "--discard" in refused.out
    assert (rig.ucm("free", "--discard").code, pool.exists()) == (0, False)


def test_a_start_that_reclaims_unwritten_records_warns(workspace, faults, capfd):
    pool = be_killed_before_writing_back(Rig(workspace), faults)
    os.utime(pool, (0, 0))
    Store(Rig(workspace, unique_id="other").settings).close()
    assert not pool.exists()
    assert "with 3 records that had not reached its lower tiers" in capfd.readouterr().err
