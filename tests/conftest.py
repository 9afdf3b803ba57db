import pytest

from harness.workspace import temporary_workspace


@pytest.fixture
def workspace():
    with temporary_workspace() as made:
        yield made


@pytest.fixture
def ucm_log(caplog):
    """caplog for UCM's Python logger, which does not propagate."""
    from ucm.logger import init_logger

    init_logger().addHandler(caplog.handler)
    yield caplog
    init_logger().removeHandler(caplog.handler)
