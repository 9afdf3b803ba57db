"""vLLM with a sparse method, in a process of its own, and what is measured inside that."""

import functools
import json
import multiprocessing
import os
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

from bench.common.trials import say
from harness.server import ENVIRONMENT, SMALL_MODEL, has_gpu, ucm_flags
from harness.workspace import Workspace

Result = TypeVar("Result")
Method = Mapping[str, Mapping[str, Any]]

_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload(["bench.sparse.teacher_forcing"])
_UNTIMED_STEPS = 4  # the first summarises, and an offload takes a few
_llm: Any = None


def _start(arguments: dict[str, Any], log: str) -> None:
    global _llm
    with open(log, "ab") as output:
        for descriptor in (1, 2):
            os.dup2(output.fileno(), descriptor)
    os.environ.update(ENVIRONMENT, VLLM_ENABLE_V1_MULTIPROCESSING="0")
    del os.environ["VLLM_CPU_KVCACHE_SPACE"]  # or it overrides the arguments
    del os.environ["OMP_NUM_THREADS"]  # no scheduler spins beside it
    import vllm

    _llm = vllm.LLM(**arguments)


def _call(function: Callable[..., Result], *arguments: Any) -> Result:
    return function(_llm, *arguments)


class Engine:
    def __init__(self, process: ProcessPoolExecutor) -> None:
        self._process = process

    def run(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Calls `function(llm, *arguments)` in the engine's process."""
        return self._process.submit(_call, function, *arguments).result()


@contextmanager
def running(
    workspace: Workspace, method: Method | None, *, caches: bool = True, **more: Any
) -> Iterator[Engine]:
    """Engines of one workspace share its prefix cache, so each prompt is computed once."""
    say(f"Starting vLLM with {method or 'dense attention'}")
    store = {"cache_buffer_capacity_gb": 6} if caches else {"store_pipeline": "Empty"}
    settings = workspace.settings(**store)
    settings |= {"ucm_sparse_config": method, "recompute_if_faster": False}
    arguments = {
        "model": SMALL_MODEL,
        "dtype": "float32",
        "enforce_eager": True,
        "block_size": 32,
        "max_num_seqs": 32,
        "enable_prefix_caching": caches,
        "kv_cache_memory_bytes": 2 << 30,
        "distributed_executor_backend": "uni",
        "logits_processors": ["bench.sparse.teacher_forcing:TeacherForcing"],
        "kv_transfer_config": json.loads(ucm_flags(settings)[1]),
        **({"gpu_memory_utilization": 0.2} if has_gpu() else {}),
        **more,
    }
    with ProcessPoolExecutor(1, _PROCESSES) as process:
        process.submit(_start, arguments, str(workspace.root / "sparse.log")).result()
        yield Engine(process)
        process.submit(_call, _stop).result()


def _stop(llm: Any) -> None:
    llm.llm_engine.engine_core.shutdown()


def _add(llm: Any, prompt: Sequence[int], tokens: int) -> None:
    import vllm

    greedy = vllm.SamplingParams(max_tokens=tokens, temperature=0, ignore_eos=True)
    llm.llm_engine.add_request(uuid.uuid4().hex, {"prompt_token_ids": list(prompt)}, greedy)


def seconds_a_step(llm: Any, prompt: Sequence[int], steps: int) -> float:
    _add(llm, prompt, 1 + _UNTIMED_STEPS + steps)
    ends = []
    while llm.llm_engine.has_unfinished_requests():
        if llm.llm_engine.step():
            ends.append(time.perf_counter())
    return (ends[-1] - ends[_UNTIMED_STEPS]) / steps


def seconds_to_first_token(llm: Any, prompt: Sequence[int]) -> tuple[float, int]:
    """With the count of cached tokens. Blend's chunks that missed are stored afterwards."""
    engine, started = llm.llm_engine, time.perf_counter()
    _add(llm, prompt, 1)
    while not (outputs := engine.step()):
        pass
    seconds = time.perf_counter() - started
    while engine.engine_core.engine_core.scheduler.has_requests():
        engine.step()
    return seconds, outputs[0].num_cached_tokens


def attention_seconds(llm: Any, prompt: Sequence[int], steps: int) -> tuple[float, float]:
    """In the prompt's prefill, and in one step of decoding."""
    import torch

    totals, stage = [0.0, 0.0], 0
    wait: Callable[[], object] = torch.cuda.synchronize if has_gpu() else lambda: None

    def timed(forward: Callable[..., Any], *arguments: Any, **options: Any) -> None:
        wait()
        started = time.perf_counter()
        forward(*arguments, **options)
        wait()
        totals[stage] += time.perf_counter() - started

    layers = llm.llm_engine.vllm_config.compilation_config.static_forward_context.values()
    usual = [(layer.impl, layer.impl.forward) for layer in layers]
    for impl, forward in usual:
        impl.forward = functools.partial(timed, forward)
    _add(llm, prompt, 1 + steps)
    while llm.llm_engine.has_unfinished_requests():
        stage = int(bool(llm.llm_engine.step()) or stage)
    for impl, forward in usual:
        impl.forward = forward
    return totals[0], totals[1] / steps


class Concurrency(NamedTuple):
    most_decoding: int
    last_blocks: int  # that the pool had given out just before the end


def decode_together(llm: Any, prompts: Sequence[Sequence[int]], tokens: int) -> Concurrency:
    pool = llm.llm_engine.engine_core.engine_core.scheduler.kv_cache_manager.block_pool
    for prompt in prompts:
        _add(llm, prompt, tokens)
    most = blocks = 0
    while llm.llm_engine.has_unfinished_requests():
        blocks = pool.num_gpu_blocks - 1 - pool.get_num_free_blocks()
        outputs = llm.llm_engine.step()
        most = max(most, sum(len(each.outputs[0].token_ids) > 1 for each in outputs))
    return Concurrency(most, blocks)
