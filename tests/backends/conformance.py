"""What every lower tier must do. A test module names its `BACKEND` and subclasses these."""

import errno
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.backends.support import RECORD_BLOCKS, SHARDS, Prompt, eventually
from ucm._core import Blocks, Layout, Memory
from ucm._errors import StoreError

ABOVE = pytest.mark.parametrize("above", ["", "Cache|"], ids=["alone", "under Cache"])
SHORT_DEADLINE = {"timeout_ms": 1000}


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


DAMAGE = {
    "a bit of the header": lambda data, other: flipped(data, 70),
    "a bit of a shard": lambda data, other: flipped(data, len(data) // 2),
    "cut in the header": lambda data, other: data[:100],
    "cut at a page": lambda data, other: data[:-8192],
    "cut within a page": lambda data, other: data[: len(data) // 2 + 1],
    "zeros": lambda data, other: bytes(len(data)),
    "another record": lambda data, other: other,
}


class AnyTier:
    @ABOVE
    def test_what_one_host_stores_another_loads(self, fleet, backend, above):
        prompt, reader = Prompt(11), fleet.open(above, host=1)
        assert prompt.hits(reader) == 0
        prompt.save(fleet.open(above))
        assert len(backend.names()) == prompt.records
        assert prompt.hits(reader) == 11
        assert prompt.served_by(reader) == {backend.tier}
        assert prompt.served_by(reader) == {reader.tiers[0]}

    def test_encrypted_records_load_and_show_none_of_their_kv(self, fleet, backend, tmp_path):
        (keys := tmp_path / "keys").write_text("5a" * 32)
        writer, reader = (fleet.open(host=host, encryption_key_file=keys) for host in (0, 1))
        for prompt in (Prompt(3), Prompt(1, [[9 << 20]], compresses=False)):
            prompt.save(writer)
            assert prompt.served_by(reader) == {backend.tier}
            assert not any(
                prompt.source[0, :32].tobytes() in backend.get(each) for each in backend.names()
            )

    def test_records_are_compressed(self, fleet, backend):
        prompt = Prompt(4, [[1 << 20]])
        prompt.save(fleet.open())
        (name,) = backend.names()
        assert len(backend.get(name)) < 0.8 * prompt.source.size

    @ABOVE
    def test_records_of_many_mib_and_of_one_byte_come_back_whole(self, fleet, backend, above):
        writer, reader = fleet.open(above), fleet.open(above, host=1)
        large = [[1 << 20, 77], [10 << 20]]
        for prompt in (Prompt(3, large, 2), Prompt(3, large, 2, False), Prompt(1, [[1]])):
            prompt.save(writer)
            assert prompt.served_by(reader) == {backend.tier}

    @ABOVE
    def test_a_prefix_larger_than_cache_loads(self, fleet, above):
        prompt = Prompt(160)
        prompt.save(fleet.open(above, cache_buffer_capacity_gb="4MiB"))
        reader = fleet.open(above, host=1, cache_buffer_capacity_gb="4MiB")
        assert (prompt.load(reader) >= 0).all()

    def test_one_shard_loads_alone(self, fleet):
        prompt = Prompt(6)
        prompt.save(fleet.open())
        one = Memory(prompt.addresses(prompt.target)[:, 2:3].copy(), 1, 1)
        fleet.open(host=1).load(prompt.layout, prompt.blocks, one).finish()
        shard = slice(sum(SHARDS[0]), sum(SHARDS[0]) + SHARDS[1][0])
        assert (prompt.target[:, shard] == prompt.source[:, shard]).all()
        assert np.count_nonzero(prompt.target) == 6 * SHARDS[1][0]

    def test_a_long_lookup_finds_each_gap_and_short_record(self, fleet):
        prompt, store = Prompt(403, [[8]]), fleet.open()
        prompt.save(store)
        store.remove(prompt.layout, prompt.blocks.cut(200, 208)).finish()
        longer = Blocks(prompt.blocks.ids + bytes(range(160)))
        reader = fleet.open(host=1)
        found = reader.lookup(prompt.layout, longer).results() >= 0
        assert np.flatnonzero(~found).tolist() == [*range(200, 208), *range(403, 413)]
        assert prompt.hits(reader) == 200

    def test_a_removed_record_is_gone_and_can_be_stored_again(self, fleet, backend):
        prompt, store = Prompt(8), fleet.open("Cache|")
        prompt.save(store)
        assert prompt.served_by(fleet.open(host=1)) == {backend.tier}
        for _ in range(2):
            store.remove(prompt.layout, prompt.blocks).finish()
        assert (backend.names(), prompt.hits(store)) == ([], 0)
        prompt.save(store)
        assert prompt.served_by(fleet.open(host=1)) == {backend.tier}

    def test_a_stored_record_is_kept(self, fleet, backend):
        prompt = Prompt(4)
        prompt.save(fleet.open())
        (name,) = backend.names()
        first = backend.get(name)
        prompt.source[:] = 7
        prompt.save(fleet.open(host=1))
        assert backend.get(name) == first

    def test_hosts_that_store_the_same_blocks_at_once_leave_them_whole(self, fleet, backend):
        prompt = Prompt(64)
        with ThreadPoolExecutor() as threads:
            list(threads.map(prompt.save, [fleet.open(host=host % 2) for host in range(3)]))
        assert prompt.served_by(fleet.open(host=1)) == {backend.tier}

    @ABOVE
    @pytest.mark.parametrize("damage", DAMAGE)
    def test_damage_is_a_counted_miss_and_is_mended(self, fleet, backend, above, damage):
        prompt = Prompt(2 * RECORD_BLOCKS)
        prompt.save(fleet.open())
        victim, other = backend.names()
        backend.put(victim, DAMAGE[damage](backend.get(victim), backend.get(other)))
        reader = fleet.open(above, host=1)
        assert (prompt.load(reader) == -errno.EBADMSG).sum() == RECORD_BLOCKS
        assert reader.stats().damaged_records == 1
        assert prompt.hits(reader) <= RECORD_BLOCKS
        prompt.save(reader)
        assert prompt.served_by(fleet.open()) == {backend.tier}

    def test_a_record_that_goes_after_its_lookup_is_a_miss(self, fleet, backend):
        prompt, reader = Prompt(8), fleet.open(host=1)
        prompt.save(fleet.open())
        assert prompt.hits(reader) == 8
        backend.delete(backend.names()[0])
        assert (prompt.load(reader) == -errno.ENOENT).sum() == RECORD_BLOCKS
        assert prompt.hits(reader) <= RECORD_BLOCKS

    @pytest.mark.parametrize("shards", [[[9000]], [[900_000]]], ids=["smaller", "larger"])
    def test_a_record_of_another_shape_is_refused_and_kept(self, fleet, backend, shards):
        prompt, other = Prompt(4), Prompt(4, shards)
        prompt.save(fleet.open())
        other.blocks = prompt.blocks
        assert (other.load(fleet.open(host=1)) == -errno.EMEDIUMTYPE).all()
        assert prompt.served_by(fleet.open(host=1)) == {backend.tier}

    def test_a_store_for_lookups_alone_sees_what_others_store(self, fleet):
        prompt, scheduler = Prompt(8), fleet.open("Cache|", host=1, device="none")
        prompt.save(fleet.open())
        prompt.layout = Layout(record_blocks=RECORD_BLOCKS)
        assert prompt.hits(scheduler) == 8


class UnderADisk:
    def test_a_load_fills_every_tier_above(self, fleet, backend, workspace):
        prompt = Prompt(8)
        prompt.save(fleet.open("Cache|Posix|"))
        disk = {"storage_backends": str(workspace.disk)}
        reader = fleet.open("Cache|Posix|", host=1, **disk)
        assert prompt.served_by(reader) == {backend.tier}
        assert prompt.served_by(reader) == {"Cache"}
        reader.flush().finish()
        assert prompt.served_by(fleet.open("Cache|Posix|", host=1, **disk)) == {"Posix"}

    def test_damage_on_the_disk_is_mended_from_below(self, fleet, backend, workspace):
        prompt, store = Prompt(4), fleet.open("Posix|", storage_backends=str(workspace.disk))
        prompt.save(store)
        (record,) = workspace.records()
        record.write_bytes(flipped(record.read_bytes(), 9000))
        assert prompt.served_by(store) == {backend.tier}
        assert prompt.served_by(store) == {"Posix"}


def assert_service_resumes(fleet, store):
    def round_trips():
        prompt = Prompt(4)
        try:
            prompt.save(store)
        except StoreError:
            return False
        return prompt.hits(store) == 4 and (prompt.load(store) >= 0).all()

    eventually(round_trips)
    theirs = Prompt(4)
    theirs.save(fleet.open())
    eventually(lambda: theirs.hits(store) == 4 and (theirs.load(store) >= 0).all())


def assert_costs_only_a_recompute(prompt, reader):
    load = prompt.start_load(reader)
    assert load.wait(30)
    assert (prompt.checked(load) < 0).any()
    prompt.target[:] = 0
    unseen = Prompt(8)
    assert unseen.hits(reader) == 0
    assert unseen.dump(reader).wait(30)


class WithAServer:
    @ABOVE
    def test_a_paused_server_costs_a_recompute_until_it_resumes(self, fleet, backend, above):
        prompt, reader = Prompt(64), fleet.open(above, host=1, **SHORT_DEADLINE)
        prompt.save(fleet.open())
        with backend.paused():
            assert_costs_only_a_recompute(prompt, reader)
        assert_service_resumes(fleet, reader)
        assert not prompt.target.any()  # the late answers went elsewhere
        assert (prompt.load(reader) >= 0).all()

    def test_cache_serves_while_the_server_is_paused(self, fleet, backend):
        prompt, store = Prompt(8), fleet.open("Cache|", **SHORT_DEADLINE)
        with backend.paused():
            prompt.dump(store).finish()
            lookup = store.lookup_prefix(prompt.layout, Blocks(bytes(range(64))))
            assert not lookup.wait(0)
            assert (prompt.hits(store), prompt.served_by(store)) == (8, {"Cache"})
            assert lookup.wait(30)

    def test_a_server_that_is_killed_mid_load_costs_a_recompute(self, fleet, backend):
        prompt, reader = Prompt(64), fleet.open("Cache|", host=1, timeout_ms=3000)
        prompt.save(fleet.open())
        with backend.paused():
            load = prompt.start_load(reader)
            assert not load.wait(0.2)
            backend.kill()
        try:
            assert load.wait(30)
            assert (prompt.checked(load) < 0).any()
            assert Prompt(8).hits(reader) == 0
            late = fleet.open(host=1, **SHORT_DEADLINE)
        finally:
            backend.restart()
        assert_service_resumes(fleet, reader)
        assert_service_resumes(fleet, late)


class AcrossANetwork:
    def test_a_partition_costs_a_recompute_until_it_heals(self, fleet, backend):
        prompt, reader = Prompt(64), fleet.open("Cache|", host=1, **SHORT_DEADLINE)
        prompt.save(fleet.open())
        assert prompt.hits(reader) == 64
        with backend.partitioned():
            assert_costs_only_a_recompute(prompt, reader)
        assert_service_resumes(fleet, reader)
