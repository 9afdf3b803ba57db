import errno
import os
import threading

import pytest

from examples.folder_store import FolderStore
from harness.backends.python_store import PythonStore
from tests.backends import conformance
from tests.backends.conformance import ABOVE, assert_service_resumes, flipped
from tests.backends.support import Prompt, eventually, run_store_program
from ucm._core import Store
from ucm._errors import BadInputError, StoreError
from ucm._settings.config import read_config

BACKEND = PythonStore


class TestConformance(conformance.AnyTier, conformance.UnderADisk):
    pass


def open_by_path(name="FolderStore", module="examples.folder_store", device="host", **config):
    entry = {
        "ucm_connector_name": name,
        "ucm_connector_module_path": module,
        "ucm_connector_config": config,
    }
    return Store([*read_config({"ucm_connectors": [entry]}).store, ("device", device)])


def before(monkeypatch, method, hook):
    real = getattr(FolderStore, method)

    def hooked(self, *arguments):
        hook(self, *arguments)
        return real(self, *arguments)

    monkeypatch.setattr(FolderStore, method, hooked)


@pytest.mark.parametrize(
    ("device", "added"),
    [("none", {"role": "scheduler"}), ("host", {"role": "worker", "block_size": 256 << 10})],
)
def test_a_store_named_by_its_module_gets_its_own_keys_and_lies_under_cache(
    backend, workspace, monkeypatch, device, added
):
    configs = []
    before(monkeypatch, "__init__", lambda _, config: configs.append(config))
    cache = {"cache_directory": str(workspace.pools), "cache_buffer_capacity_gb": "8MiB"}
    given = {**backend.settings(), "colours": ["red"], **cache}
    store = open_by_path(device=device, **given)
    assert store.tiers == ["Cache", "FolderStore"]
    store.close()
    (config,) = configs
    assert config.items() >= (given | added).items()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"module": "no_such_module"}, "No module named 'no_such_module'.*PYTHONPATH"),
        ({"module": "examples/folder_store.py"}, "give a name such as my_package.store"),
        ({"name": "Path"}, "examples.folder_store.Path is not a UcmKVStoreBaseV1"),
        ({"name": "Posix"}, "name of a built-in tier"),
        ({"name": "A|B"}, "letters, digits and underscores"),
        ({"module": None}, "for a store of your own also ucm_connector_module_path"),
        ({}, r"FolderStore could not be made from its config: KeyError\('folder'\)"),
    ],
)
def test_a_mistake_stops_start_up(change, message):
    with pytest.raises(BadInputError, match=message):
        open_by_path(**change)


def test_a_store_that_cannot_be_made_yet_joins_later(fleet, tmp_path):
    store, prompt = fleet.open(folder=str(tmp_path / "mount/kv")), Prompt(4)
    assert prompt.hits(store) == 0
    (tmp_path / "mount").mkdir()
    eventually(lambda: (prompt.dump(store).results() >= 0).all())
    assert prompt.served_by(store) == {"Folder"}


def test_a_scheduler_prefetches_into_cache(fleet, tmp_path):
    prompt, worker = Prompt(8), fleet.open("Cache|", unique_id="host")
    scheduler = fleet.open("Cache|", device="none", unique_id="host", timeout_ms=9000)
    prompt.save(fleet.open())
    scheduler.start_prefetch(prompt.layout, prompt.blocks).finish()
    assert prompt.served_by(worker) == {"Cache"}
    assert prompt.hits(fleet.open("Cache|", unique_id="host", folder=str(tmp_path))) == 0


@pytest.mark.parametrize("error", [RuntimeError("no luck"), SystemExit("no luck")], ids=repr)
@pytest.mark.parametrize("method", ["lookup", "load_data", "wait"])
def test_a_store_that_raises_costs_a_recompute(fleet, monkeypatch, ucm_log, method, error):
    def fail(*_):
        raise error

    prompt, store = Prompt(8), fleet.open()
    prompt.save(store)
    with monkeypatch.context() as broken:
        before(broken, method, fail)
        assert (prompt.load(store) == -errno.EIO).all()
        assert prompt.hits(store) == 0
    assert ucm_log.text.count("no luck") == 1
    assert prompt.served_by(store) == {"Folder"}


def test_a_dump_that_fails_halfway_leaves_no_hit(fleet, monkeypatch):
    def fail_the_second(*_):
        if next(calls):
            raise RuntimeError("full")

    prompt, store, calls = Prompt(4), fleet.open(), iter(range(2))
    before(monkeypatch, "dump_data", fail_the_second)
    with pytest.raises(StoreError):
        prompt.save(store)
    assert prompt.hits(store) == 0


@pytest.mark.parametrize("answer", [[], None, [True] * 9999])
def test_a_lookups_malformed_answer_is_a_miss(fleet, monkeypatch, answer):
    monkeypatch.setattr(FolderStore, "lookup", lambda *_: answer)
    assert Prompt(8).hits(fleet.open()) == 0


@ABOVE
def test_a_store_that_hangs_costs_a_recompute_and_lands_no_late_byte(fleet, monkeypatch, above):
    prompt, reader, go_on = Prompt(16), fleet.open(above, timeout_ms=500), threading.Event()
    prompt.save(fleet.open())
    before(monkeypatch, "load_data", lambda *_: go_on.wait(60))
    try:
        conformance.assert_costs_only_a_recompute(prompt, reader)
    finally:
        go_on.set()
    assert_service_resumes(fleet, reader)
    assert not prompt.target.any()


def test_a_process_exits_while_its_store_hangs(fleet, tmp_path):
    prelude = (
        "import os, time, examples.folder_store as example\n"
        "real = example.FolderStore.lookup\n"
        f"hangs = lambda: os.path.exists({str(tmp_path / 'hang')!r}) and time.sleep(600)\n"
        "example.FolderStore.lookup = lambda *given: hangs() or real(*given)\n"
    )
    with run_store_program(fleet.config(timeout_ms=1000), prelude) as go_on:
        (tmp_path / "hang").touch()
        assert go_on() == 7


@pytest.mark.parametrize("overwrites", [True, False])
def test_without_remove_a_damaged_record_is_hidden_until_it_is_overwritten(
    fleet, backend, monkeypatch, overwrites
):
    monkeypatch.delattr(FolderStore, "remove")
    prompt, store = Prompt(4), fleet.open()
    prompt.save(store)
    (name,) = backend.names()
    backend.put(name, flipped(backend.get(name), 300_000))
    assert (prompt.load(store) == -errno.EBADMSG).all()
    assert prompt.hits(store) == 0
    if not overwrites:
        monkeypatch.setattr(FolderStore, "dump_data", lambda *_: None)
    prompt.dump(store).wait()
    assert prompt.hits(store) == 4 * overwrites


def test_a_removal_takes_every_piece(fleet, backend):
    prompt, store = Prompt(4), fleet.open()
    prompt.save(store)
    assert len(os.listdir(backend.root)) == 2
    store.remove(prompt.layout, prompt.blocks).finish()
    assert os.listdir(backend.root) == []


def test_a_store_that_demands_upstreams_event_is_given_none(fleet, monkeypatch):
    real, events = FolderStore.dump_data, set()

    def dump_data(self, block_ids, shard_index, src_addr, prerequisite_handle):
        events.add(prerequisite_handle)
        return real(self, block_ids, shard_index, src_addr)

    monkeypatch.setattr(FolderStore, "dump_data", dump_data)
    Prompt(4).save(fleet.open())
    assert events == {0}


def test_closing_ends_the_threads(fleet):
    known = set(threading.enumerate())
    store = fleet.open()
    (thread,) = set(threading.enumerate()) - known
    store.close()
    thread.join(30)
    assert not thread.is_alive()
