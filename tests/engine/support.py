import contextlib
import os
import random
import sys
import time
from dataclasses import dataclass
from importlib import metadata

import pytest

from harness.models import VOCABULARY
from harness.server import VLLM, Server

# What `make test-vllm` asked for.
VLLM_VERSION = os.environ.get("UCM_TEST_VLLM") or metadata.version("vllm").partition("+")[0]
FORKING_VLLM = [sys.executable, "-m", "tests.engine.forking_vllm"]
# Even an eager vLLM compiles helpers of its sampler, which takes longer than the rest of its start.
EAGER = {"TORCH_COMPILE_DISABLE": "1"}


def settings_of(workspace, **store):
    """These models compute so fast that any delay of a load would turn its hit into a recompute."""
    return workspace.settings(**store) | {"recompute_if_faster": False}


def prompt_of(seed, length):
    return random.Random(seed).choices(range(3, VOCABULARY), k=length)


@contextlib.contextmanager
def serving(model, flags, workspace, *, forks=False, python=sys.executable, **environment):
    """Removes the server's pool afterwards, wherever it is, so the next start has only files. One
    that `forks` starts in half the time, on any `python`, but not as a user's does."""
    log, environment = workspace.root / "vllm.log", {"VLLM_SERVER_DEV_MODE": "1", **environment}
    if "--enforce-eager" in flags:
        environment |= EAGER
    if forks:
        flags = [*flags, "--kv-cache-memory-bytes", "256M"]
    program = [python, *FORKING_VLLM[1:]] if forks else VLLM
    server = Server(str(model), flags, log, environment, program)
    try:
        with server:
            yield server.wait_until_serving()
    finally:
        server.remove_pools()


@dataclass
class Answer:
    tokens: list[int]
    logprobs: list[float]
    cached_tokens: int


def complete(server, prompt, max_tokens=4, **more):
    body = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
    reply = server.post(
        "/v1/completions", {**body, "logprobs": 1, "return_token_ids": True, **more}
    )
    (choice,) = reply["choices"]
    cached = (reply["usage"].get("prompt_tokens_details") or {}).get("cached_tokens", 0)
    return Answer(choice["token_ids"], choice["logprobs"]["token_logprobs"], cached)


def assert_same(answer, cold_answer):
    assert answer.tokens == cold_answer.tokens
    assert answer.logprobs == pytest.approx(cold_answer.logprobs, abs=2e-4)


def assert_answer(answer, cold_answer, cached_tokens):
    assert_same(answer, cold_answer)
    assert answer.cached_tokens == cached_tokens


def assert_differs(answer, other):
    """By far more than `assert_same` lets pass."""
    assert answer.logprobs != pytest.approx(other.logprobs, abs=0.05)


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def wait_for_records(workspace, count):
    eventually(lambda: len(workspace.records()) == count)
