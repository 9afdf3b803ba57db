import pytest

from harness.workspace import temporary_workspace


@pytest.fixture
def workspace():
    with temporary_workspace() as made:
        yield made


@pytest.fixture
def ucm_log(caplog, monkeypatch):
    """caplog for UCM's Python logger, which does not propagate, with its rate limits fresh."""
    from ucm.logger import init_logger

    monkeypatch.setattr("ucm._rate_limit._next_due", {})
    init_logger().addHandler(caplog.handler)
    yield caplog
    init_logger().removeHandler(caplog.handler)
