"""Seeded traffic with faults. The checks are in the rig:

- each request ends once, with its script's answer (`Engine.step`)
- the block pool returns to empty, with no new traffic (`Engine.drain`)
- pins return to zero (`Engine.assert_no_pins`)
- no block is stored that was not fully computed (`LatePath._audit`)
- no block that a step reads holds another's bytes (`ScriptedWorker`)

UCM_TEST_SEEDS sets the number of seeds for each setup.
"""

import glob
import os
import random
from collections import Counter

import pytest
import vllm
from vllm.config import CUDAGraphMode

from harness.workspace import temporary_workspace
from tests.scheduler.engine import MAX_LENGTH, Engine
from tests.scheduler.models import MODELS
from tests.scheduler.script import VOCABULARY
from tests.scheduler.wrappers import ASCEND
from ucm._prefix.messages import LoadDeadlines
from ucm._prefix.scheduler.load_cost import LoadCost
from ucm._prefix.scheduler.policy import LoadDecision, Policy

SEEDS = range(int(os.environ.get("UCM_TEST_SEEDS", 1)))
EVENTS = 250
SETUPS = {
    "plain": {},
    "asynchronous": {"async_scheduling": True, "tensor_parallel_size": 2},
    "drafter": {"drafter": 2},
    "n-gram drafter": {"drafter": 3, "drafter_has_kv": False},
    "asynchronous drafter": {"drafter": 3, "async_scheduling": True},
    "context parallel": {"tensor_parallel_size": 4, "decode_context_parallel_size": 2},
    "pipeline": {"pipeline_parallel_size": 2, "tensor_parallel_size": 2},
}
# vLLM refuses a drafter for chunked-local layers, and context parallelism for windows. The
# scripted ring has no room for drafts.
CASES = [
    (model, setup)
    for model in MODELS
    for setup in SETUPS
    if ("chunked" not in model or "drafter" not in setup)
    and ("ring" not in model or "drafter" not in setup)
    and (setup != "context parallel" or model in ("full", "latent", "latent state hybrid"))
]


@pytest.fixture(autouse=True)
def _short_prompts_count_as_long(monkeypatch):
    monkeypatch.setattr("ucm._prefix.scheduler.scheduler._LONG_TOKENS", 16)
    monkeypatch.setattr("ucm._prefix.scheduler.scheduler._HEAD_TOKENS", 8)


def new_prompt(chance, engine, earlier):
    """Whole repeats, next turns, shared prefixes and fresh prompts."""
    stem = []
    if earlier and chance.random() < 0.85:
        script = chance.choice(earlier[-12:])
        whole = script.prompt + script.answer
        stem = chance.choice([script.prompt, whole, whole[: chance.randrange(len(whole))]])
    fresh = chance.choices(range(VOCABULARY), k=chance.choice([0, 0, 1, 3, 9, 40]) + (not stem))
    return (stem + fresh)[: MAX_LENGTH - 40]


def damage(chance, workspace):
    root = workspace.disk / "ucm-v1"
    bucket = root / chance.choice(sorted(os.listdir(root)))
    for record in (bucket / name for name in glob.glob("?" * 32, root_dir=bucket)):
        if chance.random() < 0.5:
            record.unlink(missing_ok=True)
        else:
            record.write_bytes(b"damage")


def live_one_life(engine, chance, workspace, earlier):
    engine.delays = (0, chance.choice([0, 2, 12]))
    engine.load_failures = engine.save_failures = 0.06
    engine.instant_loads = 0.2
    for _ in range(EVENTS):
        event = chance.random()
        if event < 0.25 and len(engine.live) < 6:
            prompt = new_prompt(chance, engine, earlier)
            name = engine.add(prompt, chance.choice([1, 5, 30]), priority=chance.randrange(3))
            earlier.append(engine.scripts[name])
        elif event < 0.29 and engine.live:
            engine.abort(chance.choice(sorted(engine.live)))
        elif event < 0.35:
            damage(chance, workspace)
        elif event < 0.355:
            engine.sleep_and_wake(new_weights=not engine.ucm._config.options.static_weights)
        elif event < 0.4:
            engine.core.reset_prefix_cache()
        if engine.ucm._config.options.use_layerwise:
            engine.graph_mode = chance.choice([CUDAGraphMode.NONE] * 3 + [CUDAGraphMode.FULL])
        engine.step()
    engine.drain()
    engine.assert_no_pins()


def work(model, seed, layerwise=False, policy=False, engine_class=Engine, **setup):
    """Two engines in turn on one store. Returns what happened to them."""
    chance, counts, earlier = random.Random(f"{model}{setup}{seed}"), Counter(), []
    has_states = any(layer.kind == "state" for layer in engine_class.models[model])
    own_cache = has_states or chance.random() < 0.6
    with temporary_workspace() as workspace:
        for _ in range(2):
            options = {
                "seed": chance.random(),
                "pipeline": "Cache|Posix" if layerwise else chance.choice(["Cache|Posix", "Posix"]),
                "settings": {
                    "static_weights": chance.random() < 0.7,
                    "use_layerwise": layerwise,
                    "recompute_if_faster": policy,
                },
                "scheduling_policy": chance.choice(["fcfs", "priority"]),
                "enable_prefix_caching": own_cache,
                "prefix_cache_retention_interval": chance.choice([0, None]),
                "prefix_match_unit": chance.choice([None, 2]) if "state hybrid" in model else None,
                "max_num_batched_tokens": chance.choice([24, 64]),
                "blocks": chance.choice([30, 30, 100, 400]),
            }
            if setup.get("async_scheduling") and vllm.__version_tuple__ < (0, 32):
                options["prefix_match_unit"] = None  # or UCM refuses to start
            engine = engine_class(workspace, model, **options, **setup)
            try:
                live_one_life(engine, chance, workspace, earlier)
            finally:
                engine.stop()
            counts += engine.counts
    return counts


def assert_eventful(counts):
    assert counts["saved blocks"]
    assert counts["loads"]


@pytest.mark.parametrize(("model", "setup"), CASES)
def test_the_invariants_hold(model, setup):
    assert_eventful(sum((work(model, seed, **SETUPS[setup]) for seed in SEEDS), Counter()))


@pytest.mark.parametrize("setup", SETUPS)
def test_the_invariants_hold_with_loads_by_layer(setup):
    model = "latent" if "drafter" in setup else "full"
    counts = sum((work(model, seed, layerwise=True, **SETUPS[setup]) for seed in SEEDS), Counter())
    assert_eventful(counts)
    assert counts["loaded layers"]


@pytest.mark.parametrize(
    "model", ["full", "window", "two block sizes", "chunked-local hybrid", "state hybrid"]
)
def test_the_invariants_hold_wherever_hits_are_cut_and_loads_given_up(model, monkeypatch, ucm_log):
    chance = random.Random(model)

    def choose(_policy, offer, **_):
        return LoadDecision(int(chance.choice([*offer.ends[-3:], offer.start, offer.ends[-1]])))

    monkeypatch.setattr(LoadCost, "is_in_cache", lambda *_: False)
    monkeypatch.setattr(Policy, "choose", choose)
    monkeypatch.setattr(Policy, "begin_load", lambda *_: LoadDeadlines(chance.choice([0, 60]), 60))
    counts = (work(model, seed, policy=True, async_scheduling=True) for seed in SEEDS)
    assert_eventful(sum(counts, Counter()))
    assert "stored tokens" in ucm_log.text


@pytest.mark.parametrize("setup", ["plain", "asynchronous", "drafter"])
@pytest.mark.parametrize("model", ["full", "latent"])
def test_the_invariants_hold_inside_ascends_wrapper(model, setup):
    counts = (work(model, seed, **SETUPS[setup], **ASCEND) for seed in SEEDS)
    assert_eventful(sum(counts, Counter()))


@pytest.mark.parametrize("model", ["full", "window hybrid", "state hybrid"])
def test_the_invariants_hold_in_the_callers_process(model, monkeypatch):
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    assert_eventful(sum((work(model, seed, async_scheduling=True) for seed in SEEDS), Counter()))


def test_the_workloads_reach_every_stage():
    counts = sum((work("window hybrid", seed) for seed in range(4)), Counter())
    stages = ("WAITING", "WAITING_FOR_REMOTE_KVS", "RUNNING")
    assert {"preemptions", "failed loads", *(f"aborts when {stage}" for stage in stages)} <= {
        *counts
    }
