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
