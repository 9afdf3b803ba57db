"""These tests drive vLLM's real engine core and scheduler, with scripted workers under them.

They need a process of their own, because they give vLLM a platform of their own.
"""

import harness.scripted_platform  # noqa: F401  # isort: skip

import os
import random
from collections import defaultdict

import pytest
import vllm


def pytest_report_header():
    return f"vLLM {vllm.__version__}"


def pytest_collection_modifyitems(config, items):
    """UCM_TEST_CASES, such as `0.31.0=6 0.36.0=36`, caps the cases of each test on a version."""
    caps = dict(each.split("=") for each in os.environ.get("UCM_TEST_CASES", "").split())
    if not (cap := int(caps.get(vllm.__version__.partition("+")[0], 0))):
        return
    cases = defaultdict(list)
    for item in items:
        cases[item.nodeid.partition("[")[0]].append(item)
    sample = random.Random(vllm.__version__).sample
    kept = {item for each in cases.values() for item in sample(each, min(cap, len(each)))}
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]


@pytest.fixture(autouse=True)
def _own_cache_home(workspace, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(workspace.root))


@pytest.fixture
def prompt_lookups(monkeypatch):
    """For tests that count steps: on a busy machine, a lookup would outlast its step."""
    monkeypatch.setattr("ucm._prefix.scheduler.search._WAIT_SECONDS", 60)
    monkeypatch.setattr("ucm.integration.vllm._sparse.blend.chunks._WAIT_SECONDS", 60)


@pytest.fixture
def engine_class():
    from tests.scheduler.engine import Engine

    return Engine


@pytest.fixture
def start(workspace, engine_class):
    """Starts engines on one store. Each start stops the engine before it."""
    engines = []

    def start_engine(*arguments, **options):
        if engines:
            engines.pop().stop()
        engines.append(engine_class(workspace, *arguments, **options))
        return engines[0]

    yield start_engine
    for engine in engines:
        engine.stop()
