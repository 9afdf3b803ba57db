import os
from pathlib import Path

import pytest

from harness.models import make_model
from harness.server import ENVIRONMENT, quick_flags
from harness.workspace import temporary_workspace
from tests.engine.support import complete, serving

_PATH = [str(Path(__file__).with_name("thrift")), os.environ.get("PYTHONPATH")]
os.environ.update(ENVIRONMENT, PYTHONPATH=os.pathsep.join(filter(None, _PATH)))


@pytest.fixture(scope="session", autouse=True)
def _own_cache_home(tmp_path_factory):
    """UCM's defaults go under XDG_CACHE_HOME, and must not reach the user's real cache."""
    with pytest.MonkeyPatch.context() as patch:
        home = tmp_path_factory.mktemp("cache")
        patch.setenv("XDG_CACHE_HOME", str(home))
        patch.setenv("VLLM_CACHE_ROOT", str(home / "vllm"))  # also where a test moves the other
        yield


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def cold(model):
    """Answers from a vLLM with no connector and no prefix cache."""
    flags = [*quick_flags(), "--no-enable-prefix-caching"]
    with temporary_workspace() as workspace, serving(model, flags, workspace, forks=True) as server:
        yield lambda prompt, **options: complete(server, prompt, **options)


@pytest.fixture(scope="class")
def class_workspace():
    with temporary_workspace() as workspace:
        yield workspace
