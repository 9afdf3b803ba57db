"""After `ucm purge` exits with 0, no file or pool has a byte of what it was asked to remove."""

import json
import os
import shutil
import sqlite3
from contextlib import closing

import numpy as np
import pytest

from tests.python.test_answer_cache import FIXTURE
from tests.python.test_cli_store import LAYOUT, LLAMA, NAMELESS, QWEN, Rig
from ucm._core import Blocks, Layout, Memory, Store
from ucm._ids import engine_salt, layer_tenant_tag, tenant_tag
from ucm._inspection.answers import erase_answers
from ucm._inspection.lost_hits import leave_note
from ucm._inspection.model_notes import Note
from ucm.serving import AnswerCache
from ucm.serving._index import AnswerIndex
from ucm.serving._question import Question

SECRET = b"SECRET-KV-BYTES."
EVERY_PURGE = pytest.mark.parametrize(
    "flags", [["--all"], ["--model", "Llama"], ["--older-than", "0s"]], ids=lambda each: each[0]
)


@pytest.fixture(autouse=True)
def _own_home(workspace, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(workspace.root / "home"))
    monkeypatch.delenv("UCM_CONFIG_FILE", raising=False)


def save(rig, namespace, content, size, count=1):
    layout, page = Layout([[size]]), np.frombuffer(content * (size // len(content)), np.uint8)
    blocks = Blocks(np.random.bytes(16 * count), namespace=namespace)
    rig.store.dump(layout, blocks, Memory(np.full(count, page.ctypes.data, np.uint64))).finish()
    rig.store.flush().finish()
    name = "Llama" if namespace == LLAMA else "Qwen"
    leave_note(rig.settings, namespace, Note([name], "float16")).join()
    return layout, blocks


def holders(workspace):
    files = {*workspace.root.rglob("*"), *workspace.pools.iterdir()}
    return [file.name for file in files if file.is_file() and SECRET in file.read_bytes()]


@EVERY_PURGE
def test_records_that_were_evicted_or_overwritten_leave_no_bytes_in_a_live_pool(workspace, flags):
    rig = Rig(workspace, cache_buffer_capacity_gb="2MiB")
    with rig.open():
        for _ in range(4):
            save(rig, LLAMA, SECRET, 1 << 16, 10)
        layout, others = save(rig, QWEN, b"q", 1 << 12, 30)  # each ends early in its extent
        assert holders(workspace)
        assert rig.ucm("purge", *flags, "--yes").code == 0
        assert not holders(workspace)
        if "--model" in flags:
            pages = np.zeros((30, 1 << 12), np.uint8)
            task = rig.store.load(
                layout, others, Memory(np.uint64([page.ctypes.data for page in pages]))
            )
            assert (task.results() == 0).all()
            assert (pages == ord("q")).all()
        assert rig.hits(rig.save(LLAMA, 1)) == 1


def test_a_pool_with_no_records_left_is_erased_without_a_question(workspace):
    rig = Rig(workspace)
    with rig.open():
        rig.store.remove(*save(rig, LLAMA, SECRET, 1 << 16)).finish()
        assert rig.ucm("purge", "--all").code == 0
        assert not holders(workspace)


def test_a_record_that_stays_pinned_is_not_said_to_be_purged(workspace):
    rig = Rig(workspace)
    with rig.open():
        pin = rig.store.pin(*save(rig, LLAMA, SECRET, 1 << 16))
        pin.finish()
        outcome = rig.ucm("purge", "--all", "--yes")
        assert (outcome.code, "still pins" in outcome.out) == (3, True)
        del pin
        assert (rig.ucm("purge", "--all", "--yes").code, holders(workspace)) == (0, [])


@pytest.mark.parametrize("change", [{}, {"unique_id": "later"}, {"store_pipeline": "Posix"}])
def test_an_earlier_pool_of_the_directory_is_purged_and_another_stores_is_not(workspace, change):
    other = Rig(workspace, storage_backends=str(workspace.root / "other"))
    rig = Rig(workspace)
    with other.open(), rig.open():
        kept = other.save(QWEN, 1)
        save(rig, LLAMA, SECRET, 1 << 16)
        shutil.rmtree(workspace.disk)
        outcome = Rig(workspace, **change).ucm("purge", "--all", "--yes")
        assert (outcome.code, holders(workspace)) == (0, [])
        assert (other.store.lookup(LAYOUT, kept).results() == 0).all()


def test_another_versions_pool_is_removed_or_else_reported(workspace):
    other = Rig(workspace, store_pipeline="Cache")
    with other.open():
        save(other, QWEN, SECRET, 1 << 16)
        (pool,) = workspace.pools.iterdir()
        pool.rename(older := pool.with_name("ucm-pool-v3-u0-older"))
        outcome = Rig(workspace).ucm("purge", "--all", "--yes")
        assert (outcome.code, f"cannot tell what {older} holds" in outcome.out) == (3, True)
    assert holders(workspace)
    assert (Rig(workspace).ucm("purge", "--all", "--yes").code, holders(workspace)) == (0, [])


def test_records_from_before_a_directory_was_added_go_too(workspace):
    rig = Rig(workspace, store_pipeline="Posix")
    with rig.open():
        save(rig, LLAMA, SECRET, 1 << 12, 40)
    both = [str(workspace.disk), str(workspace.root / "second")]
    rig = Rig(workspace, store_pipeline="Posix", storage_backends=both)
    Store(rig.settings).close()
    assert (rig.ucm("purge", "--all", "--yes").code, holders(workspace)) == (0, [])


@EVERY_PURGE
@pytest.mark.parametrize("is_configured", [False, True])
def test_answers_leave_the_file_of_a_running_server(workspace, flags, is_configured):
    rig, file = Rig(workspace), workspace.root / "home/ucm/answers.sqlite3"
    if is_configured:
        file = workspace.root / "elsewhere.sqlite3"
        serving = {"ucm_serving": {"cache_path": str(file)}}
        rig.file.write_text(json.dumps(json.loads(rig.file.read_text()) | serving))
    with rig.open(), AnswerCache(file) as cache:
        save(rig, LLAMA, b"l", 1 << 12)
        cache.put("asked", SECRET.decode() * 500, tenant="one")
        assert rig.ucm("purge", *flags, "--dry-run").code == 0
        assert cache.get("asked", tenant="one")
        outcome = rig.ucm("purge", *flags, "--yes", "--json")
        assert (outcome.code, outcome.json["answers"]["removed"]) == (0, 1)
        assert not cache.get("asked", tenant="one")
        cache.put("later", "kept")
        assert cache.get("later")
        assert not holders(workspace)


def test_a_purge_by_age_keeps_newer_answers_but_no_text_that_was_deleted_carelessly(workspace):
    file = workspace.root / "home/ucm/answers.sqlite3"
    with AnswerCache(file) as cache:
        cache.put("deleted", SECRET.decode())
        cache.put("newer", "kept")
    with closing(sqlite3.connect(file, isolation_level=None)) as database:
        database.executescript("PRAGMA secure_delete = OFF; DELETE FROM entries WHERE number = 1")
    assert holders(workspace)
    assert Rig(workspace).ucm("purge", "--older-than", "1d", "--yes").code == 0
    assert not holders(workspace)
    with AnswerCache(file) as cache:
        assert cache.get("newer")


def test_a_damaged_answer_file_is_not_said_to_be_purged(workspace):
    (file := workspace.root / "home/ucm/answers.sqlite3").parent.mkdir(parents=True)
    file.write_bytes(SECRET * 100)
    outcome = Rig(workspace).ucm("purge", "--all", "--yes")
    assert (outcome.code, "Answers: NOT purged" in outcome.out) == (3, True)


@pytest.mark.parametrize("deleted", ["pool", "answers"])
def test_a_deleted_file_that_a_server_still_uses_is_not_said_to_be_purged(workspace, deleted):
    rig, file = Rig(workspace), workspace.root / "home/ucm/answers.sqlite3"
    with rig.open(), AnswerCache(file):
        save(rig, LLAMA, SECRET, 1 << 16)
        workspace.remove_pool() if deleted == "pool" else shutil.rmtree(file.parent)
        outcome = rig.ucm("purge", "--all", "--yes")
        assert outcome.code == 3
        assert f"process {os.getpid()} still uses" in outcome.out
    assert rig.ucm("purge", "--all", "--yes").code == 0


def test_a_log_that_outlived_its_answer_file_goes_too(workspace):
    (log := workspace.root / "home/ucm/answers.sqlite3-wal").parent.mkdir(parents=True)
    log.write_bytes(SECRET)
    assert Rig(workspace).ucm("purge", "--all", "--yes").code == 0
    assert not holders(workspace)


def test_records_that_have_lost_their_models_name_are_not_passed_over(workspace):
    rig = Rig(workspace)
    with rig.open():
        save(rig, LLAMA, b"l", 1 << 12)
        rig.save(bytes(16), 1)  # as a program saves them, with no model
        assert rig.ucm("purge", "--model", "Llama", "--yes").code == 0
        rig.save(NAMELESS, 1)
        outcome = rig.ucm("purge", "--model", "Llama", "--yes")
        assert (outcome.code, NAMELESS.hex() in outcome.out) == (3, True)
        assert rig.ucm("purge", "--model", "Llama", "--model", NAMELESS.hex(), "--yes").code == 0


def test_an_answer_that_was_asked_for_before_a_purge_is_not_stored_after_it(workspace):
    index = AnswerIndex(workspace.root / "home/ucm/answers.sqlite3", 1 << 20, None)
    earlier = Question("", bytes(16), b"", "earlier")
    assert Rig(workspace).ucm("purge", "--all", "--yes").code == 0
    later = Question("", bytes(16), b"", "later")
    for question in (earlier, later):
        index.put(question, "an answer", b"", None)
    assert [bool(index.exact(question)) for question in (earlier, later)] == [False, True]


def test_one_tenants_answers_are_erased_from_a_file_in_use_with_those_that_have_no_tag(workspace):
    file = shutil.copy(FIXTURE, workspace.root / "answers.sqlite3")
    with closing(sqlite3.connect(file)) as database:
        (untagged,) = database.execute("SELECT count(*) FROM entries").fetchone()
    with AnswerCache(file) as cache:
        for tenant, answer in {"a": SECRET.decode(), "b": "kept", "": "kept"}.items():
            cache.put("asked", answer, tenant=tenant)
        assert erase_answers(file, layer_tenant_tag("a")) == untagged + 1 > 1
        assert [bool(cache.get("asked", tenant=each)) for each in ("a", "b", "")] == [0, 1, 1]
        assert not holders(workspace)


def test_a_layers_tenant_keeps_its_tag_with_any_salt_and_no_client_can_take_its_salt():
    salts = [engine_salt(own, f"{key}\nacme", "acme") for key in "ab" for own in (None, "x", "y")]
    assert len(set(salts)) == 6
    assert set(map(tenant_tag, salts)) == {layer_tenant_tag("acme")} != {tenant_tag("acme")}
    forged = engine_salt(salts[0])
    assert forged not in salts
    assert tenant_tag(forged) != layer_tenant_tag("acme")
    assert [engine_salt(None), engine_salt("x")] == [None, "x"]
