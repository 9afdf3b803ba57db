"""What is said of a server that does not start."""

import sys

import pytest

from harness.server import Service, StartError

_WORKER = "(Worker pid=2) ERROR 01-02 03:04:05 [executor.py:953] "
_WARNING = "(APIServer pid=1) WARNING 01-02 03:04:05 [utils.py:25] This can cause `OSError: 24`"


def failure_of(lines, folder):
    script = folder / "server.py"
    script.write_text(f"print(*{lines!r}, sep='\\n')")
    with (
        Service("It", [sys.executable, script], folder / "log", {}) as service,
        pytest.raises(StartError) as raised,
    ):
        service.wait_until_serving()
    return str(raised.value)


@pytest.mark.parametrize("prefix", [_WORKER, "(EngineCore pid=3) ", ""])
def test_a_cause_far_above_the_logs_end_is_named(prefix, tmp_path):
    cause = "RuntimeError: Cannot find any model weights"
    parents = ['  File "core.py", line 1, in run'] * 500
    message = failure_of([_WARNING, prefix + cause, *parents, "Exception: See above"], tmp_path)
    assert message.endswith(f"Exception: See above\nIts first error: {cause}")


def test_a_log_with_no_error_is_only_shown(tmp_path):
    assert failure_of([_WARNING], tmp_path) == f"It did not start. Its log ends:\n{_WARNING}"
