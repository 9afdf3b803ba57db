"""What UCM leaves to the rest of the host. Each case is a process with mounts of its own."""

import json
import os
import subprocess
import sys
import textwrap

import pytest

MIB = 1 << 20
START = """
import json, os, shutil, subprocess, sys, time
from pathlib import Path
import numpy as np
from ucm._core import Blocks, Layout, Memory, Store

MIB = 1 << 20

def mount_tmpfs(path, mib):
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={mib}m", "tmpfs", path], check=True)

def open_store(**settings):
    return Store({"storage_backends": "kv", "device": "host", **settings}.items())

def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)

def report(value):
    print(json.dumps(value), flush=True)
    os._exit(0)
"""


@pytest.fixture
def run(tmp_path):
    def reported_by(*parts):
        as_root = ["--map-root-user"] if os.geteuid() else []
        program = START + "".join(map(textwrap.dedent, parts))
        command = ["unshare", *as_root, "--mount", sys.executable, "-c", program]
        return json.loads(subprocess.check_output(command, cwd=tmp_path))

    return reported_by


def in_cgroup(membership, files):
    return f"""
        mount_tmpfs("/dev/shm", 16384)
        mount_tmpfs("/sys/fs/cgroup", 1)
        for name, text in {files!r}.items():
            Path("/sys/fs/cgroup", name).parent.mkdir(parents=True, exist_ok=True)
            Path("/sys/fs/cgroup", name).write_text(f"{{text}}\\n")
        Path("own").write_text({membership!r})
        subprocess.run(["mount", "--bind", "own", f"/proc/{{os.getpid()}}/cgroup"], check=True)
    """


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/\n", {"memory.max": 256 * MIB}),
        ("0::/a.slice/b:c.service\n", {"a.slice/b:c.service/memory.high": 256 * MIB}),
        (
            "0::/job/step/task\n",
            {
                "job/memory.max": 1024 * MIB,
                "job/memory.stat": f"anon {512 * MIB}\nfile {512 * MIB}\nshmem {256 * MIB}",
                "job/step/memory.max": 512 * MIB,
                "job/step/task/memory.max": "max",
            },
        ),
        (
            "5:cpu:/other\n4:blkio,memory:/slurm/job/step\n0::/\n",
            {
                "memory/slurm/job/memory.limit_in_bytes": 384 * MIB,
                "memory/slurm/job/memory.stat": f"rss 0\ntotal_rss {128 * MIB}",
                "memory/slurm/job/step/memory.limit_in_bytes": 2**63 - 4096,
            },
        ),
        ("4:memory:/docker/1f/unit\n", {"memory/unit/memory.limit_in_bytes": 256 * MIB}),
        ("4:memory:/pod/1f\n", {"memory/memory.stat": f"hierarchical_memory_limit {256 * MIB}"}),
    ],
    ids=["root", "high", "ancestor", "v1", "v1 mounted in part", "v1 ancestor out of sight"],
)
def test_the_default_cache_is_a_quarter_of_what_the_tightest_cgroup_leaves(run, membership, files):
    program = "report(open_store(device='none').stats().cache_capacity_bytes)"
    assert 60 * MIB < run(in_cgroup(membership, files), program) <= 64 * MIB


VLLMS_LARGEST_QUEUE = 241 * MIB
GROWN = """
    def grown(store):
        eventually(lambda: (at := store.stats()).cache_ready_bytes >= at.cache_capacity_bytes)
        return store.stats().cache_capacity_bytes

    def free():
        return shutil.disk_usage("/dev/shm").free

    def leave_a_pool(**settings):
        if (child := os.fork()) == 0:
            store = open_store(**settings)
            grown(store)
            os._exit(0)
        os.waitpid(child, 0)
"""


@pytest.mark.parametrize(
    ("size", "settings"), [(400, {}), (260, {}), (600, {"cache_buffer_capacity_gb": "32"})]
)
def test_a_left_over_pool_leaves_vllm_the_room_to_restart(run, size, settings):
    program = f"""
        mount_tmpfs("/dev/shm", {size})
        leave_a_pool(**{settings})
        report(free())
    """
    assert VLLMS_LARGEST_QUEUE < run(GROWN, program) < (size - 1) * MIB


@pytest.mark.parametrize(
    "start",
    [
        "open_store(store_pipeline='Posix').close()",
        "from ucm._shared_memory import *; reclaim_pools(pool_directory([]))",
    ],
    ids=["a store", "the plug-in"],
)
def test_a_left_over_pool_makes_way_once_others_have_taken_that_room(run, start):
    program = f"""
        mount_tmpfs("/dev/shm", 280)
        os.environ.pop("UCM_CONFIG_FILE", None)
        leave_a_pool(cache_buffer_capacity_gb="20MiB")
        pools = []
        for taken in (1, 30):
            Path("/dev/shm/other").write_bytes(bytes(taken * MIB))
            {start}
            pools.append(len([*Path("/dev/shm").glob("ucm-pool-*")]))
        report(pools)
    """
    assert run(GROWN, program) == [1, 0]


def test_pools_that_start_together_count_each_other_and_the_engines_untouched_queues(run):
    program = """
        from concurrent.futures import ThreadPoolExecutor
        mount_tmpfs("/dev/shm", 4096)
        with open("/dev/shm/queues", "wb") as queues:
            queues.truncate(2048 * MIB)
        with ThreadPoolExecutor(6) as threads:
            stores = [*threads.map(lambda id: open_store(unique_id=id, device="none"), "abcdef")]
        report([store.stats().cache_capacity_bytes for store in stores])
    """
    sizes = run(program)
    assert min(sizes) > 0
    assert sum(sizes) < 2048 * MIB


def test_pools_that_have_yet_to_grow_count_against_a_cgroups_limit(run):
    program = """
        settings = {"cache_buffer_capacity_gb": "32", "device": "none"}
        stores = [open_store(unique_id=name, **settings) for name in "ab"]
        report(sum(store.stats().cache_capacity_bytes for store in stores))
    """
    assert run(in_cgroup("0::/\n", {"memory.max": 256 * MIB}), program) < 256 * MIB


@pytest.mark.parametrize(
    "take",
    [
        "with open('/dev/shm/other', 'wb') as file: os.posix_fallocate(file.fileno(), 0, 99 * MIB)",
        "Path('/sys/fs/cgroup/memory.stat').write_text(f'anon {1000 * MIB}')",
    ],
    ids=["shared memory", "memory"],
)
def test_a_pool_stops_growing_when_others_take_what_was_spare(run, take):
    program = f"""
        mount_tmpfs("/dev/shm", 380)
        scheduler = open_store(device="none")
        planned = scheduler.stats().cache_capacity_bytes
        {take}
        layout, page = Layout([[MIB]]), np.ones(MIB, np.uint8)
        writer = open_store(store_pipeline="Posix")
        writer.dump(layout, Blocks(bytes(16)), Memory(np.uint64([page.ctypes.data]))).finish()
        scheduler.pin(layout, Blocks(bytes(16))).results()
        report([planned > 0, scheduler.stats().cache_capacity_bytes])
    """
    assert run(in_cgroup("0::/\n", {"memory.max": 1024 * MIB}), program) == [True, 0]


ON_A_SMALL_DISK = """
    os.mkdir("kv")
    mount_tmpfs("kv", 40)
    layout, page = Layout([[MIB // 8]]), np.ones(MIB // 8, np.uint8)

    def save(store, count):
        made = [Blocks(os.urandom(16)) for _ in range(count)]
        for blocks in made:
            store.dump(layout, blocks, Memory(np.uint64([page.ctypes.data]))).results()
        return made

    def hits(store, saved):
        return sum(int(store.lookup(layout, blocks).results()[0] >= 0) for blocks in saved)

    def free():
        return shutil.disk_usage("kv").free

    def take(size):
        with open("kv/other", "ab") as file:
            file.write(bytes(size))
"""


@pytest.mark.parametrize("settings", [{}, {"posix_capacity_gb": "0"}])
def test_a_disk_that_others_fill_keeps_its_floor_and_the_newest_records(run, settings):
    program = f"""
        store = open_store(store_pipeline="Posix", **{settings})
        take(28 * MIB)
        least = min(save(store, 1) and free() for _ in range(150))
        report([least, hits(store, save(store, 20))])
    """
    least, kept = run(ON_A_SMALL_DISK, program)
    assert least >= 2 * MIB
    assert kept == 20


def test_an_idle_store_gives_a_full_disk_its_floor_back_from_its_oldest_records(run):
    program = """
        store = open_store(store_pipeline="Posix")
        oldest, _, newest = (save(store, count) for count in (10, 80, 10))
        take(free())
        eventually(lambda: free() >= 2 * MIB)
        report([hits(store, oldest), hits(store, newest)])
    """
    assert run(ON_A_SMALL_DISK, program) == [0, 10]


def test_nothing_is_stored_below_the_floor_until_there_is_room_again(run):
    program = """
        store = open_store(store_pipeline="Posix")
        take(free() - MIB)
        refused = hits(store, save(store, 2))
        os.unlink("kv/other")
        report([refused, hits(store, save(store, 2))])
    """
    assert run(ON_A_SMALL_DISK, program) == [0, 2]


def test_the_queues_that_killed_engines_left_do_not_take_all_the_room(run):
    program = """
        from ucm._shared_memory import room_for_a_pool

        mount_tmpfs("/dev/shm", 6144)
        for number in range(40):
            with open(f"/dev/shm/psm_{number}", "w") as queue:
                queue.truncate(160 * MIB)
        report(room_for_a_pool("/dev/shm"))
    """
    assert run(program) > 1024 * MIB
