"""Upstream's ways to patch vLLM, on a stand-in for it: its worker takes long to import."""

import subprocess
import sys

import pytest

WORKER = """
class Worker:
    model_runner = "runner"

    def execute_model(self, scheduler_output):
        from ucm.integration.vllm._patches.worker_steps import current
        return current.scheduler_output, current.runner
"""
FACTORY = """
class KVConnectorFactory:
    _registry = {}

    @classmethod
    def register_connector(cls, name, *place):
        if cls._registry.setdefault(name, place) is not place:
            raise ValueError(name)
"""
IMPORT = "from vllm.v1.worker.gpu_worker import Worker"
CHECK = """
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
assert "UCMConnector" in KVConnectorFactory._registry
assert Worker().execute_model("step") == ("step", "runner")
assert not hasattr(Worker.execute_model.__wrapped__, "__wrapped__")
assert sys.meta_path == finders
"""


def run(folder, *lines, worker=WORKER):
    files = {
        "v1/worker/gpu_worker": worker,
        "distributed/kv_transfer/kv_connector/factory": FACTORY,
    }
    for name, text in {"__init__": "", **files}.items():
        file = folder / "vllm" / f"{name}.py"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    start = ["import sys", "from ucm.integration.vllm.patch.apply_patch import *"]
    program = "\n".join([*start, "finders = list(sys.meta_path)", *lines])
    return subprocess.run(
        [sys.executable, "-c", program], cwd=folder, capture_output=True, text=True, check=False
    )


@pytest.mark.parametrize(
    "lines",
    [
        ["apply_all_patches()", "ensure_patches_applied()", IMPORT],
        [*["install_import_hook()"] * 2, "assert 'vllm' not in sys.modules", IMPORT],
        [IMPORT, "install_import_hook()"],
    ],
    ids=["at once", "before the import", "after the import"],
)
def test_vllm_is_patched_once(tmp_path, lines):
    ran = run(tmp_path, *lines, CHECK)
    assert ran.returncode == 0, ran.stderr


def test_a_worker_of_an_unknown_kind_is_refused(tmp_path):
    ran = run(tmp_path, "apply_all_patches()", worker=WORKER.replace("self, sch", "self, x, sch"))
    assert "does not know how this vLLM's workers take a step" in ran.stderr
