"""Real vLLM, with its engine core in a process of its own, as in a server."""

import itertools
import os
import random
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from vllm import LLM, SamplingParams
from vllm.sampling_params import RequestOutputKind
from vllm.utils.system_utils import get_mp_context

from bench.gpu.setups import Setup
from harness.models import VOCABULARY
from harness.server import ENVIRONMENT

TAIL = 8  # tokens after a prompt's last block, so that every cache leaves the same to compute
_CPU_FLAGS = {"dtype": "float32", "enforce_eager": True, "distributed_executor_backend": "uni"}
_RESET_TRIES = 50

_Result = TypeVar("_Result")


def apart(function: Callable[..., _Result], *arguments: Any) -> _Result:
    """In a process of its own, so that an engine leaves nothing behind for the next. Where vLLM
    can fork, it is imported only once."""
    with ProcessPoolExecutor(1, get_mp_context()) as process:
        return process.submit(function, *arguments).result()


def new_prompt(tokens: int, seed: int | None = None) -> list[int]:
    return random.Random(seed).choices(range(VOCABULARY), k=tokens)


def ucm_connector(settings: dict[str, Any]) -> dict[str, Any]:
    return {
        "kv_connector": "UCMConnector",
        "kv_connector_module_path": "ucm.integration.vllm.ucm_connector",  # if it is not installed
        "kv_connector_extra_config": settings,
    }


class Engine:
    def __init__(self, llm: Any) -> None:
        self.llm = llm
        self._numbers = itertools.count()
        self._running: set[str] = set()

    def submit(self, prompt: list[int], tokens: int = 1, **sampling: Any) -> str:
        name = str(next(self._numbers))
        settings = SamplingParams(
            max_tokens=tokens,
            temperature=0,
            ignore_eos=True,
            detokenize=False,
            output_kind=RequestOutputKind.FINAL_ONLY,
            **sampling,
        )
        self.llm.llm_engine.add_request(name, {"prompt_token_ids": prompt}, settings)
        self._running.add(name)
        return name

    def outputs(self) -> Iterator[Any]:
        """Of the requests as they end, until none is left."""
        while self._running:
            for output in self.llm.llm_engine.step():
                self._running.remove(output.request_id)
                yield output

    def ask(self, prompt: list[int], tokens: int = 1, **sampling: Any) -> Any:
        self.submit(prompt, tokens, **sampling)
        (output,) = self.outputs()
        return output

    def forget(self) -> None:
        """Ends every request, and empties vLLM's prefix cache but not the connector's."""
        self.llm.llm_engine.abort_request(list(self._running))
        self._running.clear()
        for _ in range(_RESET_TRIES):
            for _ in range(
                2
            ):  # a save may start at one step, and hold its blocks until a later one
                self.ask(new_prompt(TAIL))
                time.sleep(0.1)
            if self.llm.reset_prefix_cache():
                return
        raise RuntimeError("vLLM's blocks were never all freed")


@contextmanager
def running(
    setup: Setup, model: Path, connector: dict[str, Any] | None, **flags: Any
) -> Iterator[Engine]:
    for name, value in ENVIRONMENT.items():
        if not (setup.on_gpu and name == "OMP_NUM_THREADS"):
            os.environ.setdefault(name, value)
    llm = LLM(
        str(model),
        skip_tokenizer_init=True,
        disable_log_stats=False,  # as in a server, whose connector pays for its metrics
        kv_transfer_config=connector and {"kv_role": "kv_both", **connector},
        **flags | ({} if setup.on_gpu else _CPU_FLAGS) | setup.flags,
    )
    try:
        yield Engine(llm)
    finally:
        llm.llm_engine.engine_core.shutdown()
