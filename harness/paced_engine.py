"""vLLM's engine core, with asynchronous scheduling, over a worker that has a GPU's pace."""

import itertools
import pickle
import random
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from harness.scripted_platform import write_model  # isort: skip

import vllm.envs
from vllm import SamplingParams
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
    SupportsHMA,
)
from vllm.engine.arg_utils import EngineArgs
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor.abstract import Executor
from vllm.v1.request import Request

from harness.paced_worker import BLOCK_TOKENS, LAYERS, PacedWorker

_VOCABULARY, _POSITIONS = 128_000, 140_000


def prompt(seed: object, tokens: int) -> list[int]:
    return random.Random(str(seed)).choices(range(_VOCABULARY), k=tokens)


class _NoMetadata(KVConnectorMetadata): ...


class NullConnector(KVConnectorBase_V1, SupportsHMA):
    """Costs what vLLM spends on any connector."""

    def _do_nothing(self, *arguments: Any, **options: Any) -> None: ...

    start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = _do_nothing
    update_state_after_alloc = _do_nothing

    def get_num_new_matched_tokens(self, *arguments: Any) -> tuple[int, bool]:
        return 0, False

    def request_finished_all_groups(self, *arguments: Any) -> tuple[bool, None]:
        return False, None

    def build_connector_meta(self, step: Any) -> Any:
        return _NoMetadata()


class _Executor(Executor):
    def _init_executor(self) -> None:
        self.worker = PacedWorker(self.vllm_config)

    def collective_rpc(
        self, method: str, timeout: Any = None, args: Any = (), kwargs: Any = None, **_: Any
    ) -> list[Any]:
        return [getattr(self.worker, method)(*args, **kwargs or {})]

    def execute_model(self, step: Any, non_block: bool = False) -> Any:
        """A step is pickled, as it is for the workers of several GPUs."""
        self._output = self.worker.execute_model(pickle.loads(pickle.dumps(step)))
        return self._output

    def sample_tokens(self, grammar_output: Any, non_block: bool = False) -> Any:
        return self._output

    def check_health(self) -> None:
        """It cannot fail."""

    @classmethod
    def supports_async_scheduling(cls) -> bool:
        return True


class PacedEngine:
    def __init__(
        self,
        folder: Path,
        settings: Mapping[str, Any] | None,
        *,
        step_seconds: float,
        blocks: int,
        **arguments: Any,
    ) -> None:
        """With no `settings` for UCM, it has a connector that does nothing."""
        connector: dict[str, Any] = {
            "kv_connector": "UCMConnector" if settings else NullConnector.__name__,
            "kv_connector_module_path": None if settings else __name__,
            "kv_connector_extra_config": {"weights_id": "paced", **(settings or {})},
        }
        config = EngineArgs(
            model=write_model(
                folder, layers=LAYERS, heads=1, vocabulary=_VOCABULARY, positions=_POSITIONS
            ),
            skip_tokenizer_init=True,
            enforce_eager=True,
            dtype="float16",
            distributed_executor_backend=_Executor,
            block_size=BLOCK_TOKENS,
            num_gpu_blocks_override=blocks,
            enable_prefix_caching=True,
            kv_transfer_config=KVTransferConfig(kv_role="kv_both", **connector),
            **{"max_num_batched_tokens": 8192, "async_scheduling": True, **arguments},
        ).create_engine_config()
        self.core = EngineCore(config, _Executor, True)
        vllm.envs.disable_envs_cache()
        self.worker: PacedWorker = self.core.model_executor.worker
        self.worker.stream.step_seconds = step_seconds
        self._names = map(str, itertools.count())

    def close(self) -> None:
        self.core.scheduler.shutdown()
        self.worker.shutdown()

    def request(self, tokens: list[int], max_tokens: int) -> Any:
        """vLLM makes it, and hashes it for its own cache, on another thread than a step's."""
        parameters = SamplingParams(max_tokens=max_tokens, ignore_eos=True)
        hasher = self.core.request_block_hasher
        return Request(next(self._names), tokens, parameters, None, block_hasher=hasher)

    def step(self, *arrivals: Any) -> float:
        """Gives the seconds of this thread's CPU time, for the scheduler and the worker."""
        started = time.thread_time()
        for request in arrivals:
            self.core.add_request(request)
        self.outputs, executed = self.core.step_fn()
        self.core.post_step(executed)
        return time.thread_time() - started

    def run(self, steps: int) -> None:
        for _ in range(steps):
            self.step()

    def empty_own_cache(self) -> None:
        """vLLM's own call for that wants no request running."""
        pool = self.core.scheduler.kv_cache_manager.block_pool
        pool.evict_blocks({block.block_id for block in pool.blocks if not block.ref_cnt})

    def drain(self) -> None:
        while self.core.scheduler.has_requests() or self.core.batch_queue:
            self.step()

    def start(self, tokens: list[int]) -> tuple[int, int]:
        """Gives the steps that pass before a new request's first, and the tokens that it hit."""
        request, next_step = self.request(tokens, 1), self.worker.steps + 1
        self.step(request)
        while request.request_id not in self.worker.first_steps:
            self.step()
        first_step, hit = self.worker.first_steps[request.request_id]
        return first_step - next_step, hit
