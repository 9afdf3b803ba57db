"""vLLM with UCM, with its own OffloadingConnector and with no connector, on dummy weights.

At default flags an engine takes the whole GPU, so each is a part, and starts once for all of its
series. A figure is written as soon as this run has both of its series.
"""

import itertools
import json
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from bench.common.figures import lag_control, ratio_figure
from bench.common.results import ROOT
from bench.gpu.engine import TAIL, Engine, apart, new_prompt, running, ucm_connector
from bench.gpu.fixtures import Stopwatch
from bench.gpu.setups import HEAD_SIZE, Setup

_ROUNDS, _BATCH_ROUNDS = 7, 5
_DECODING, _PREFILLING = 32, 4  # the clients of the load
_BATCH = 64
_LONG_PREFILLS = 10
_NO_SAVE: dict[str, Any] = {"extra_args": {"kv_transfer_params": {"ucm_save": False}}}


class _Comparison(NamedTuple):
    name: str
    other: str  # the two series
    ours: str
    least: float


_COMPARISONS = [
    *(
        _Comparison(
            f"First token from Cache, {state}, speed over {title}",
            f"{part} {state}",
            f"ucm {state}",
            least,
        )
        for part, title, least in (
            ("offloading", "OffloadingConnector", 1.2),
            ("plain", "prefill", 10),
        )
        for state in ("idle", "under load")
    ),
    _Comparison(
        "Throughput when nothing hits, over no connector", "plain batch", "ucm batch", 0.99
    ),
    _Comparison(
        "A restore beside prefill, speed over one pinned copy",
        "ucm pinned copy",
        "ucm restore",
        0.9,
    ),
    _Comparison(
        "Decoding beside restores, speed over none",
        "ucm decode",
        "ucm decode beside restores",
        0.95,
    ),
]


def _dummy_model(setup: Setup) -> Path:
    """At a lasting path, which is part of the key of vLLM's cache of compiled models."""
    shape, folder = setup.shape, ROOT / "build/dummy-model" / setup.device
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": shape.dtype,
        "num_hidden_layers": shape.layers,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "hidden_size": shape.heads * HEAD_SIZE,
        "intermediate_size": shape.intermediate_size,
        "vocab_size": shape.vocabulary,
        "max_position_embeddings": 2 * setup.tokens,
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def _time_batch(engine: Engine, prompts: list[list[int]], tokens: int, **sampling: Any) -> float:
    started = time.perf_counter()
    for prompt in prompts:
        engine.submit(prompt, tokens, **sampling)
    if sum(output.num_cached_tokens for output in engine.outputs()):
        raise RuntimeError("a new prompt hit")
    return time.perf_counter() - started


def _under_load(engine: Engine, setup: Setup) -> Iterator[Any]:
    """Some clients decode, and others send a new prompt as soon as their last is computed."""
    for _ in range(_DECODING):
        engine.submit(new_prompt(TAIL), setup.tokens)
    for _ in range(_PREFILLING):
        engine.submit(new_prompt(setup.tokens // 16))

    def keep_up() -> Iterator[Any]:
        for output in engine.outputs():
            yield output
            engine.submit(new_prompt(setup.tokens // 16))

    outputs = keep_up()
    for _ in range(2 * _PREFILLING):
        next(outputs)
    return outputs


class _Series:
    """One engine's measurements."""

    def __init__(self, setup: Setup, name: str) -> None:
        self._setup, self._name = setup, name

    def keep(self, series: str, samples: list[float]) -> None:
        report, name = self._setup.report, f"{self._name} {series}"
        if len(samples) < 3:
            raise RuntimeError(f"{name} has only {len(samples)} samples")
        for seconds in samples:
            report.add_sample(name, seconds)
        report.results.add(f"- {name}: {statistics.median(samples) * 1000:.1f} ms")
        known = report.samples()
        for title, other, ours, least in _COMPARISONS:
            if name in (other, ours) and other in known and ours in known:
                count = min(len(known[other]), len(known[ours]))
                over, under = known[other][:count], known[ours][:count]
                control, target = lag_control(under), self._setup.target(least)
                report.add_figures(
                    [ratio_figure(title, over, under, control=control, least=target)]
                )

    def repeat(self, series: str, trial: Callable[[], float], rounds: int) -> None:
        self.keep(series, [trial() for _ in range(1 + rounds)][1:])

    def first_tokens(self, engine: Engine, *, hits: bool) -> None:
        setup = self._setup
        prompt, expected = new_prompt(setup.tokens + TAIL), setup.tokens * hits
        engine.ask(prompt)
        for state in ("idle", "under load"):
            samples = []
            for _ in range(1 + _ROUNDS):
                engine.forget()
                outputs = engine.outputs() if state == "idle" else _under_load(engine, setup)
                started = time.perf_counter()
                name = engine.submit(prompt)
                output = next(each for each in outputs if each.request_id == name)
                if output.num_cached_tokens == expected:
                    samples.append(time.perf_counter() - started)
                else:
                    setup.report.results.add(f"- Left out: {output.num_cached_tokens} tokens hit")
            self.keep(state, samples[1:])
        engine.forget()

    def batches(self, engine: Engine) -> None:
        def trial() -> float:
            prompts = [new_prompt(self._setup.tokens // 16) for _ in range(_BATCH)]
            return _time_batch(engine, prompts, self._setup.tokens // 128)

        self.repeat("batch", trial, _BATCH_ROUNDS)

    def restores(self, engine: Engine) -> None:
        setup, call = self._setup, engine.llm.collective_rpc
        engine.forget()
        call("save_for_restores", args=(setup.tokens * setup.shape.token_bytes,))
        for _ in range(_LONG_PREFILLS):
            engine.submit(new_prompt(setup.tokens), **_NO_SAVE)
        outputs = engine.outputs()
        next(outputs)
        call("start_restores")
        list(itertools.islice(outputs, _LONG_PREFILLS - 3))  # two more may have been launched
        self.keep("restore", call("stop_restores")[0])
        list(outputs)

        def decode() -> float:
            prompts = [new_prompt(TAIL) for _ in range(_DECODING)]
            return _time_batch(engine, prompts, setup.tokens // 256, **_NO_SAVE)

        self.repeat("decode", decode, _BATCH_ROUNDS)
        call("start_restores")
        self.repeat("decode beside restores", decode, _BATCH_ROUNDS)
        call("stop_restores")

    def pinned_copies(self) -> None:
        setup, watch = self._setup, Stopwatch(self._setup.device)
        size = setup.tokens * setup.shape.token_bytes
        pinned = torch.ones(size, dtype=torch.uint8, pin_memory=setup.on_gpu)
        flat = torch.empty(size, dtype=torch.uint8, device=setup.device)
        for _ in range(1 + len(setup.report.samples()["ucm restore"])):
            watch.time("copy", partial(flat.copy_, pinned))
        self.keep("pinned copy", watch.after_warm_up()["copy"])


def _serve_with_ucm(setup: Setup, series: _Series) -> None:
    size = f"{setup.shape.cache_bytes(setup.tokens)}B"
    settings = {
        "store_pipeline": "Cache",  # a slow disk would fill it with unwritten records
        "cache_directory": str(setup.workspace.pools),
        "cache_buffer_capacity_gb": size,
        "weights_id": "dummy",
    }
    flags = {"load_format": "dummy", "worker_extension_cls": "bench.gpu.restores.Restorer"}
    with running(setup, _dummy_model(setup), ucm_connector(settings), **flags) as engine:
        setup.report.results.add(f"- {engine.llm.collective_rpc('wait_until_cache_is_ready')[0]}")
        series.first_tokens(engine, hits=True)
        series.batches(engine)
        series.restores(engine)


def with_ucm(setup: Setup) -> None:
    series = _Series(setup, "ucm")
    apart(_serve_with_ucm, setup, series)
    series.pinned_copies()  # the engine left no room for them


def with_offloading(setup: Setup) -> None:
    size = {"cpu_bytes_to_use": setup.shape.cache_bytes(setup.tokens)}
    connector = {"kv_connector": "OffloadingConnector", "kv_connector_extra_config": size}
    with running(setup, _dummy_model(setup), connector, load_format="dummy") as engine:
        _Series(setup, "offloading").first_tokens(engine, hits=True)


def with_no_connector(setup: Setup) -> None:
    series = _Series(setup, "plain")
    with running(setup, _dummy_model(setup), None, load_format="dummy") as engine:
        series.first_tokens(engine, hits=False)
        series.batches(engine)
