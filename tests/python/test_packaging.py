"""What the built wheel needs of a machine, and what its library asks of the system."""

import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy
import pytest

ROOT = Path(__file__).parents[2]
UV = Path(sys.executable).with_name("uv")

ROUND_TRIP = """
import sys, numpy, ucm
from ucm.store.factory_v1 import UcmConnectorFactoryV1
from ucm._ids import block_ids, namespace
assert ucm.__file__.startswith(sys.prefix), ucm.__file__
store = UcmConnectorFactoryV1.create_connector("UcmPipelineStore", {config!r})
ids = [block_ids(namespace(dict(model=b"tiny")), range(16), 16)]
page = numpy.arange(1024, dtype=numpy.uint32) if sys.argv[1] == "dump" else numpy.zeros(1024, "I")
store.wait(getattr(store, sys.argv[1] + "_data")(ids, [0], [[page.ctypes.data]]))
print(page.sum())
"""

# These compute, or cannot fail, or give something back.
NEVER_FAIL = r"""
    _.* | (EVP|SHA256)_.* | dl(open|sym|error) | mem(chr|cmp|cpy|move|set) | bcmp | str(?!dup).*
    | localtime_r | clock_gettime | nanosleep | get(e[ug]id|pid|env|auxval|pagesize) | stderr
    | free | closedir | dirfd | fclose | fgets | munmap | munlock | sigfillset | inotify_rm_watch
    | pthread_(mutex_.*|cond.*|once|join|sigmask|atfork) | .*printf | qsort
"""
RELEASES = {("sys.c", "close"), ("sys.c", "fcntl")}  # of descriptors and of their locks


def output_of(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    place = tmp_path_factory.mktemp("wheel")
    flags = ["--wheel", "--offline", "--no-build-isolation", f"-Cbuild-dir={place / 'build'}"]
    output_of(UV, "build", *flags, "--python", sys.executable, "--out-dir", place, ROOT)
    (built,) = place.glob("*.whl")
    return built


@pytest.fixture(scope="module")
def library(wheel):
    return zipfile.ZipFile(wheel).extract("ucm/libucmkv.so", wheel.parent)


def imports_of(library):
    lines = output_of("nm", "--dynamic", "--undefined-only", library).splitlines()
    return {line.split()[-1].partition("@")[0] for line in lines}


def test_the_wheel_is_tied_to_no_python_and_no_torch(wheel, library):
    assert "-py3-none-" in wheel.name
    needed = re.findall(r"\(NEEDED\).*\[(?:lib)?([a-z]+)", output_of("readelf", "-d", library))
    assert {"c", "crypto"} <= set(needed) <= {"c", "crypto", "dl", "pthread", "ld"}
    assert [name for name in imports_of(library) if name.startswith(("Py", "_Py", "_Z"))] == []


def test_the_wheel_carries_what_nvrtc_compiles(wheel):
    for source in ("python/ucm/sparse/kernels.cu", "src/sparse/types.h"):
        carried = zipfile.ZipFile(wheel).read(f"ucm/sparse/{Path(source).name}")
        assert carried == (ROOT / source).read_bytes()


def test_the_wheel_installs_offline_with_no_compiler_and_its_processes_share_kv(
    wheel, workspace, tmp_path
):
    bare = {"PATH": "", "HOME": str(tmp_path)}
    python = tmp_path / "venv/bin/python"
    output_of(UV, "venv", "--offline", "--python", sys.executable, tmp_path / "venv", env=bare)
    flags = ["--offline", "--no-index", "--no-deps", "--no-build"]
    output_of(UV, "pip", "install", *flags, "--python", python, wheel, env=bare)
    (site,) = tmp_path.glob("venv/lib/*/site-packages")
    for part in Path(numpy.__file__).parents[1].glob("numpy*"):
        os.symlink(part, site / part.name)

    config = workspace.store_config(device="host", block_size=4096, cache_buffer_capacity_gb="2MiB")
    program = ROUND_TRIP.format(config=config)
    for action, seed in (("dump", {}), ("load", {"PYTHONHASHSEED": "7"})):
        printed = output_of(python, "-c", program, action, env=bare | seed, cwd=tmp_path)
        assert int(printed) == sum(range(1024))


def test_every_call_that_can_fail_passes_the_seam(library):
    fallible = {
        re.sub("64$", "", name)
        for name in imports_of(library)
        if not re.fullmatch(NEVER_FAIL, name, re.VERBOSE)
    }
    assert {"mmap", "pthread_create", "calloc", "preadv"} <= fallible
    bare_call = re.compile(rf"(?<![\w>.])({'|'.join(fallible)})\(")
    assert [
        (source.name, name)
        for source in sorted(ROOT.glob("src/*/*.[ch]"))
        for name in bare_call.findall(source.read_text())
        if (source.name, name) not in RELEASES
    ] == []


def test_gpu_check_needs_none_of_the_engines_packages():
    program = """
import importlib, pathlib, sys
sys.modules.update(dict.fromkeys(["vllm", "pydantic", "yaml", "transformers", "matplotlib"]))
for test in pathlib.Path("tests/gpu").glob("test_*.py"):
    importlib.import_module(f"tests.gpu.{test.stem}")
import bench.device_main
"""
    subprocess.run([sys.executable, "-c", program], check=True, cwd=ROOT)
