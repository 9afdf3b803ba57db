"""What running engines remove once `max_age` is set."""

import fcntl
import os
import shutil
import time
from contextlib import closing
from pathlib import Path

import numpy as np

from tests.python.test_cli_store import Rig
from tests.python.test_follower import until
from tests.python.test_purge import SECRET, holders
from tests.python.test_tenants import ACME, OTHER, PLAIN, _own_home, save, tiers_of  # noqa: F401
from ucm._core import Blocks, Layout, Memory
from ucm._inspection import sweep
from ucm._inspection.scan import Medium
from ucm._inspection.sweep import Sweeper
from ucm._settings.config import read_config

HOUR = 3600 * 10**9


def sweep_at(rig, monkeypatch, now_ns, media=(Medium.POOL, Medium.DIRECTORY)):
    monkeypatch.setattr(sweep, "time", type("", (), {"time_ns": lambda: now_ns}))
    for medium in media:
        Sweeper(rig.settings).sweep(medium)


def test_old_records_leave_every_file_unasked(workspace):
    rig = Rig(workspace, max_age="1s", **PLAIN)
    with rig.open(), closing(Sweeper(rig.settings)) as sweeper:
        save(rig, ACME, 3)
        assert len(holders(workspace)) == 4
        sweeper.start()
        until(lambda: not workspace.records())
        until(lambda: not holders(workspace))


def test_a_record_goes_by_its_creation_and_not_by_its_use(workspace, monkeypatch):
    rig = Rig(workspace, max_age="1h", **PLAIN)
    with rig.open():
        old, between = save(rig, ACME), time.time_ns()
        new = save(rig, OTHER, used_at_ns=between - 5 * HOUR)
        assert tiers_of(rig, old) == [0]
        sweep_at(rig, monkeypatch, between + HOUR)
        assert (holders(workspace), tiers_of(rig, new), len(workspace.records())) == ([], [0], 1)


def test_files_that_tell_no_creation_go_by_their_mtime(workspace, monkeypatch):
    fixture = Path(__file__).parents[1] / "fixtures/format-1/ucm-v1"
    shutil.copytree(fixture, workspace.disk / "ucm-v1", copy_function=shutil.copyfile)
    rig, records = Rig(workspace, max_age="1h"), workspace.records()
    (temporary := Path(f"{records[0]}.{'0' * 16}.tmp")).touch()
    sweep_at(rig, monkeypatch, time.time_ns() + HOUR // 2)
    assert all(map(Path.exists, [*records, temporary]))
    sweep_at(rig, monkeypatch, time.time_ns() + HOUR)
    assert not any(map(Path.exists, [*records, temporary]))


def test_offloaded_blocks_stay_as_long_as_their_request(workspace, monkeypatch):
    rig = Rig(workspace, store_pipeline="Cache", max_age="1h")
    layout, page = Layout([[4096]]), np.frombuffer(SECRET * 256, np.uint8)
    blocks, memory = Blocks(os.urandom(16)), Memory(np.uint64([page.ctypes.data]))
    with rig.open():
        task = rig.store.offload(layout, blocks, memory)
        task.finish()
        sweep_at(rig, monkeypatch, time.time_ns() + 2 * HOUR)
        assert tiers_of(rig, (layout, blocks)) == [0]
        del task
        sweep_at(rig, monkeypatch, time.time_ns())
        assert not holders(workspace)


def test_engines_take_turns_at_a_directory(workspace, monkeypatch):
    rig, now = Rig(workspace, store_pipeline="Posix", max_age="1h"), time.time_ns() + 2 * HOUR
    with rig.open():
        sweep_at(rig, monkeypatch, now)
        save(rig, ACME)
        sweep_at(rig, monkeypatch, now + HOUR // 20)
        with open(workspace.disk / "ucm-v1/swept") as busy:
            fcntl.flock(busy, fcntl.LOCK_EX)
            sweep_at(rig, monkeypatch, now + HOUR)
        assert workspace.records()
        sweep_at(rig, monkeypatch, now + HOUR // 10)
        assert not workspace.records()


def test_another_configs_pool_keeps_its_records(workspace, monkeypatch):
    other = Rig(workspace, unique_id="other")
    with other.open():
        kept = save(other, OTHER)
        sweep_at(Rig(workspace, max_age="1h"), monkeypatch, time.time_ns() + 2 * HOUR)
        assert tiers_of(other, kept) == [0]


def test_answers_obey_it_too(workspace):
    def lifetime(**store):
        config = read_config(workspace.settings(**store) | {"ucm_serving": {}})
        return config.serving.cache_ttl_seconds

    assert [lifetime(max_age="10m"), lifetime(max_age="30d"), lifetime()] == [600, 3600, 3600]
