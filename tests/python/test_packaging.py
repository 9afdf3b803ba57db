"""What the built wheel needs of a machine, and what its library asks of the system."""

import os
import re
import socket
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy
import pytest

from harness import NO_AWS_ACCOUNT
from tests.packages import ROOT, UV, made_wheel, new_environment, output_of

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
    _.* | (EVP|SHA256|OPENSSL)_.* | HMAC
    | dl(open|sym|error) | mem(chr|cmp|cpy|mem|move|set) | str(?!dup).*
    | localtime_r | clock_gettime | nanosleep | get(e[ug]id|pid|env|auxval|pagesize) | stderr
    | free | closedir | dirfd | fclose | fgets | munmap | munlock | sigfillset | inotify_rm_watch
    | pthread_(mutex_.*|cond.*|once|join|sigmask|atfork) | .*printf | qsort | bcmp
    | explicit_bzero | inet_pton | gai_strerror | freeaddrinfo
"""
# These set no errno. Real servers and wrong certificates make them fail, in tests/backends.
CONNECTING = r"(SSL|TLS|BIO|ERR|X509)_|getaddrinfo"
RELEASES = {("sys.c", "close"), ("sys.c", "fcntl")}  # of descriptors and of their locks


@pytest.fixture(scope="module")
def wheel():
    return made_wheel()


@pytest.fixture(scope="module")
def library(wheel, tmp_path_factory):
    place = tmp_path_factory.mktemp("wheel")
    zipfile.ZipFile(wheel).extractall(place)
    return place / "ucm/libucmkv.so"


def imports_of(library):
    lines = output_of("nm", "--dynamic", "--undefined-only", library).splitlines()
    return {line.split()[-1].partition("@")[0] for line in lines}


def test_the_wheel_is_tied_to_no_python_and_no_torch(wheel, library):
    assert "-py3-none-manylinux_" in wheel.name
    needed = re.findall(r"\(NEEDED\).*\[(?:lib)?([a-z]+)", output_of("readelf", "-d", library))
    assert {"c", "crypto", "ssl", "sqlite"} == set(needed) - {"dl", "pthread", "ld"}
    assert [name for name in imports_of(library) if name.startswith(("Py", "_Py", "_Z"))] == []


def test_the_wheel_carries_every_library_but_glibc_with_its_licence(library):
    found = dict(re.findall(r"(\S+) => (\S+)", output_of("ldd", library)))
    unpacked = library.parents[1]
    outside = {name for name, path in found.items() if not Path(path).is_relative_to(unpacked)}
    assert outside <= {"libc.so.6", "libm.so.6", "libdl.so.2", "libpthread.so.0"}
    carried = {each.name.partition("-")[0] for each in unpacked.glob("*.libs/*")}
    assert carried == {"libcrypto", "libssl", "libsqlite3"}
    (licences,) = unpacked.glob("*.dist-info/licenses")
    assert (licences / "LICENSE").read_text() == (ROOT / "LICENSE").read_text()
    assert "OpenSSL" in (licences / "libssl-dev").read_text()
    assert "sqlite" in (licences / "libsqlite3-dev").read_text()
    assert "hiredis" in (licences / "libhiredis-dev").read_text()


def test_the_wheel_carries_what_nvrtc_compiles(wheel):
    for source in ("python/ucm/sparse/kernels.cu", "src/sparse/types.h"):
        carried = zipfile.ZipFile(wheel).read(f"ucm/sparse/{Path(source).name}")
        assert carried == (ROOT / source).read_bytes()


@pytest.fixture
def installed(wheel, tmp_path):
    """Runs a program with only the wheel, NumPy and botocore: no compiler, and no torch."""
    bare = {"PATH": "", "HOME": str(tmp_path), **NO_AWS_ACCOUNT}
    python, site = new_environment(tmp_path / "venv")
    flags = ["--offline", "--no-index", "--no-deps", "--no-build"]
    output_of(UV, "pip", "install", *flags, "--python", python, wheel, env=bare)
    for name in ("numpy", "botocore", "dateutil", "jmespath", "urllib3"):
        for part in Path(numpy.__file__).parents[1].glob(f"{name}*"):
            os.symlink(part, site / part.name)

    def run(*program, **environment):
        return output_of(python, "-c", *program, env=bare | environment, cwd=tmp_path)

    return run


def test_the_wheel_installs_offline_with_no_compiler_and_its_processes_share_kv(
    installed, workspace
):
    config = workspace.store_config(device="host", block_size=4096, cache_buffer_capacity_gb="2MiB")
    program = ROUND_TRIP.format(config=config)
    for action, seed in (("dump", {}), ("load", {"PYTHONHASHSEED": "7"})):
        assert int(installed(program, action, **seed)) == sum(range(1024))


def test_an_ordinary_install_brings_botocore_and_the_extra_brings_mooncake_for_cuda_13(library):
    (metadata,) = library.parents[1].glob("*.dist-info/METADATA")
    required = re.findall(r"^Requires-Dist: ([\w-]+)[^;\n]*(.*)", metadata.read_text(), re.M)
    assert ("botocore", "") in required
    mooncake = [name for name, marker in required if "mooncake" in marker]
    assert mooncake == ["mooncake-transfer-engine-cuda13"]


def test_the_wheel_signs_and_sends_s3_requests_through_the_hosts_libcurl(installed, tmp_path):
    profile = tmp_path / "credentials"
    profile.write_text("[default]\naws_access_key_id = unused\naws_secret_access_key = unused\n")
    with socket.create_server(("127.0.0.1", 0)) as server:
        config = {
            "store_pipeline": "S3",
            "device": "none",
            "s3_endpoint": f"http://127.0.0.1:{server.getsockname()[1]}",
            "s3_url": "s3://kv/cache",
            "timeout_ms": "1000",
        }
        program = f"from ucm._core import Store; Store({list(config.items())}).close()"
        installed(program, AWS_SHARED_CREDENTIALS_FILE=str(profile))
        server.setblocking(False)
        with server.accept()[0] as connection:
            assert b"AWS4-HMAC-SHA256 Credential=unused/" in connection.recv(65536)


def test_the_wheel_speaks_to_valkey_with_a_hiredis_that_it_does_not_export(installed, library):
    assert "redis" not in output_of("nm", "--dynamic", library)
    with socket.create_server(("127.0.0.1", 0)) as server:
        config = {
            "store_pipeline": "Valkey",
            "device": "none",
            "valkey_url": f"valkey://127.0.0.1:{server.getsockname()[1]}",
            "timeout_ms": "100",
        }
        installed(f"from ucm._core import Store; Store({list(config.items())}).close()")
        server.setblocking(False)
        with server.accept()[0] as connection:
            assert b"$5\r\nHELLO\r\n" in connection.recv(65536)


def test_the_sources_build_without_hiredis(tmp_path):
    flags = ["-D_GNU_SOURCE", "-DUCM_HAS_HIREDIS=0", "-Iinclude", "-Isrc", "-shared", "-fPIC"]
    output_of(
        "cc", *flags, *ROOT.glob("src/tier/valkey/*.c"), "-o", tmp_path / "valkey.so", cwd=ROOT
    )
    imports = imports_of(tmp_path / "valkey.so")
    assert [name for name in imports if re.search("redis|Reply", name)] == []


def test_every_call_that_can_fail_passes_the_seam(library):
    fallible = {
        re.sub("64$", "", name)
        for name in imports_of(library)
        if not re.fullmatch(NEVER_FAIL, name, re.VERBOSE)
        and not name.startswith("sqlite3_")  # test_answers.c fails SQLite's own calls
        and not re.match(CONNECTING, name)
    }
    assert {"mmap", "pthread_create", "calloc", "preadv"} <= fallible
    bare_call = re.compile(rf"(?<![\w>.])({'|'.join(fallible)})\(")
    assert [
        (source.name, name)
        for source in sorted(ROOT.glob("src/**/*.[ch]"))
        for name in bare_call.findall(source.read_text())
        if (source.name, name) not in RELEASES
    ] == []


def test_gpu_checks_other_parts_need_none_of_the_engines_packages():
    program = """
import importlib, pathlib, sys
sys.modules.update(dict.fromkeys(["vllm", "pydantic", "yaml", "transformers", "matplotlib"]))
for test in pathlib.Path("tests/gpu").glob("test_*.py"):
    importlib.import_module(f"tests.gpu.{test.stem}")
from bench.gpu import copies, main, part, pipeline, rerope, sparse
"""
    subprocess.run([sys.executable, "-c", program], check=True, cwd=ROOT)
