import contextlib
import json

import pytest

from harness.cli import ucm
from harness.workspace import temporary_workspace
from tests.backends.support import Fleet


@pytest.fixture(scope="module")
def medium(request):
    """A running `BACKEND` of the test's module, shared by its tests."""
    with (
        temporary_workspace() as place,
        contextlib.closing(request.module.BACKEND(place.root)) as made,
    ):
        yield made


@pytest.fixture
def backend(medium, monkeypatch):
    for name, value in medium.environment().items():
        monkeypatch.setenv(name, value)
    medium.clear()
    return medium


@pytest.fixture
def fleet(backend, workspace):
    with contextlib.closing(Fleet(backend, workspace)) as made:
        yield made


@pytest.fixture
def run(fleet, workspace):
    """The `ucm` command, with the settings of the first store that the fleet opens."""
    first = fleet.config("Cache|")

    def with_config(*arguments, **more):
        file = workspace.root / "ucm.json"
        file.write_text(json.dumps({"ucm_connector_config": first | more}))
        return ucm(*arguments, "--config", file)

    return with_config
