import contextlib
import errno
import json
import os
import shutil
import struct
import subprocess
import sys
import time

import pytest

from harness.backends.nfs import Nfs, PosixOnFuse, build
from harness.workspace import temporary_workspace
from tests.backends import conformance
from tests.backends.support import Prompt, eventually
from ucm._errors import StoreError

BACKEND = Nfs

HOUR = 3600
BUDGET = 8 << 20  # some 75 records
SHAPE = ([[100_000]], 1)

HOST = f"""
import json, sys
from tests.backends.support import Prompt, eventually
from ucm._core import Blocks, Store
from ucm._errors import StoreError
from ucm._settings.store import native_settings

def saves(prompt):
    try:
        prompt.save(store)
    except StoreError:
        return False
    return True

store = Store(native_settings(json.loads(sys.argv[1])))
print(flush=True)
for line in sys.stdin:
    prompt = Prompt(len(line) // 32, *{SHAPE})
    prompt.blocks = Blocks(bytes.fromhex(line))
    eventually(lambda: saves(prompt))
store.close()
"""


class TestConformance(conformance.AnyTier, conformance.UnderADisk, conformance.WithAServer):
    pass


@pytest.fixture(scope="module")
def clock_shim(tmp_path_factory):
    return build("clock_shim.c", tmp_path_factory.mktemp("clock") / "shim.so", "-shared", "-fPIC")


@pytest.fixture
def budget(backend):
    return {f"{backend.tier.lower()}_capacity_gb": f"{BUDGET}B"}


@pytest.fixture
def start_host(fleet, budget, clock_shim):
    """A process with a pool and a clock of its own, which stores the prompts that it is sent."""
    started = []

    def start(host, lead=0):
        config = json.dumps(fleet.config("Cache|", host, unique_id=f"own{len(started)}", **budget))
        preload = f"{os.environ.get('LD_PRELOAD', '')} {clock_shim}"
        process = subprocess.Popen(
            [sys.executable, "-c", HOST, config],
            env=os.environ | {"LD_PRELOAD": preload, "UCM_CLOCK_LEAD": str(lead)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        started.append(process)
        assert process.stdout.readline()
        return process

    yield start
    for process in started:
        with process:
            process.kill()


def send(host, *prompts):
    host.stdin.writelines(f"{prompt.blocks.ids.hex()}\n" for prompt in prompts)
    host.stdin.close()
    return host


def files(backend):
    return list(backend.root.glob("ucm-v1/???/*"))


def stored_bytes(backend):
    with backend.paused():
        return sum(file.stat().st_size for file in files(backend))


def plant(backend, name):
    file = backend.root / "ucm-v1" / name
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(bytes(4096))
    return file


def scan_has_counted(backend, least):
    ledger = (backend.root / "ucm-v1/ledger").read_bytes()
    is_scanning = (backend.root / "ucm-v1/claims/scan").exists()
    return struct.unpack_from("<Q", ledger, 32)[0] >= least and not is_scanning


class CachingMounts:
    def test_the_mounts_do_cache_misses_and_hits(self, backend):
        file, seen = backend.root / "file", backend.mounts[1] / "file"
        assert not seen.exists()
        file.touch()
        assert not seen.exists()
        assert (backend.mounts[0] / "file").exists()
        file.unlink()
        assert (backend.mounts[0] / "file").exists()

    @pytest.mark.parametrize("before", ["no bucket", "the bucket", "a bucket since removed"])
    @pytest.mark.parametrize("call", ["lookup", "load"])
    def test_a_record_is_found_just_after_it_was_missed(self, fleet, backend, before, call):
        plant(backend, "claims/scan")  # a scan would change what its mount has cached
        prompt, writer, reader = Prompt(4), fleet.open(), fleet.open(host=1, device="none")
        loader = fleet.open(host=1)
        if before != "no bucket":
            prompt.save(writer)
            (record,) = files(backend)
            record.rename(record.with_name("keeps the bucket"))
        assert prompt.hits(reader) == 0
        if before == "a bucket since removed":
            shutil.rmtree(record.parent)
        prompt.save(writer)
        if call == "lookup":
            assert prompt.hits(reader) == 4
        assert prompt.served_by(loader) == {backend.tier}

    @pytest.mark.parametrize("with_its_bucket", [False, True])
    def test_a_hit_that_has_gone_costs_one_failed_load(self, fleet, backend, with_its_bucket):
        prompt, scheduler, worker = Prompt(4), fleet.open(host=1, device="none"), fleet.open(host=1)
        prompt.save(fleet.open())
        (record,) = files(backend)
        written = record.stat().st_mtime_ns
        assert prompt.hits(scheduler) == 4
        eventually(lambda: record.stat().st_mtime_ns > written)  # or that touch would notice
        shutil.rmtree(record.parent) if with_its_bucket else record.unlink()
        assert (prompt.load(worker) == -errno.ENOENT).all()
        assert prompt.hits(scheduler) == 0
        assert worker.stats().damaged_records == 0

    def test_a_record_that_another_host_has_replaced_loads(self, fleet, backend):
        prompt, writer, reader = Prompt(4), fleet.open(), fleet.open(host=1)
        for _ in range(2):
            prompt.save(writer)
            assert prompt.served_by(reader) == {backend.tier}
            writer.remove(prompt.layout, prompt.blocks).finish()

    @pytest.mark.parametrize("was_open", [False, True])
    def test_a_record_that_only_seems_to_be_there_is_written(self, fleet, backend, was_open):
        prompt, store = Prompt(4), fleet.open()
        prompt.save(store)
        assert prompt.served_by(store) == {backend.tier}
        (record,) = files(backend)
        record.rename(record.with_name(".nfs00000000000a")) if was_open else record.unlink()
        prompt.save(store)
        assert record.exists()

    def test_a_record_that_only_seems_to_be_missing_is_removed(self, fleet, backend):
        prompt, other = Prompt(4), fleet.open(host=1)
        assert prompt.hits(other) == 0
        prompt.save(fleet.open())
        other.remove(prompt.layout, prompt.blocks).finish()
        assert backend.names() == []

    def test_a_rename_that_works_but_reports_otherwise_is_a_save(self, fleet, backend):
        prompt = Prompt(8)
        with backend.switch("renames_are_sent_twice"):
            prompt.save(fleet.open())
        assert len(files(backend)) == 2
        assert prompt.served_by(fleet.open(host=1)) == {backend.tier}

    def test_hosts_may_list_other_mounts_in_another_order(self, fleet, backend):
        (key,) = backend.settings()
        prompt, mounts = Prompt(64), [str(mount) for mount in backend.mounts]
        readers = [fleet.open(**{key: mounts[::-1]}), fleet.open(host=1)]
        assert [prompt.hits(reader) for reader in readers] == [0, 0]
        prompt.save(fleet.open(**{key: mounts}))
        assert len(files(backend)) == prompt.records
        for reader in readers:
            assert (prompt.hits(reader), prompt.served_by(reader)) == (64, {backend.tier})


class TestTwoHosts(CachingMounts):
    @pytest.fixture(scope="class", params=[Nfs, PosixOnFuse])
    @classmethod
    def medium(cls, request):
        with temporary_workspace() as place, contextlib.closing(request.param(place.root)) as made:
            yield made

    def test_the_budget_holds_while_both_write(self, backend, start_host):
        hosts = [start_host(0), start_host(1)]
        for host in hosts:
            send(host, *(Prompt(20, *SHAPE) for _ in range(4)))
        most = 0
        while any(host.poll() is None for host in hosts):
            most = max(most, stored_bytes(backend))
            time.sleep(0.04)
        assert [host.returncode for host in hosts] == [0, 0]
        assert BUDGET * 0.7 < most <= BUDGET * 1.1

    def test_each_host_adds_to_what_the_other_has_charged(self, fleet, backend, budget):
        stores = [fleet.open(host=host, **budget) for host in (0, 1)]
        for store in stores * 4:
            Prompt(5, *SHAPE).save(store)
        eventually(lambda: scan_has_counted(backend, stored_bytes(backend)))

    def test_the_ledger_waits_for_a_live_host_but_not_for_a_dead_one(self, fleet, backend, budget):
        plant(backend, "abc/.nfs0001")
        store = fleet.open(**budget)
        eventually(lambda: scan_has_counted(backend, 4096))
        plant(backend, "claims/entry")
        dump = Prompt(1, *SHAPE).dump(store)
        assert not dump.wait(0.3)
        assert backend.names() == []
        with backend.switch("files_are_an_hour_old"):
            dump.finish()

    def test_a_save_that_waits_for_the_ledger_sees_it_freed(self, fleet, backend, budget):
        plant(backend, "abc/.nfs0001")
        store = fleet.open(**budget)
        eventually(lambda: scan_has_counted(backend, 4096))
        claim = plant(backend, "claims/entry")
        os.listdir(backend.mounts[0] / "ucm-v1/claims")
        dump = Prompt(1, *SHAPE).dump(store)
        assert not dump.wait(0.2)
        with backend.switch("directories_keep_times"):  # so no claim can be found to have lapsed
            claim.unlink()
            dump.finish()

    def test_eviction_goes_on_after_a_host_dies_in_its_scan(self, fleet, backend, budget):
        claim = plant(backend, "claims/scan")
        with backend.switch("files_are_an_hour_old"):
            fleet.open(**budget)
            eventually(lambda: not claim.exists())

    def test_a_record_that_another_host_has_just_used_is_not_evicted(self, fleet, backend, budget):
        used, writer = Prompt(20, *SHAPE), fleet.open(**budget)
        used.save(writer)
        records, written = files(backend), time.time_ns()
        Prompt(45, *SHAPE).save(writer)
        assert used.hits(fleet.open(host=1, device="none")) == 20
        eventually(lambda: all(record.stat().st_mtime_ns > written for record in records))
        for _ in range(25):
            with contextlib.suppress(StoreError):
                Prompt(1, *SHAPE).save(writer)
        eventually(lambda: stored_bytes(backend) <= BUDGET)
        assert all(record.exists() for record in records)

    def test_what_dead_hosts_leave_counts_and_goes_once_it_is_old(self, fleet, backend):
        names = [f"abc/abc{'0' * 29}.{'1' * 16}.tmp", "abc/.nfs000000000012d68700000001"]
        orphans, stranger = [plant(backend, name) for name in names], plant(backend, "abc/.nfsrc")
        fleet.open()
        eventually(lambda: scan_has_counted(backend, 3 * 4096))
        assert all(file.exists() for file in orphans)
        with backend.switch("files_are_an_hour_old"):
            fleet.open(host=1)
            eventually(lambda: files(backend) == [stranger])


class TestUnequalClocks:
    @pytest.mark.parametrize("leads", [(2 * HOUR, 0), (0, -2 * HOUR), (0, 72 * HOUR)], ids=str)
    def test_the_records_that_are_truly_older_go_first(self, fleet, start_host, leads):
        prompts = [Prompt(50, *SHAPE), Prompt(50, *SHAPE)]
        hosts = [start_host(host, lead) for host, lead in enumerate(leads)]
        for host, prompt in zip(hosts, prompts, strict=True):
            assert send(host, prompt).wait() == 0
        reader = fleet.open(device="none")
        assert prompts[1].hits(reader) == 50
        assert 0 < prompts[0].hits(reader) < 50

    def test_a_host_that_is_ahead_spares_a_write_in_progress(self, fleet, backend, start_host):
        def leaves_its_file():
            writer = fleet.open()
            Prompt(4).save(writer)
            writer.close()
            return files(backend)

        with backend.switch("renames_are_put_off"):
            eventually(leaves_its_file)
        (in_progress,) = files(backend)
        os.truncate(in_progress, BUDGET // 2)
        host = start_host(1, 2 * HOUR)
        eventually(lambda: not in_progress.exists() or scan_has_counted(backend, BUDGET // 2))
        assert in_progress.exists()
        assert send(host).wait() == 0
