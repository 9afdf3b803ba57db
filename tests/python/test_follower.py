"""Two hosts, each with its own pool, disk and answers, that share one directory."""

import signal
import subprocess
import sys
import time
from contextlib import closing, contextmanager

import pytest

from harness.workspace import temporary_workspace
from tests.python.test_cli_store import Rig
from tests.python.test_purge import SECRET, holders
from tests.python.test_tenants import ACME, OTHER, PLAIN, _own_home, purge, save, tiers_of  # noqa: F401
from ucm._ids import layer_tenant_tag
from ucm._inspection import follower
from ucm._inspection.erasure_logs import FileLog
from ucm.serving import AnswerCache


def until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.fixture
def hosts(workspace):
    shared = {
        "store_pipeline": "Cache|Posix|NFS",
        "nfs_storage_backends": str(workspace.root / "shared"),
    }
    with temporary_workspace() as other:
        yield Rig(workspace, **shared, **PLAIN), Rig(other, **shared, **PLAIN)


def follower_of(rig):
    return follower.Follower(rig.settings, rig.workspace.root / "answers.sqlite3")


@contextmanager
def following(rig):
    with closing(follower_of(rig)) as made:
        made.start()
        yield


def has_followed(here, there):
    logs = (here.workspace.root / "shared", there.workspace.disk)
    shared, own = (FileLog(each / "ucm-v1/tenants.erased").read() for each in logs)
    return shared == own and not holders(there.workspace)


def test_a_running_host_follows_and_keeps_what_the_tenant_saves_afterwards(hosts):
    here, there = hosts
    with following(there), there.open():
        erased, kept = save(there, ACME, 3), save(there, OTHER)
        there.store.remove(*save(there, ACME)).finish()  # its bytes stay in the pool
        assert purge(here).code == 0
        until(lambda: has_followed(here, there))
        assert (tiers_of(there, erased), tiers_of(there, kept)) == ([-1] * 3, [0])
        assert not holders(here.workspace)
        later = save(there, ACME)
        follower_of(there).close()  # as at a restart
        assert tiers_of(there, later) == [0]


def test_a_host_that_was_down_follows_at_its_start_and_only_once(hosts):
    here, there = hosts
    tag, file = layer_tenant_tag("acme"), there.workspace.root / "answers.sqlite3"
    with there.open(), AnswerCache(file) as cache:
        save(there, tag, content=SECRET)
        cache.put("asked", SECRET.decode() * 500, tenant="acme")
        cache.put("asked", "kept", tenant="other")
    assert purge(here, "--tenant", "acme").code == 0
    assert len(holders(there.workspace)) == 2
    with following(there):
        until(
            lambda: (
                has_followed(here, there) and FileLog(file.with_suffix(".sqlite3.erased")).read()
            )
        )
    with there.open(), AnswerCache(file) as cache:
        later = save(there, tag)
        cache.put("asked", "anew", tenant="acme")
        with closing(follower_of(there)) as again:
            assert again._erase(again._due) == []
        assert tiers_of(there, later) == [0]
        assert [cache.get("asked", tenant=each).answer for each in ("acme", "other")] == [
            "anew",
            "kept",
        ]


def save_and_be_killed(rig):
    program = f"""
import os, numpy
from ucm._core import *
store, page = Store({[*rig.settings]!r}), numpy.frombuffer({SECRET!r} * 4096, numpy.uint8)
memory = Memory(numpy.full(100, page.ctypes.data, numpy.uint64))
store.dump(Layout([[page.size]]), Blocks(os.urandom(1600), tenant={ACME!r}), memory).finish()
os.kill(os.getpid(), 9)
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == -signal.SIGKILL


def test_a_killed_hosts_dirty_records_never_reach_the_shared_tier(hosts):
    here, there = hosts
    shared = here.workspace.root / "shared"
    for saved in range(100, 1100, 100):  # on a busy machine, writeback can finish before the kill
        save_and_be_killed(there)
        if sum(not file.suffix for file in shared.glob("ucm-v1/???/*")) < saved:
            break
    outcome = purge(here, "--cache-salt", "the-salt-of-acme", "--json")
    assert outcome.tiers["NFS"]["records"] < saved
    with closing(follower_of(there)), there.open():
        there.store.flush().finish()
        assert not holders(here.workspace)


def test_what_a_step_under_way_saves_late_leaves_the_shared_tier_too(hosts, monkeypatch):
    monkeypatch.setattr(follower, "AGAIN_SECONDS", 4)
    here, there = hosts
    with following(there), there.open():
        arrived = time.time_ns()
        assert purge(here).code == 0
        until(lambda: has_followed(here, there))
        save(there, ACME, used_at_ns=arrived)
        kept = save(there, ACME, content=b"n")
        until(lambda: not holders(here.workspace) and not holders(there.workspace))
        assert tiers_of(there, kept) == [0]


def test_a_host_whose_clock_is_ahead_follows_too(hosts):
    here, there = hosts
    with following(there), there.open():
        erased = save(there, ACME)
        FileLog(here.workspace.root / "shared/ucm-v1/tenants.erased").add({ACME: 10**9})
        until(lambda: tiers_of(there, erased) == [-1])


@pytest.mark.parametrize("content", [b"", b"[1]", b'{"00": 1, "%s": "x"}' % ACME.hex().encode()])
def test_a_damaged_log_erases_nothing_and_is_replaced(hosts, content):
    here, there = hosts
    with there.open():
        saved = save(there, ACME)
        (here.workspace.root / "shared/ucm-v1/tenants.erased").write_bytes(content)
        with following(there):
            assert tiers_of(there, saved) == [0]
            assert purge(here).code == 0
            until(lambda: has_followed(here, there))
