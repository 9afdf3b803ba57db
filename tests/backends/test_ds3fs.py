import errno
import os
import subprocess
import sys
import threading
import time

import pytest

from harness.backends.ds3fs import Ds3fs
from tests.backends import conformance, test_nfs
from tests.backends.support import Prompt, eventually
from ucm._errors import StoreError

BACKEND = Ds3fs

LARGE = ([[5 << 20]], 1)


@pytest.fixture(autouse=True)
def library(backend, fleet):
    """Fails any test in which UCM breaks one of its rules, or leaves something of its open."""
    library = backend.library
    library.most_buffers = library.rings_made = library.most_in_flight = 0
    library.breach = b""
    yield library
    library.io_error = library.creation_error = 0
    fleet.close()
    assert library.breach.decode() == ""
    assert (library.files, library.buffers, library.rings) == (0, 0, 0)


class TestConformance(conformance.AnyTier, conformance.UnderADisk, conformance.WithAServer):
    pass


@pytest.mark.parametrize("call", ["save", "load"])
def test_a_record_has_several_requests_in_flight_on_rings_that_are_kept(fleet, library, call):
    prompt, store = Prompt(1, *LARGE, compresses=False), fleet.open()
    for _ in range(3):
        store.remove(prompt.layout, prompt.blocks).finish()
        prompt.save(store)
    if call == "load":
        library.most_in_flight = 0
        assert prompt.served_by(store) == {"DS3FS"}
    assert (library.most_in_flight, library.rings_made) == (8, 2)


def test_many_readers_share_bounded_memory_that_a_kill_would_not_leave(fleet, backend, library):
    prompt, store = Prompt(64, [[9000]], 1), fleet.open()
    prompt.save(store)
    with backend.stalled():
        load = prompt.start_load(store)
        eventually(lambda: library.files == 16)
        assert not load.wait(0.2)
    assert (prompt.checked(load) >= 0).all()
    assert (library.most_buffers, library.named_buffers) == (16, 0)


@pytest.mark.parametrize("call", ["dump", "start_load"])
def test_io_that_never_ends_is_given_up_with_its_buffer(fleet, backend, library, call):
    prompt, store = Prompt(1, *LARGE), fleet.open(timeout_ms=1000)
    if call == "start_load":
        prompt.save(fleet.open(host=1))
    others = library.buffers - 1
    with backend.stalled():
        assert (getattr(prompt, call)(store).results() < 0).all()
        eventually(lambda: (library.files, library.buffers) == (0, others))
    assert not prompt.target.any()
    assert len(backend.names()) == (call == "start_load")
    conformance.assert_service_resumes(fleet, store)


@pytest.mark.parametrize("above", ["", "Cache|"])
def test_io_that_ends_after_its_task_leaves_the_callers_memory_alone(
    fleet, backend, library, above
):
    prompt, store = Prompt(1, *LARGE), fleet.open(above)
    prompt.save(fleet.open(host=1))
    eventually(lambda: library.files == 0)
    library.most_in_flight = 0
    with backend.stalled():
        load = prompt.start_load(store)
        eventually(lambda: library.most_in_flight == 8)
        load.cancel()
        assert (load.results() < 0).all()
    eventually(lambda: library.files == 0)
    assert not prompt.target.any()
    assert (prompt.load(store) >= 0).all()


def test_closing_does_not_wait_for_a_daemon_that_hangs(fleet, backend, library):
    closing = threading.Thread(target=fleet.open(device="none").close)
    with backend.paused():
        closing.start()
        closing.join(30)
        assert not closing.is_alive()
    eventually(lambda: library.buffers == 0)


@pytest.mark.parametrize("closed_since", [0, 1])
def test_service_resumes_after_the_daemon_dies_with_io_in_flight(
    fleet, backend, library, closed_since
):
    """The library keeps the file's number, which the next file or its duplicate then gets."""
    prompt, writer = Prompt(4), fleet.open(host=1)
    prompt.save(writer)
    writer.close()
    store = fleet.open(timeout_ms=1000)
    eventually(lambda: test_nfs.scan_has_counted(backend, 1))
    others = [os.open(os.devnull, os.O_RDONLY) for _ in range(closed_since)]
    with backend.stalled():
        load = prompt.start_load(store)
        eventually(lambda: library.files > 0)
        backend.kill()
    try:
        assert (prompt.checked(load) < 0).all()
        eventually(lambda: library.files == 0)
    finally:
        backend.restart()
    for descriptor in others:
        os.close(descriptor)
    eventually(lambda: (prompt.load(store) >= 0).all(), 30)


class TestTwoHosts(test_nfs.CachingMounts):
    def test_a_replaced_record_loads_though_the_old_file_still_opens(self, fleet, backend):
        test_nfs.plant(backend, "claims/scan")
        prompt, reader = Prompt(4), fleet.open(host=1)
        prompt.save(fleet.open())
        (name,) = backend.names()
        record = backend.get(name)
        assert (backend.mounts[1] / name).exists()
        backend.delete(name)
        backend.put(name, record)
        assert prompt.served_by(reader) == {"DS3FS"}

    def test_ranks_follow_the_servers_clock_though_ctime_stands_still(self, fleet, backend):
        Prompt(4).save(fleet.open())
        (record,) = test_nfs.files(backend)
        assert abs(record.stat().st_mtime - time.time()) < test_nfs.HOUR

    def test_a_claim_is_kept_by_renewals_though_ctime_stands_still(self, fleet, backend):
        claim = test_nfs.plant(backend, "claims/scan")
        with backend.switch("ctimes_are_an_hour_old"):
            fleet.open().close()
        assert claim.exists()


def test_an_io_error_loses_no_record_and_publishes_none(fleet, backend, library):
    prompt, store = Prompt(1, *LARGE), fleet.open()
    prompt.save(store)
    library.io_error = errno.EIO
    assert prompt.load(store) == -errno.EIO
    with pytest.raises(StoreError):
        Prompt(1, *LARGE).save(store)
    library.io_error = 0
    assert len(list(backend.root.glob("ucm-v1/???/*"))) == 1
    assert (prompt.served_by(store), library.rings_made) == ({"DS3FS"}, 2)


def test_each_of_several_mounts_has_rings_of_its_own(fleet, backend):
    prompt, mounts = Prompt(64), [str(mount) for mount in backend.mounts]
    prompt.save(fleet.open(ds3fs_storage_backends=mounts))
    assert prompt.served_by(fleet.open(ds3fs_storage_backends=mounts[::-1])) == {"DS3FS"}


def test_upstreams_config_works(fleet, backend, library):
    upstream = {
        "store_pipeline": "Cache|Ds3fs",
        "storage_backends": [str(backend.mounts[0])],
        "io_direct": True,
        "stream_number": 4,
        "ior_entries": 1,
        "ior_depth": 1,
        "numa_id": -1,
        "ds3fs_storage_backends": None,
    }
    prompt = Prompt(8, [[400_000]])
    prompt.save(fleet.open(**upstream))
    assert len(backend.names()) == 2
    assert prompt.served_by(fleet.open(**upstream)) == {"DS3FS"}
    assert library.most_in_flight > 1


def test_a_directory_that_is_not_on_3fs_stops_start_up(fleet, workspace):
    with pytest.raises(StoreError, match=r"is not on 3FS: .* or use Posix or NFS"):
        fleet.open(ds3fs_storage_backends=str(workspace.disk))


def test_a_daemon_that_cannot_see_our_memory_stops_start_up(fleet, library):
    library.creation_error = errno.EINVAL
    with pytest.raises(StoreError, match="it must see this process's /dev/shm"):
        fleet.open()


def test_a_missing_library_stops_start_up(backend):
    settings = [("store_pipeline", "DS3FS"), *backend.settings().items()]
    script = f"from ucm._core import Store; Store({settings})"
    errors = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert "libhf3fs_api_shared.so" in errors
    assert "add its directory to LD_LIBRARY_PATH" in errors
