"""What UCM cannot keep right stops start-up, by name."""

from dataclasses import replace

import pytest
import torch
import vllm
import vllm.envs
from vllm.config import ParallelConfig, PoolerConfig

from tests.scheduler.models import FULL, QUANTISED, RING, Layer
from tests.scheduler.wrappers import ASCEND, OLDER_ASCEND
from ucm.integration.vllm.ucm_connector import UCMConnector

MEAN_POOLING = {
    "runner": "pooling",
    "convert": "embed",
    "max_num_batched_tokens": 512,
    "pooler_config": PoolerConfig(pooling_type="MEAN"),
}


def each_tensor(change):
    return {"registered": lambda tensors: {name: change(each) for name, each in tensors.items()}}


def with_stray_tensor(tensors):
    return {**tensors, "stray": torch.zeros(400, 3)}


CASES = {
    "another policy": ({"model": [Layer("reference window", 8)] * 2}, "support RSWA, whose KV"),
    "rings alone": ({"model": [RING] * 2}, "no KV cache that a prefix decides"),
    "a pooler of every token": (MEAN_POOLING, "mean pooling"),
    "states that vLLM does not keep": (
        {"model": "state hybrid", "enable_prefix_caching": False},
        "--enable-prefix-caching",
    ),
    "scales outside the view": (
        {"model": [QUANTISED], **each_tensor(lambda tensor: tensor[..., :8])},
        "show 64 of a page's 128 bytes",
    ),
    "a tensor of no group": (
        {"model": "window hybrid", "registered": with_stray_tensor},
        "stray: it has no group",
    ),
    "a layer with no tensor": (
        {"registered": lambda tensors: dict(list(tensors.items())[1:])},
        "no KV cache for model.layers.0",
    ),
    "an older Ascend wrapper": (OLDER_ASCEND, "older vLLM-Ascend"),
    "a hybrid in Ascend's wrapper": ({"model": "window hybrid", **ASCEND}, "UCMConnectorV1"),
    "a window in Ascend's wrapper": ({"model": "window", **ASCEND}, "UCMConnectorV1"),
}
if vllm.__version_tuple__ < (0, 32):
    CASES["states that vLLM files wrongly"] = (
        {"model": "state hybrid", "prefix_match_unit": 2, "async_scheduling": True},
        "--no-async-scheduling",
    )


@pytest.mark.parametrize("case", CASES)
def test_what_is_not_supported_is_refused_by_name(start, case, ucm_log):
    options, name = CASES[case]
    with pytest.raises(ValueError, match=name):
        start(**options)
    assert ucm_log.text.count("UCM cannot start") == 1


def test_a_prompt_that_attends_to_its_later_tokens_is_refused(start):
    with pytest.raises(ValueError, match="non-causal"):
        start([replace(FULL, kind="non-causal")])


def test_a_pipeline_on_the_older_ray_executor_is_refused(start, monkeypatch):
    engine = start(pipeline_parallel_size=2)
    monkeypatch.setattr(vllm.envs, "VLLM_USE_RAY_V2_EXECUTOR_BACKEND", False, raising=False)
    monkeypatch.setattr(ParallelConfig, "use_ray", True)
    with pytest.raises(ValueError, match="VLLM_USE_RAY_V2_EXECUTOR_BACKEND=0"):
        UCMConnector(engine.core.vllm_config, engine.ucm.role, engine.scheduler.kv_cache_config)


def test_prefill_context_parallelism_is_refused(start):
    engine = start()
    engine.core.vllm_config.parallel_config.prefill_context_parallel_size = 2
    with pytest.raises(ValueError, match="prefill context parallelism"):
        UCMConnector(engine.core.vllm_config, engine.ucm.role, engine.scheduler.kv_cache_config)
