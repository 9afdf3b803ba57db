"""One tenant's use, and its erasure, on real stores."""

import json
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from tests.python.test_cli_store import LLAMA, Rig
from tests.python.test_purge import SECRET, holders
from ucm._core import Blocks, Layout, Memory
from ucm._ids import engine_salt, tenant_tag
from ucm._inspection import erasure_logs, tenants
from ucm.serving import AnswerCache

SALT = "the-salt-of-acme"
ACME, OTHER, NOBODY = tenant_tag(SALT), tenant_tag("other"), tenant_tag(None)
SIZE = 1 << 16
PLAIN = {"compression": "none"}  # so that a search of the files finds the bytes


@pytest.fixture(autouse=True)
def _own_home(workspace, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(workspace.root / "home"))
    monkeypatch.delenv("UCM_CONFIG_FILE", raising=False)


def save(rig, tag, count=1, content=None, size=SIZE, used_at_ns=0, flushes=True):
    content = content or (SECRET if tag == ACME else b"k")
    layout, page = Layout([[size]]), np.frombuffer(content * (size // len(content)), np.uint8)
    blocks = Blocks(os.urandom(16 * count), 0, used_at_ns, LLAMA, tenant=tag)
    rig.store.dump(layout, blocks, Memory(np.full(count, page.ctypes.data, np.uint64))).finish()
    if flushes:
        rig.store.flush().finish()
    return layout, blocks


def tiers_of(rig, saved):
    return rig.store.lookup(*saved).results().clip(-1).tolist()


def use(rig, *flags, **options):
    tiers = rig.ucm("stat", "--json", *flags, **options).tiers
    return {
        name: {each["tenant"]: each["records"] for each in tier["tenants"]}
        for name, tier in tiers.items()
    }


def purge(rig, *flags, **options):
    return rig.ucm("purge", "--yes", *(flags or ("--cache-salt", SALT)), **options)


def test_stat_shows_the_largest_tenants_and_finds_any_by_its_salt(workspace):
    rig = Rig(workspace)
    with rig.open():
        save(rig, ACME, size=4096)
        save(rig, NOBODY, 2, size=4096)
        for number in range(12):
            save(rig, tenant_tag(f"large {number}"), 2 + number, size=4096)
        rows = [line.split() for line in rig.ucm("stat").out.split("Tenant")[1].splitlines()[1:13]]
        assert [row[1] for row in rows] == [*map(str, range(13, 3, -1)), "6", "2"]
        names = [tenant_tag("large 11").hex()[:8], "others", "none"]
        assert [rows[at][0] for at in (0, 10, 11)] == names
        found = use(rig, "--cache-salt", "-", stdin=f"{SALT}\n".encode())
        assert found == {"Cache": {ACME.hex(): 1}, "Posix": {ACME.hex(): 1}}


@pytest.mark.parametrize("pipeline", ["Cache|Posix", "Cache", "Posix"])
def test_one_tenant_leaves_no_byte_and_the_others_still_hit(workspace, pipeline):
    rig = Rig(workspace, store_pipeline=pipeline, cache_buffer_capacity_gb="2MiB", **PLAIN)
    with rig.open():
        for _ in range(4):  # the first are evicted from Cache
            erased = save(rig, ACME, 10)
        kept = [save(rig, tag, 5, size=4096) for tag in (OTHER, NOBODY)]
        if "Posix" in pipeline:
            record = next(workspace.disk.glob("ucm-v1/???/*"))
            record.with_name(f"{record.name}.{'0' * 16}.tmp").write_bytes(SECRET)
        before = use(rig)
        assert purge(rig, "--cache-salt", SALT, "--dry-run").code == 0
        assert use(rig) == before

        outcome = purge(rig, "--cache-salt", "-", "--json", stdin=f"{SALT}\n".encode())
        assert (outcome.code, holders(workspace)) == (0, [])
        removed = {name: tier["records"] for name, tier in outcome.tiers.items()}
        assert removed == {name: tier[ACME.hex()] for name, tier in before.items()}
        assert tiers_of(rig, erased) == [-1] * 10
        assert [tiers_of(rig, each) for each in kept] == [[0] * 5] * 2
        assert tiers_of(rig, save(rig, ACME)) == [0]
        files = [each for each in workspace.root.rglob("*") if each.is_file()]
        assert not any(SALT.encode() in each.read_bytes() + bytes(each) for each in files)
        assert SALT not in outcome.out + outcome.err


def test_another_tenants_unfinished_record_is_kept_and_its_old_bytes_still_go(workspace):
    rig = Rig(workspace, store_pipeline="Cache")
    layout, page = Layout([[4096], [4096]]), np.full(4096, 7, np.uint8)
    blocks = Blocks(os.urandom(16), tenant=OTHER)

    def save_shard(number):
        rig.store.dump(layout, blocks, Memory(np.uint64([page.ctypes.data]), number, 1)).finish()

    with rig.open():
        rig.store.remove(*save(rig, ACME)).finish()
        save_shard(0)  # into the extent that was freed
        threading.Timer(1.5, save_shard, [1]).start()
        assert (purge(rig).code, holders(workspace)) == (0, [])
        assert tiers_of(rig, (layout, blocks)) == [0]


def test_others_lose_no_save_and_no_byte_while_tenants_are_erased(workspace):
    rig = Rig(workspace, store_pipeline="Cache", cache_buffer_capacity_gb="64MiB")
    with rig.open(), ThreadPoolExecutor() as threads:
        for _ in range(12):
            save(rig, ACME, 50)
        erasure, rounds = threads.submit(tenants.erase, rig.settings, ACME, None), 0
        while not erasure.done():
            content, rounds = os.urandom(16), rounds + 1
            layout, blocks = save(rig, OTHER, content=content)
            page = np.zeros(SIZE, np.uint8)
            rig.store.load(layout, blocks, Memory(np.uint64([page.ctypes.data]))).finish()
            assert page.tobytes() == content * (SIZE // 16)
        assert (erasure.result().gaps, holders(workspace), rounds > 10) == ([], [], True)


def test_records_of_format_1_fail_the_purge_until_they_alone_are_removed(workspace):
    shutil.copytree(
        Path(__file__).parents[1] / "fixtures/format-1/ucm-v1", workspace.disk / "ucm-v1"
    )
    rig = Rig(workspace, store_pipeline="Posix")
    with rig.open():
        erased, kept = save(rig, ACME), [save(rig, OTHER), save(rig, NOBODY)]
        for flags in (["--dry-run"], []):
            outcome = purge(rig, "--cache-salt", SALT, *flags)
            assert (outcome.code, "run `ucm purge --format-1`" in outcome.out) == (3, True)
        assert tiers_of(rig, erased) == [-1]
        assert purge(rig, "--format-1").code == 0
        assert purge(rig).code == 0
        assert [tiers_of(rig, each) for each in kept] == [[0], [0]]


def test_a_tenant_of_the_request_layer_loses_its_kv_of_every_salt_and_its_answers(workspace):
    rig = Rig(workspace, **PLAIN)
    with rig.open(), AnswerCache(workspace.root / "home/ucm/answers.sqlite3") as cache:
        for salt in (None, "its own"):
            save(rig, tenant_tag(engine_salt(salt, "sk-acme")), content=SECRET)
        cache.put("asked", SECRET.decode() * 500, tenant="sk-acme")
        cache.put("asked", "kept", tenant="sk-other")
        assert [*use(rig, "--tenant", "sk-acme")["Posix"].values()] == [2]
        assert "No record of this tenant" in purge(rig, "--cache-salt", "its own").out
        outcome = purge(rig, "--tenant", "sk-acme", "--json")
        assert (outcome.code, outcome.json["answers"]["removed"], holders(workspace)) == (0, 1, [])
        assert cache.get("asked", tenant="sk-other")


@pytest.mark.parametrize(
    "flags",
    [
        ["--cache-salt", ""],
        ["--cache-salt", "-"],
        ["--cache-salt", SALT, "--all"],
        ["--cache-salt", SALT, "--tenant", SALT],
        ["--cache-salt", SALT, "--older-than", "1d"],
    ],
)
def test_an_unclear_choice_removes_nothing(workspace, flags):
    rig = Rig(workspace)
    with rig.open():
        saved = [save(rig, ACME), save(rig, NOBODY)]
        outcome = purge(rig, *flags)
        assert (outcome.code, SALT in outcome.err) == (2, False)
        assert [tiers_of(rig, each) for each in saved] == [[0], [0]]


def test_a_log_that_cannot_be_written_fails_the_purge(workspace):
    rig = Rig(workspace)
    with rig.open():
        (workspace.disk / "ucm-v1/tenants.erased/in the way").mkdir(parents=True)
        outcome = purge(rig)
        assert (outcome.code, "Running engines may keep" in outcome.out) == (3, True)


def test_an_entry_that_another_purge_overwrites_is_written_again(workspace, monkeypatch):
    rig, log = Rig(workspace), workspace.disk / "ucm-v1/tenants.erased"
    pauses = []

    def pause(_):
        pauses.append(None)
        if len(pauses) in (1, 2, 4):
            log.write_text(json.dumps({OTHER.hex(): 5}))

    monkeypatch.setattr(tenants, "time", type("", (), {"sleep": pause, "time_ns": lambda: 9}))
    with rig.open():
        assert purge(rig).code == 0
    assert erasure_logs.FileLog(log).read().keys() == {ACME, OTHER}
