import contextlib

import pytest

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
