"""The main job as a new user meets it: a new vLLM, UCM's wheel, an empty home and no settings."""

import contextlib

import pytest

from harness.hub import serving_hub
from harness.models import make_model
from harness.server import Lookup, Server, has_gpu
from tests.engine.support import VLLM_VERSION, assert_same, complete, prompt_of
from tests.packages import ROOT, UV, made_wheel, output_of

MODEL, PROMPT = "example/tiny", prompt_of("first run", 390)
# Or vLLM would reach beyond loopback.
PRIVATE = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
# Or it would want nine tenths of the machine's memory to be free.
ON_A_CPU = {"VLLM_CPU_KVCACHE_SPACE": "1"}


@pytest.fixture
def environment(tmp_path):
    place = tmp_path / "environment"
    output_of(ROOT / "scripts/make-vllm-environment", place, VLLM_VERSION)
    output_of(UV, "pip", "install", "--python", place / "bin/python", "--no-deps", made_wheel())
    return place


@pytest.fixture
def hub(tmp_path):
    with serving_hub(MODEL, make_model(tmp_path / "published", dtype="bfloat16")) as url:
        yield url


@contextlib.contextmanager
def ucm_serve(environment, home, hub):
    variables = {"HOME": home, "PATH": "/usr/bin:/bin", "HF_ENDPOINT": hub}
    variables |= PRIVATE | ({} if has_gpu() else ON_A_CPU)
    only_those = ["env", "-i", f"-C{home}", *(f"{name}={each}" for name, each in variables.items())]
    server = Server(MODEL, [], home / "vllm.log", vllm=[*only_those, f"{environment}/bin/ucm"])
    try:
        with server:
            yield server.wait_until_serving()
    finally:
        server.remove_pools()


def test_a_server_starts_downloads_answers_restarts_and_hits(environment, hub, workspace):
    home = workspace.root
    with ucm_serve(environment, home, hub) as server:
        assert server.get("/version") == {"version": VLLM_VERSION}
        (library,) = server.libraries()
        assert library.is_relative_to(environment)
        complete(server, PROMPT)
        blocks = server.last_lookup().total
        assert server.last_lookup() == Lookup(blocks, local=0, external=0)
        # In bfloat16, only an answer that computes the same tokens has the same rounding.
        from_vllms_cache = complete(server, PROMPT)

    (weights,) = home.glob(".cache/huggingface/hub/*/snapshots/*/model.safetensors")
    assert weights.resolve().is_relative_to(home / ".cache/huggingface/hub/blobs")

    with ucm_serve(environment, home, hub) as server:
        assert_same(complete(server, PROMPT), from_vllms_cache)
        assert server.last_lookup() == Lookup(blocks, local=0, external=blocks)
        assert server.last_load() == {"Posix": blocks}
        assert "by the native path" in server.log()
