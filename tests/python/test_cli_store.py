"""`ucm stat`, `verify` and `purge`, on real stores."""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import closing

import numpy as np
import pytest

from harness import damage
from harness.cli import ucm, write_config
from harness.server import free_port
from tests.python.test_formats import crc32c
from ucm._core import Blocks, Layout, Memory, Store
from ucm._inspection import model_notes
from ucm._inspection.lost_hits import leave_note
from ucm._inspection.model_notes import Note
from ucm._settings.config import read_config

LLAMA, QWEN, NAMELESS = b"\x11" * 16, b"\x22" * 16, b"\xab" * 16
SHARDS = [5000, 300_000, 8]  # across extents, and longer than a read
LAYOUT = Layout([[size] for size in SHARDS], record_blocks=2)
RECORD_BYTES = 4096 + 610_304
DAY_NS = 86_400 * 10**9


class Rig:
    def __init__(self, workspace, **store):
        self.workspace = workspace
        self.file = write_config(workspace, **store)
        self.settings = read_config({"UCM_CONFIG_FILE": self.file}).store
        self.store = None

    def open(self):
        self.store = Store(self.settings)
        return closing(self.store)

    def save(self, namespace, records, *names, used_at_ns=0):
        blocks = Blocks(os.urandom(32 * records), 0, used_at_ns, namespace)
        pages = np.frombuffer(os.urandom(sum(SHARDS)), np.uint8)
        starts = pages.ctypes.data + np.cumsum([0, *SHARDS[:-1]], dtype=np.uint64)
        self.store.dump(LAYOUT, blocks, Memory(np.tile(starts, len(blocks)))).finish()
        self.store.flush().finish()
        if names:
            leave_note(self.settings, namespace, Note([*names], "bfloat16")).join()
        return blocks

    def hits(self, blocks):
        return int((self.store.lookup(LAYOUT, blocks).results() >= 0).sum()) // 2

    def ucm(self, *arguments, **options):
        return ucm(*arguments, "--config", self.file, **options)

    def held(self):
        return {
            name: {bytes.fromhex(each["namespace"]): each["records"] for each in tier["models"]}
            for name, tier in self.ucm("stat", "--json").tiers.items()
        }

    def be_killed_after_saving(self):
        """Leaves a pool with two records of Llama and one of Qwen."""
        program = f"""
import os, numpy
from ucm._core import *
store, page = Store({[*self.settings]!r}), numpy.full(8192, 7, numpy.uint8)
for namespace in {(LLAMA, LLAMA, QWEN)!r}:
    blocks = Blocks(os.urandom(16), namespace=namespace)
    store.dump(Layout([[8192]]), blocks, Memory(numpy.uint64([page.ctypes.data]))).finish()
store.flush().finish()
os.kill(os.getpid(), 9)
"""
        assert subprocess.run([sys.executable, "-c", program]).returncode == -signal.SIGKILL
        (pool,) = self.workspace.pools.iterdir()
        return pool


@pytest.fixture(autouse=True)
def _own_home(workspace, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(workspace.root / "home"))
    monkeypatch.delenv("UCM_CONFIG_FILE", raising=False)


@pytest.fixture
def rig(workspace):
    made = Rig(workspace, posix_capacity_gb="64MiB")
    with made.open():
        yield made


def snapshot(workspace):
    paths = [*workspace.disk.rglob("*"), *workspace.pools.iterdir()]
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in paths}


def test_stat_shows_the_rate_of_writes_and_their_budget(workspace):
    rig = Rig(workspace, posix_daily_write_gb="2TiB")
    with rig.open():
        rig.save(LLAMA, 3)
    tiers = rig.ucm("stat", "--json").tiers
    assert tiers["Posix"]["daily_write_bytes"] == pytest.approx(24 * 3 * RECORD_BYTES, rel=0.02)
    assert tiers["Posix"]["daily_write_budget_bytes"] == 2 << 40
    assert tiers["Cache"]["daily_write_bytes"] is None
    assert "MiB a day, of 2.0 TiB allowed" in rig.ucm("stat").out


def test_without_a_directory_a_start_measures_cache_but_lists_no_remote_tier(workspace, ucm_log):
    def start(rig, namespace, version):
        ucm_log.clear()
        note = Note(["llama"], "float16", {"vLLM": version})
        leave_note(rig.settings, namespace, note, explains=True).join()
        return [each.partition(": ")[2] for each in ucm_log.messages if "cannot hit" in each]

    rig, contrast = Rig(workspace, store_pipeline="Cache"), "stored with vLLM 1; this server has 2"
    with rig.open():
        assert start(rig, LLAMA, "1") == []
        rig.save(LLAMA, 2)
        assert start(rig, QWEN, "2") == [f"1.2 MiB were {contrast}"]
    rig = Rig(workspace, store_pipeline="S3", s3_url=f"http://127.0.0.1:{free_port()}/bucket")
    start(rig, LLAMA, "1")
    assert [start(rig, QWEN, "2") for _ in range(2)] == [[f"KV was {contrast}"], []]


def test_stat_counts_a_live_store_by_tier_and_model(rig):
    rig.save(LLAMA, 3, "meta/[bold]Llama\x1b[2J", "chat")
    rig.save(NAMELESS, 1)
    tiers = rig.ucm("stat", "--json").tiers
    for name, budget in (("Cache", 16 << 20), ("Posix", 64 << 20)):
        tier = tiers[name]
        assert (tier["state"], tier["records"], tier["budget_bytes"]) == ("present", 4, budget)
        assert [(each["names"][1:], each["blocks"], each["bytes"]) for each in tier["models"]] == [
            (["chat"], 6, 3 * RECORD_BYTES),
            ([], 2, RECORD_BYTES),
        ]
    shown = rig.ucm("stat")
    assert shown.code == 0
    assert r"meta/[bold]Llama\x1b[2J (bfloat16)" in shown.out
    assert NAMELESS.hex() in shown.out


def test_the_store_is_found_by_the_flag_then_the_variable_then_the_defaults(rig, monkeypatch):
    def location(*flags):
        return ucm("stat", "--json", *flags).tiers["Posix"]["location"]

    assert location() == str(rig.workspace.root / "home/ucm")
    monkeypatch.setenv("UCM_CONFIG_FILE", str(rig.file))
    assert location() == str(rig.workspace.disk)
    monkeypatch.setenv("UCM_CONFIG_FILE", "/absent")
    assert location("--config", rig.file) == str(rig.workspace.disk)


@pytest.mark.parametrize("command", [["stat"], ["verify"], ["purge", "--all", "--yes"]])
def test_a_missing_store_is_not_made(workspace, command):
    outcome = Rig(workspace).ucm(*command, "--json")
    assert outcome.code == 0
    assert {tier["state"] for tier in outcome.tiers.values()} == {"absent"}
    assert not workspace.disk.exists()
    assert not [*workspace.pools.iterdir()]


def test_looking_changes_no_byte_of_a_left_over_pool_or_of_a_directory_over_its_budget(workspace):
    Rig(workspace).be_killed_after_saving()
    (workspace.pools / "ucm-pool-v3-u0-another").touch()
    before = snapshot(workspace)
    rig = Rig(workspace, posix_capacity_gb="1MiB", cache_buffer_capacity_gb="2MiB")
    for command in (["stat"], ["verify"], ["purge", "--all", "--dry-run"]):
        outcome = rig.ucm(*command, "--json")
        found = [(tier["state"], tier["records"]) for tier in outcome.tiers.values()]
        assert (outcome.code, found) == (0, [("left_over", 3), ("present", 3)])
    assert "ucm-pool-v3-u0-another" in rig.ucm("stat").out
    assert snapshot(workspace) == before


def test_verify_names_each_damaged_file_and_removes_only_those(rig):
    rig.save(LLAMA, 7)
    assert rig.ucm("verify").code == 0
    records = rig.workspace.records()
    damage.flip(records[0], 0.9)
    damage.flip(records[1], 0.003)  # in the header's padding
    damage.truncate(records[2])
    damage.swap(records[3], records[4])
    outcome = rig.ucm("verify", "--json")
    assert outcome.code == 1
    assert outcome.tiers["Posix"]["damaged_records"] == [*map(str, records[:5])]
    assert rig.workspace.records() == records
    assert rig.ucm("stat", "--json").tiers["Posix"]["damaged"] == 4  # it reads only headers
    assert "5 damaged and removed" in rig.ucm("verify", "--remove").out
    assert rig.workspace.records() == records[5:]
    assert rig.held() == {"Cache": {LLAMA: 7}, "Posix": {LLAMA: 2}}


def test_a_newer_formats_records_are_not_damage_and_only_a_whole_purge_takes_them(rig):
    rig.save(LLAMA, 3, "Llama")
    newer, flipped, sound = rig.workspace.records()
    for file in (newer, flipped):
        record = bytearray(file.read_bytes())
        record[12] = 3
        if file is newer:
            record[8:12] = crc32c(record[12:4096]).to_bytes(4, "little")
        file.write_bytes(record)
    outcome = rig.ucm("verify", "--remove", "--json")
    assert outcome.tiers["Posix"]["damaged_records"] == [str(flipped)]
    assert rig.workspace.records() == [newer, sound]
    assert "1 of a newer format" in rig.ucm("stat").out
    for command in (["verify", "--remove"], ["purge", "--model", "Llama", "--yes"]):
        outcome = rig.ucm(*command)
        assert (outcome.code, newer.exists()) == (3, True)
        assert "a newer UCM wrote 1 of the records" in outcome.out
    assert rig.ucm("purge", "--all", stdin=b"y\n").code == 0
    assert not rig.workspace.records()


def test_verify_checks_the_sums_in_cache(rig):
    blocks = rig.save(LLAMA, 2)
    (pool,) = rig.workspace.pools.iterdir()
    with pool.open("r+b") as file:
        content = file.read()
        file.seek(at := content.index(b"UCMKVREC") + RECORD_BYTES // 2)
        file.write(bytes([content[at] ^ 1]))
    outcome = rig.ucm("verify", "--remove", "--json")
    assert (outcome.code, [tier["damaged"] for tier in outcome.tiers.values()]) == (1, [1, 0])
    assert rig.held() == {"Cache": {LLAMA: 1}, "Posix": {LLAMA: 2}}
    assert rig.hits(blocks) == 2


def test_a_store_that_evicts_all_the_while_shows_no_damage_and_survives_purges(workspace):
    rig = Rig(workspace, cache_buffer_capacity_gb="4MiB", posix_capacity_gb="32MiB")
    stop, saved = threading.Event(), []

    def churn():
        while not stop.is_set():
            saved.append(rig.save(LLAMA, 2))

    with rig.open():
        writer = threading.Thread(target=churn)
        writer.start()
        try:
            commands = [["verify"], ["verify"], ["purge", "--model", QWEN.hex(), "--yes"]] * 3
            leave_note(rig.settings, QWEN, Note([QWEN.hex()], "float16")).join()
            codes = [
                rig.ucm(*each).code for each in [*commands, ["purge", "--older-than", "0s", "-y"]]
            ]
        finally:
            stop.set()
            writer.join()
        assert saved
        assert set(codes) == {0}
        assert rig.hits(rig.save(LLAMA, 2)) == 2


@pytest.mark.parametrize("name", ["meta/Llama", "Llama", "chat", "11111111"])
def test_a_purged_model_misses_in_a_live_store_and_the_others_hit(rig, name):
    llama, qwen = rig.save(LLAMA, 3, "meta/Llama", "chat"), rig.save(QWEN, 2, "Qwen")
    assert (rig.hits(llama), rig.hits(qwen)) == (3, 2)
    outcome = rig.ucm("purge", "--model", name, "--yes", "--json")
    assert (outcome.code, [tier["records"] for tier in outcome.tiers.values()]) == (0, [3, 3])
    assert (rig.hits(llama), rig.hits(qwen)) == (0, 2)


@pytest.mark.parametrize("name", ["meta/Llama", "Llama"])
def test_a_model_that_was_served_offline_goes_by_its_hub_id(rig, name):
    llama = rig.save(LLAMA, 3, "/hub/models--meta--Llama/snapshots/12fd25f7")
    assert rig.ucm("purge", "--model", name, "--yes").code == 0
    assert rig.hits(llama) == 0


def test_purge_by_age_and_model_takes_what_is_both(rig):
    long_ago = time.time_ns() - 3 * DAY_NS
    rig.save(LLAMA, 1, "Llama", used_at_ns=long_ago)
    rig.save(QWEN, 2, "Qwen", used_at_ns=long_ago)
    rig.save(LLAMA, 4)
    for flags, left in (
        (["--older-than", "1w"], {LLAMA: 5, QWEN: 2}),
        (["--older-than", "2 days", "--model", "Llama"], {LLAMA: 4, QWEN: 2}),
        (["--older-than", "48h"], {LLAMA: 4}),
    ):
        assert rig.ucm("purge", *flags, "--yes").code == 0
        assert rig.held() == {"Cache": left, "Posix": left}


def test_a_record_whose_file_is_purged_leaves_cache_too(rig):
    blocks = rig.save(LLAMA, 1)
    os.utime(*rig.workspace.records(), (0, 0))
    rig.ucm("purge", "--older-than", "1d", "--yes")
    assert rig.hits(blocks) == 0


def test_purge_keeps_the_rest_of_a_left_over_pool_and_frees_an_empty_one(workspace):
    rig = Rig(workspace, store_pipeline="Cache")
    pool = rig.be_killed_after_saving()
    for namespace, name in ((LLAMA, "Llama"), (QWEN, "Qwen")):
        leave_note(rig.settings, namespace, Note([name], "float16")).join()
    assert rig.ucm("purge", "--model", "Llama", "--yes").code == 0
    assert rig.held() == {"Cache": {QWEN: 1}}
    assert rig.ucm("purge", "--all", "--yes").code == 0
    assert not pool.exists()


def test_purge_asks_first(rig):
    blocks = rig.save(LLAMA, 2)
    for answer in (b"", b"\n", b"no\n"):
        outcome = rig.ucm("purge", "--all", stdin=answer)
        assert (outcome.code, rig.hits(blocks)) == (1, 2)
        assert "will remove 2 records" in outcome.err
    assert (rig.ucm("purge", "--all", stdin=b"Y\n").code, rig.hits(blocks)) == (0, 0)


def test_purge_deletes_only_our_files_and_follows_no_link(rig):
    rig.save(LLAMA, 1)
    (record,) = rig.workspace.records()
    outside, bucket = rig.workspace.root / "outside", record.parent
    other = "000" if bucket.name != "000" else "001"
    kept = [
        outside / (other + "0" * 29),
        bucket / "notes.txt",
        bucket / (other + "0" * 29),
        bucket / (bucket.name + "1" * 29) / "inside",
        bucket.parent / record.name,
    ]
    for path in kept:
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(record.read_bytes())
    (bucket.parent / other).symlink_to(outside)
    (link := bucket / (bucket.name + "2" * 29)).symlink_to(kept[0])
    (temporary := record.with_suffix(f".{'0' * 16}.tmp")).touch()
    outcome = rig.ucm("purge", "--all", "--yes")
    assert outcome.code == 3
    assert f"cannot follow the link {bucket.parent / other}" in outcome.out
    assert all(path.is_file() for path in kept)
    assert not any(map(os.path.lexists, (record, link, temporary)))


@pytest.mark.parametrize("flags", [["--older-than", "0s"], ["--model", "Llama"]])
def test_any_purge_takes_the_files_that_may_hold_what_it_was_asked_for(rig, flags):
    rig.save(LLAMA, 2, "Llama")
    damaged, sound = rig.workspace.records()
    (temporary := sound.with_suffix(f".{'0' * 16}.tmp")).touch()
    assert (rig.ucm("verify", "--remove").code, temporary.exists()) == (0, True)
    damage.flip(damaged, 0.003)
    assert rig.ucm("purge", *flags, "--yes").code == 0
    assert not any(map(os.path.exists, (damaged, sound, temporary)))


def test_every_directory_of_every_tier_is_covered(workspace):
    mounts = [str(workspace.root / name) for name in ("a", "b")]
    rig = Rig(workspace, store_pipeline="Cache|Posix|NFS", nfs_storage_backends=mounts)
    with rig.open():
        blocks = rig.save(LLAMA, 12)
        assert rig.held() == dict.fromkeys(["Cache", "Posix", "NFS"], {LLAMA: 12})  # noqa: RUF024
        rig.ucm("purge", "--all", "--yes")
        assert rig.hits(blocks) == 0


def test_a_tier_that_cannot_be_listed_is_never_said_to_be_purged(workspace):
    rig = Rig(workspace)
    rig.file.write_text(f"""
ucm_connectors:
  - ucm_connector_name: FolderStore
    ucm_connector_module_path: examples.folder_store
    ucm_connector_config:
      folder: {workspace.disk}
      cache_directory: {workspace.pools}
      cache_buffer_capacity_gb: 8MiB
""")
    rig.settings = read_config({"UCM_CONFIG_FILE": rig.file}).store
    with rig.open():
        rig.save(LLAMA, 1)
        assert rig.held() == {"Cache": {LLAMA: 1}, "FolderStore": {}}
        assert rig.ucm("verify").code == 3
        outcome = rig.ucm("purge", "--all", "--yes")
        assert outcome.code == 3
        assert "FolderStore: NOT purged" in outcome.out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "say what to remove"),
        (["--all", "--model", "a/Llama"], "say what to remove"),
        (["--older-than", "7"], "such as 90s"),
        (["--older-than", "-1d"], "such as 90s"),
        (["--model", "Mistral"], "the store has a/Llama (bfloat16), b/Llama"),
        (["--model", ""], "no model here"),
        (["--model", "Llama"], "a/Llama or b/Llama"),
    ],
)
def test_an_unclear_purge_is_refused(rig, flags, message):
    rig.save(LLAMA, 1, "a/Llama")
    rig.save(QWEN, 1, "b/Llama")
    outcome = rig.ucm("purge", "--yes", *flags)
    assert outcome.code == 2
    assert message in outcome.err
    assert len(rig.workspace.records()) == 2


def test_notes_are_private_merged_and_few_and_a_broken_one_is_ignored(rig, monkeypatch):
    monkeypatch.setattr(model_notes, "_MAX_NOTES", 2)
    root = rig.workspace.disk / "ucm-v1"
    (oldest := root / f"{NAMELESS.hex()}.model").touch()
    os.utime(oldest, (0, 0))
    (root / f"{QWEN.hex()}.model").write_text('{"names": [3], "dtype": ""}')
    rig.save(QWEN, 1)
    rig.save(LLAMA, 1, "first")
    rig.save(LLAMA, 1, "copy")
    models = rig.ucm("stat", "--json").tiers["Posix"]["models"]
    assert [each["names"] for each in models] == [["copy", "first"], []]
    assert (root / f"{LLAMA.hex()}.model").stat().st_mode & 0o777 == 0o600
    assert not oldest.exists()


def budget_check(rig):
    (check,) = (
        each for each in rig.ucm("doctor", "--json").json["checks"] if "Budget" in each["name"]
    )
    return check["status"], check["finding"]


def test_resize_shrinks_a_directory_at_once_and_its_running_writers_follow(rig):
    rig.save(LLAMA, 12)
    rig.save(QWEN, 2)
    outcome = rig.ucm("resize", "2MiB")
    assert (outcome.code, "would raise it again" in outcome.out) == (0, True)
    assert rig.held()["Posix"].get(QWEN) == 2
    assert len(rig.workspace.records()) <= 3
    rig.save(LLAMA, 6)
    assert len(rig.workspace.records()) <= 3
    assert rig.ucm("resize", "0", "--json").json["budget_bytes"] == 0
    assert rig.ucm("stat", "--json").tiers["Posix"]["budget_bytes"] == 0


def test_resize_needs_a_size_and_one_directory_that_exists(workspace):
    assert Rig(workspace).ucm("resize", "1").code == 3
    assert not workspace.disk.exists()
    assert Rig(workspace, store_pipeline="Cache").ucm("resize", "1").code == 2
    rig = Rig(workspace, store_pipeline="Posix|NFS", nfs_storage_backends=str(workspace.root / "n"))
    Store(rig.settings).close()
    for arguments in (["1"], ["1", "--tier", "S3"], ["5KiB", "--tier", "NFS"]):
        assert rig.ucm("resize", *arguments).code == 2
    assert rig.ucm("resize", "1", "--tier", "nfs").code == 0
    tiers = rig.ucm("stat", "--json").tiers
    assert tiers["NFS"]["budget_bytes"] == 1 << 30 != tiers["Posix"]["budget_bytes"]


def test_doctor_shows_the_budget_and_where_it_came_from(workspace):
    rig = Rig(workspace)
    Store(rig.settings).close()
    assert "free at the first start" in budget_check(rig)[1]
    rig = Rig(workspace, posix_capacity_gb=2)
    assert budget_check(rig)[1].endswith("the next start makes it 2.0 GiB")
    Store(rig.settings).close()
    assert budget_check(rig) == ("ok", "2.0 GiB, set by a writer's config")
    rig.ucm("resize", "3")
    assert budget_check(rig) == (
        "warning",
        "3.0 GiB, set by `ucm resize`; that holds, and not this config's 2.0 GiB",
    )


def test_encrypted_records_are_listed_without_their_key_and_verified_only_with_it(workspace):
    (keys := workspace.root / "keys").write_text("11" * 32)
    rig = Rig(workspace, encryption_key_file=str(keys))
    with rig.open():
        rig.save(LLAMA, 2)
    assert rig.ucm("verify").code == 0
    keys.write_text("22" * 32)
    outcome = rig.ucm("verify", "--remove")
    assert outcome.code != 0
    assert "the key that it was stored with" in outcome.out + outcome.err
    keys.unlink()
    assert rig.held()["Posix"] == {LLAMA: 2}
    assert "cannot read encryption_key_file" in rig.ucm("verify").out
    keys.write_text("11" * 32)
    damage.flip(workspace.records()[0])
    assert "1 damaged and removed" in rig.ucm("verify", "--remove").out
