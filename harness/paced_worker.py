"""A stand-in for a GPU's worker. Its steps take a stated time and compute nothing, and the code
that calls the connector is that of vLLM's GPU model runner."""

import inspect
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from vllm.distributed.kv_transfer import kv_transfer_state
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.v1 import kv_cache_interface as kv
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker.gpu.kv_connector import ActiveKVConnector
from vllm.v1.worker.utils import allocate_kv_cache

from ucm._core import Results
from ucm._transfer.path import Transfer

LAYERS, BLOCK_TOKENS = 32, 16


class Stream:
    """The device's queue of steps. The host is taken to be ahead of it: a step counts as over only
    once the host has waited for it, so counts of steps do not depend on this machine's speed."""

    def __init__(self) -> None:
        self.step_seconds = 0.0
        self.launched = self.ended = 0
        self._ends = [0.0]

    def launch(self) -> int:
        self._ends.append(max(self._ends[-1], time.monotonic()) + self.step_seconds)
        self.launched += 1
        return self.launched

    def wait_for(self, step: int) -> None:
        if (seconds := self._ends[step] - time.monotonic()) > 0:
            time.sleep(seconds)
        self.ended = max(self.ended, step)


class _OnStream:
    """A real transfer that follows the steps launched before it, and ends within the next."""

    def __init__(self, stream: Stream, start: Callable[..., Transfer], *more: Any, **named: Any):
        self._stream, self._follows = stream, stream.launched
        self._transfer = transfer = start(*more, **named)
        self.cancel = transfer.cancel

    def wait(self, seconds: float | None = None) -> bool:
        stream = self._stream
        if seconds != 0:
            stream.wait_for(self._follows)
        elif stream.ended <= self._follows and stream.ended < stream.launched:
            return False
        return self._transfer.wait(0) or self._transfer.wait()

    def results(self) -> Results:
        return self._transfer.results()


class LazyOutput(Future[Any]):
    """As vLLM's own for one GPU, it does its work on the thread that asks for it."""

    def __init__(self, get: Callable[[], Any]) -> None:
        super().__init__()
        self._get = get

    def result(self, timeout: float | None = None) -> Any:
        if not self.done():
            self.set_result(self._get())
        return super().result()


class PacedWorker:
    def __init__(self, vllm_config: Any) -> None:
        self.stream = Stream()
        self.steps = 0  # with those that compute nothing
        self.first_steps: dict[str, tuple[int, int]] = {}  # and the tokens that it then had
        self._config = vllm_config
        self._to_prefill: dict[str, int] = {}

    def __getattr__(self, name: str) -> Callable[..., None]:
        return lambda *arguments, **options: None

    def get_kv_cache_spec(self) -> dict[str, Any]:
        page = {"num_kv_heads": 1, "head_size": 4, "head_size_v": 4, "dtype": torch.float16}
        if hasattr(kv, "ManagerConfig"):  # from 0.35 on
            spec = FullAttentionManager.layer_config(
                kv.AttentionSpec(block_size=BLOCK_TOKENS, **page)
            )
        else:
            spec = kv.FullAttentionSpec(block_size=BLOCK_TOKENS, **page)
        return {f"model.layers.{number}.attn": spec for number in range(LAYERS)}

    get_kv_cache_layer_configs = get_kv_cache_spec

    def get_supported_kv_cache_layouts(self) -> list[str]:
        return ["LBNHC", "LBHNC"]

    def determine_available_memory(self) -> int:
        return 1 << 30

    def compile_or_warm_up_model(self) -> Any:
        return SimpleNamespace(language_model=0, encoder=0)

    def initialize_from_config(self, configs: list[Any]) -> None:
        layout = self._config.cache_config.get_resolved_kv_cache_layout()
        self.connector = KVConnectorFactory.create_connector(
            self._config, KVConnectorRole.WORKER, configs[0]
        )
        offered = {
            "vllm_config": self._config,
            "kv_cache_config": configs[0],
            "kv_caches_dict": allocate_kv_cache(configs[0], torch.device("cpu"), layout),
        }
        wanted = inspect.signature(ActiveKVConnector).parameters
        with mock.patch.object(kv_transfer_state, "_KV_CONNECTOR_AGENT", self.connector):
            self._calls = ActiveKVConnector(*map(offered.get, wanted))
        if rank := getattr(self.connector, "_worker", None):
            rank.path.load = partial(_OnStream, self.stream, rank.path.load)
            rank.path.dump = partial(_OnStream, self.stream, rank.path.dump)

    def get_kv_connector_handshake_metadata(self) -> dict[tuple[int, int], Any]:
        return {(0, 0): self.connector.get_handshake_metadata()}

    def shutdown(self) -> None:
        self.connector.shutdown()

    def execute_model(self, step: Any) -> Future[Any]:
        calls = self._calls
        self.steps += 1
        if hasattr(calls, "handle_preemptions"):  # before, a part of the next call
            calls.handle_preemptions(step)
        if not step.total_num_scheduled_tokens:
            empty = calls.no_forward(step)
            return LazyOutput(lambda: empty)
        calls.pre_forward(step)
        number, output = self.stream.launch(), self._sample(step)
        calls.finish_forward()
        take_results = getattr(calls, "transfer_results_taker", lambda: None)()
        output.kv_connector_output = calls.post_forward(step.finished_req_ids)

        def get_output() -> Any:
            self.stream.wait_for(number)
            if take_results:
                take_results(output)
            return output

        return LazyOutput(get_output)

    def _sample(self, step: Any) -> Any:
        left = self._to_prefill
        for new in step.scheduled_new_reqs:
            left[new.req_id] = len(new.prompt_token_ids) - new.num_computed_tokens
            self.first_steps[new.req_id] = (self.steps, new.num_computed_tokens)
        for name, tokens in step.num_scheduled_tokens.items():
            left[name] -= tokens
        names = list(step.num_scheduled_tokens)
        rows = {"req_id_to_index": {name: row for row, name in enumerate(names)}}
        return ModelRunnerOutput(
            req_ids=names,
            sampled_token_ids=[[7] if left[name] <= 0 else [] for name in names],
            **(rows if rows.keys() <= ModelRunnerOutput.__annotations__.keys() else {}),
        )
