import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session", autouse=True)
def _own_cache_home(tmp_path_factory):
    """SGLang compiles its hash function once for all tests."""
    assert os.environ.get("UCM_LOOPBACK_ONLY"), (
        "SGLang listens on every address: run `make test-sglang`"
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCH_EXTENSIONS_DIR", str(Path(__file__).parents[2] / "build/sglang"))
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield
