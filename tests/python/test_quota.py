"""One tenant's share of Cache and of a directory."""

import os
import random
import signal
import subprocess
import sys

import numpy as np
import pytest

from bench.store import flood
from tests.python.test_cli_store import Rig
from tests.python.test_follower import until
from tests.python.test_tenants import ACME, NOBODY, OTHER, PLAIN, _own_home, save, tiers_of  # noqa: F401
from ucm._cli.trace import Request
from ucm._core import Blocks, Layout, Memory, Store
from ucm._errors import BadInputError

MIB = 1 << 20
PIPELINES = pytest.mark.parametrize("pipeline", ["Cache", "Posix", "Cache|Posix"])


def rig_of(workspace, pipeline, quota="25%"):
    sizes = {"cache_buffer_capacity_gb": "16MiB", "posix_capacity_gb": "16MiB"}
    capped = {} if quota is None else {"tenant_quota": quota}
    return Rig(workspace, store_pipeline=pipeline, **capped, **sizes, **PLAIN)


def shares(rig, tag):
    """In each tier."""
    return [
        sum(each["bytes"] for each in tier["tenants"] if each["tenant"] == tag) / (16 * MIB)
        for tier in rig.ucm("stat", "--json").json["tiers"]
    ]


def send_flood(rig, tag, records=400):
    return [save(rig, tag, 4) for _ in range(records // 4)]


@PIPELINES
def test_a_flood_keeps_its_newest_records_and_pushes_out_no_others(workspace, pipeline):
    rig = rig_of(workspace, pipeline)
    with rig.open():
        kept = [save(rig, OTHER, 30), save(rig, NOBODY, 80)]
        sent = send_flood(rig, ACME)
        until(lambda: all(0.15 < share <= 0.275 for share in shares(rig, ACME.hex())))
        assert [set(tiers_of(rig, each)) for each in (*kept, sent[-1], sent[0])] == [{0}] * 3 + [
            {-1}
        ]
        if pipeline == "Cache|Posix":
            assert shares(rig, "none") == [80 * (68 << 10) / (16 * MIB)] * 2


@pytest.mark.parametrize(("tag", "quota"), [(NOBODY, 0.25), (ACME, None), (ACME, "100%")])
def test_nothing_is_capped_without_a_tenant_or_without_a_quota(workspace, tag, quota):
    rig = rig_of(workspace, "Cache|Posix", quota)
    with rig.open():
        send_flood(rig, tag)
        assert min(shares(rig, tag.hex() if any(tag) else "none")) > 0.7


def test_loads_from_below_keep_to_it_too(workspace):
    rig = rig_of(workspace, "Posix", None)
    with rig.open():
        layout, blocks = save(rig, ACME, 150)
    settings = {"cache_buffer_capacity_gb": "16MiB", "posix_capacity_gb": "1GiB"}
    rig, page = Rig(workspace, tenant_quota=0.25, **settings), np.zeros(1 << 16, np.uint8)
    with rig.open():
        rig.store.load(layout, blocks, Memory(np.full(150, page.ctypes.data, np.uint64))).finish()
        assert 0.15 < shares(rig, ACME.hex())[0] <= 0.25


def test_a_tenant_whose_quota_is_all_pinned_is_declined_but_may_offload(workspace):
    rig = rig_of(workspace, "Cache")
    with rig.open():
        pin = rig.store.pin(*save(rig, ACME, 3, size=MIB + MIB // 8))
        pin.finish()
        assert tiers_of(rig, save(rig, ACME, size=MIB)) == [-1]
        page = np.zeros(MIB, np.uint8)
        blocks, memory = Blocks(os.urandom(16), tenant=ACME), Memory(np.uint64([page.ctypes.data]))
        rig.store.offload(Layout([[MIB]]), blocks, memory).finish()


def test_the_records_of_a_killed_server_still_count(workspace):
    rig = rig_of(workspace, "Cache")
    program = f"""
import os, numpy
from ucm._core import *
store, page = Store({[*rig.settings]!r}), numpy.zeros(1 << 16, numpy.uint8)
memory = Memory(numpy.full(40, page.ctypes.data, numpy.uint64))
store.dump(Layout([[page.size]]), Blocks(os.urandom(640), tenant={ACME!r}), memory).finish()
os.kill(os.getpid(), 9)
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == -signal.SIGKILL
    with rig.open():
        send_flood(rig, ACME, 40)
        assert 0.15 < shares(rig, ACME.hex())[0] <= 0.25


def test_a_directory_that_others_filled_is_brought_to_it_at_the_start(workspace):
    rig = rig_of(workspace, "Posix", None)
    with rig.open():
        send_flood(rig, ACME, 150)
    with (rig := rig_of(workspace, "Posix")).open():
        until(lambda: 0.15 < shares(rig, ACME.hex())[0] <= 0.25)


@pytest.mark.parametrize("quota", [0, 25, "101%", -0.5, "a quarter", "1GiB"])
def test_what_is_no_share_is_refused(workspace, quota):
    with pytest.raises(BadInputError, match=r"tenant_quota.*such as 0\.25 or 25%"):
        Store(rig_of(workspace, "Cache", quota).settings)


def chats():
    """Sixty at a time, each of which grows by a block a turn."""
    chance, blocks = random.Random(1), iter(range(10**6))
    sessions, requests = [[] for _ in range(60)], []
    for number in range(600):
        session = chance.choice(sessions)
        if len(session) == 8:
            session.clear()
        session.append(next(blocks))
        requests.append(Request(list(session), 100 * number))
    return requests


@pytest.mark.parametrize("in_directory", [False, True])
def test_a_flood_leaves_the_others_hits_within_two_points(in_directory, monkeypatch):
    monkeypatch.setattr(flood, "FLOOD", 6)
    requests = flood.among_tenants(chats(), flood.TENANTS)
    calm, flooded, unprotected = (
        flood.percent_of_hits(requests, 700, quota, floods=floods, in_directory=in_directory)
        for quota, floods in ((flood.QUOTA, False), (flood.QUOTA, True), (1, True))
    )
    assert unprotected + 5 < calm - 2 < flooded
