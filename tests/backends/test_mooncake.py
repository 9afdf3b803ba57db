import sys
import time

import numpy as np
import pytest
import torch

from harness.backends.mooncake import Mooncake
from harness.server import free_port
from tests.backends import conformance
from tests.backends.conformance import SHORT_DEADLINE, assert_service_resumes
from tests.backends.support import Prompt, eventually, run_store_program
from ucm._bridge import mooncake, mooncake_client
from ucm._bridge.backend import Transfer
from ucm._bridge.settings import MooncakeOptions
from ucm._core import Store
from ucm._errors import BadInputError, StoreError
from ucm._settings.config import read_config
from ucm.store.factory import UcmConnectorFactory
from ucm.store.factory_v1 import UcmConnectorFactoryV1

BACKEND = Mooncake


class TestConformance(
    conformance.AnyTier, conformance.UnderADisk, conformance.WithAServer, conformance.AcrossANetwork
):
    pass


class Tap:
    """The real client, with a hook before some of its calls, and a list of all."""

    def __init__(self, store):
        self.store, self.before, self.calls = store, {}, []

    def __getattr__(self, name):
        def call(*arguments, **options):
            self.calls.append((name, arguments))
            self.before.pop(name, lambda: None)()
            return getattr(self.store, name)(*arguments, **options)

        return call


def options_of(backend, **more):
    return MooncakeOptions.read({k: str(v) for k, v in (backend.settings() | more).items()})


@pytest.fixture
def tap(backend, monkeypatch):
    client = mooncake_client.client_for(options_of(backend))
    client.connect()
    monkeypatch.setattr(client, "_store", Tap(client._store))
    return client._store


def saves(prompt, store):
    try:
        prompt.save(store)
    except StoreError:
        return False
    return True


def upstream_keys(backend):
    return {
        "local_hostname": f"127.0.0.1:{backend.port}",
        "metadata_server": "P2PHANDSHAKE",
        "protocol": "tcp",
        "device_name": "",
        **backend.settings(),
    }


def test_upstreams_v0_store_takes_tensors_of_any_size_without_a_commit(backend):
    store = UcmConnectorFactory.create_connector("UcmMooncakeStore", upstream_keys(backend))
    names, offsets = ["a", "a", "b", "c"], [0, 7, 0, 7]
    sent = [torch.rand(size) for size in (5, 1000, 1000, 3)]
    assert store.create(["a", "b"]) == [0, 0]
    assert store.wait(store.dump(names, offsets, sent)) == 0
    assert len(backend.names()) == 4
    assert store.lookup(["a", "b", "c", "d"]) == [True, True, False, False]
    got = [torch.zeros_like(each) for each in sent]
    assert store.wait(store.load(names, offsets, got)) == 0
    assert all(map(torch.equal, sent, got))
    assert store.wait(store.load(["d"], [0], got[:1])) != 0
    assert store.wait(store.load(["b"], [0], got[:1])) != 0
    store.shutdown()


def test_upstreams_name_means_mooncake_under_cache_to_v1_and_the_connector(backend, workspace):
    config = {
        **upstream_keys(backend),
        "cache_directory": str(workspace.pools),
        "cache_buffer_capacity_gb": "8MiB",
    }
    sizes = {"device": "host", "block_size": 4000}
    writer = UcmConnectorFactoryV1.create_connector("UcmMooncakeStore", config | sizes)
    writer.wait(writer.dump([b"0" * 16], [0], [[torch.rand(1000)]]))
    writer.close()
    assert len(backend.names()) == 1
    entry = {"ucm_connector_name": "UcmMooncakeStore", "ucm_connector_config": config}
    store = Store(read_config({"ucm_connectors": [entry]}).store)
    assert store.tiers == ["Cache", "Mooncake"]
    store.close()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"master_server_address": "127.0.0.1"}, "master_server_address .* give host:port"),
        ({"master_server_address": "127.0.0.1:70000"}, "give host:port"),
        ({"global_segment_size": 4}, "global_segment_size is '4': give bytes"),
        ({"global_segment_size_gb": "lots"}, "global_segment_size_gb is 'lots': give GiB"),
        ({"local_buffer_size": 0}, "local_buffer_size is '0'"),
        ({"replica_num": 0}, "replica_num is '0'"),
        ({"master_server_adress": "x"}, "master_server_address"),
        ({"protocol": "pigeon"}, "did not start .* check protocol"),
    ],
)
def test_a_mistake_stops_start_up(fleet, change, message):
    with pytest.raises(BadInputError, match=message):
        fleet.open(**change)


def test_sizes_may_be_in_gib_and_a_hosts_port_is_dropped(backend):
    options = options_of(backend, global_segment_size_gb=1.5, local_hostname="localhost:12345")
    assert (options.global_segment_size, options.local_hostname) == (3 << 29, "localhost")


@pytest.mark.parametrize("module", ["mooncake", "mooncake.store"])
def test_a_missing_or_broken_wheel_is_named(fleet, monkeypatch, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(BadInputError, match="install mooncake-transfer-engine"):
        fleet.open(master_server_address=f"127.0.0.1:{free_port()}")


def test_a_worker_lends_memory_and_replicates_and_a_scheduler_lends_none(fleet, backend):
    lends = {"global_segment_size": "16MiB", "replica_num": 2}
    fleet.open(device="none", **lends)
    assert len(backend.segments()) == 1
    prompt = Prompt(4)
    prompt.save(fleet.open(**lends))
    assert len(backend.segments()) == len(backend.own.get_replica_desc(*backend.names())) == 2
    fleet.close()
    assert mooncake_client.close_idle_clients()
    assert prompt.served_by(fleet.open()) == {"Mooncake"}


def test_it_may_lie_above_a_disk(fleet, backend, workspace):
    prompt = Prompt(4)
    store = fleet.open(store_pipeline="Mooncake|Posix", storage_backends=str(workspace.disk))
    prompt.save(store)
    backend.clear()
    assert [prompt.served_by(store) for _ in range(2)] == [{"Posix"}, {"Mooncake"}]


def test_a_thousand_blocks_are_looked_up_in_two_calls(fleet, tap):
    prompt = Prompt(1000, [[1]])
    prompt.save(fleet.open())
    tap.calls.clear()
    assert prompt.hits(fleet.open(host=1, device="none")) == 1000
    assert [name for name, _ in tap.calls] in (["batch_is_exist"], ["batch_is_exist"] * 2)


def test_raw_records_move_in_batches_and_straight_into_cache(fleet, tap, workspace):
    prompt, reader = Prompt(64, compresses=False), fleet.open("Cache|", host=1)
    prompt.save(fleet.open())
    tap.before["batch_get_session_start"] = lambda: time.sleep(0.1)
    assert prompt.served_by(reader) == {"Mooncake"}
    gets = [given for name, given in tap.calls if name == "batch_get_into_multi_buffer_ranges"]
    assert len(gets) < sum(len(names) for names, *_ in gets) == 2 * prompt.records  # header first
    with open("/proc/self/maps") as maps:
        spans = [line.split()[0].split("-") for line in maps if str(workspace.pools) in line]
    pool = [range(int(start, 16), int(end, 16)) for start, end in spans]
    addresses = [address for _, rows, *_ in gets for row in rows for address in row]
    assert all(any(address in span for span in pool) for address in addresses)


@pytest.mark.parametrize("runs", [250, 3000], ids=["in several calls", "by the local buffer"])
def test_records_in_many_runs_come_back_whole(backend, runs):
    client = mooncake.Mooncake(options_of(backend), connects=True)
    client.connect()
    source = np.random.default_rng().integers(1, 256, (12, runs, 2, 64), np.uint8)
    target = np.zeros_like(source)

    def transfers(records):
        return [
            Transfer(bytes([key]), [run.ctypes.data for run in record], [64] * runs)
            for key, record in enumerate(records)
        ]

    assert client.write(transfers(source)) == [0] * 12
    assert client.read(transfers(target)) == [64 * runs] * 12
    assert (target[:, :, 0] == source[:, :, 0]).all()
    assert not target[:, :, 1].any()


def test_a_key_that_a_dead_writer_holds_is_not_called_stored_and_comes_free(fleet, backend):
    prompt, store = Prompt(4), fleet.open()
    prompt.save(store)
    (name,) = backend.names()
    backend.delete(name)
    assert backend.own.batch_put_session_start([name], [4096]) == [0]
    assert not saves(prompt, store)
    assert prompt.hits(store) == 0
    eventually(lambda: saves(prompt, store))
    assert prompt.served_by(store) == {"Mooncake"}
    backend.delete(name)
    backend.own.batch_put_session_revoke([name])


def test_a_put_that_lost_its_master_does_not_block_its_key(fleet, backend, tap):
    prompt, store = Prompt(4), fleet.open()
    tap.before["batch_put_session_end"] = backend.kill
    assert not saves(prompt, store)
    backend.restart()
    eventually(lambda: saves(prompt, store), 20)
    assert prompt.served_by(store) == {"Mooncake"}


def test_a_lender_that_pauses_mid_load_lands_no_late_byte(fleet, backend):
    prompt, reader = Prompt(64), fleet.open("Cache|", host=1, **SHORT_DEADLINE)
    prompt.save(fleet.open())
    with backend.segment_owner_paused():
        assert (prompt.load(reader) < 0).all()
    assert_service_resumes(fleet, reader)
    assert not prompt.target.any()
    assert (prompt.load(reader) >= 0).all()


def test_a_lender_that_is_killed_mid_load_costs_a_recompute(fleet, backend):
    prompt, reader = Prompt(16), fleet.open("Cache|", host=1, timeout_ms=3000)
    prompt.save(fleet.open())
    with backend.segment_owner_paused():
        load = prompt.start_load(reader)
        assert not load.wait(0.2)
        backend.kill_segment_owner()
    backend.start_segment_owner()
    assert (prompt.checked(load) < 0).all()
    eventually(lambda: len(backend.segments()) == 1)
    assert_service_resumes(fleet, reader)
    eventually(lambda: saves(prompt, reader))
    assert prompt.served_by(fleet.open()) == {"Mooncake"}


def test_python_runs_on_while_a_store_waits_for_a_paused_master(fleet, backend):
    with backend.paused():
        store = fleet.open(local_buffer_size="8MiB", **SHORT_DEADLINE)
        assert Prompt(4).hits(store) == 0
    assert_service_resumes(fleet, store)


def test_a_process_exits_with_its_own_status_while_the_master_is_paused(fleet, backend):
    config = fleet.config(global_segment_size="16MiB", **SHORT_DEADLINE)
    with run_store_program(config) as go_on, backend.paused():
        assert go_on() == 7
    backend.kill()  # which still counts on that segment
    backend.restart()
