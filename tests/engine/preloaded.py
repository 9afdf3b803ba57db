"""What the process holds that `offline` forks its engines from."""

import gc
import os

os.environ["OMP_NUM_THREADS"] = "1"  # OpenMP's threads do not survive a fork

import vllm.entrypoints.llm
import vllm.model_executor.models.llama
import vllm.model_executor.models.registry
import vllm.utils.system_utils
from vllm.platforms import current_platform

import tests.engine.offline  # noqa: F401

if current_platform.is_cpu():
    import vllm.v1.worker.cpu_worker

    # Both would start a new interpreter, to keep apart from a GPU's driver.
    vllm.model_executor.models.registry._run_in_subprocess = lambda inspect: inspect()
    vllm.utils.system_utils._maybe_force_spawn = lambda: os.environ.update(
        VLLM_WORKER_MULTIPROC_METHOD="fork"
    )
    # It searches every module, and once serves all the forks.
    current_platform.register_triton_kernel_overrides()
    type(current_platform).register_triton_kernel_overrides = classmethod(lambda _: None)

gc.freeze()  # or each fork's first collection copies the whole heap
