"""Seeded traffic with faults, under each preset. The checks are in the rig: those that
`test_random_workloads` lists, and those of `sparse_worker`.

UCM_TEST_SEEDS sets the number of seeds for each setup.
"""

import itertools
import random
from collections import Counter

import pytest
import vllm

from harness.workspace import temporary_workspace
from tests.scheduler.script import VOCABULARY
from tests.scheduler.sparse_engine import LAYER, MAX_LENGTH, SparseEngine
from tests.scheduler.sparse_worker import BLOCK, FlashAttentionImpl, TritonAttentionImpl
from tests.scheduler.test_random_workloads import SEEDS
from ucm._settings.sparse.presets import PRESETS

EVENTS = 80
MAX_OUTPUT = 36
SETUPS = {
    "plain": {},
    "asynchronous": {"async_scheduling": True, "tensor_parallel_size": 2},
    "pipeline": {"pipeline_parallel_size": 2},
}


def new_prompt(chance, earlier):
    """Repeats, next turns and fresh prompts, which often end at a block's edge or beside it."""
    stem = []
    if earlier and chance.random() < 0.6:
        script = chance.choice(earlier[-6:])
        stem = chance.choice([script.prompt, script.prompt + script.answer])
    length = chance.choice([2, 9, 12, 18]) * BLOCK + chance.choice([-1, 0, 0, 1, 7])
    fresh = chance.choices(range(VOCABULARY), k=max(chance.randrange(2), length - len(stem)))
    return (stem + fresh)[: MAX_LENGTH - MAX_OUTPUT]


def live_one_life(engine, chance):
    earlier = []
    engine.delays = (0, chance.choice([0, 2, 12]))
    engine.slot_delays = engine.round_delays = (0, chance.choice([0, 3]))
    engine.load_failures = engine.save_failures = 0.06
    engine.slot_failures = 0.01
    for _ in range(EVENTS):
        event = chance.random()
        if event < 0.25 and len(engine.live) < 5:
            tokens, priority = chance.choice([1, 20, MAX_OUTPUT]), chance.randrange(3)
            earlier.append(
                engine.scripts[engine.add(new_prompt(chance, earlier), tokens, priority)]
            )
        elif 0.25 < event < 0.28 and engine.live:
            engine.abort(chance.choice(sorted(engine.live)))
        elif 0.3 < event < 0.305:
            engine.sleep_and_wake(new_weights=False)
        elif 0.4 < event < 0.41:
            engine.preempt_all()
        elif event > 0.95:
            engine.core.reset_prefix_cache()
        engine.step()
    engine.drain()


def work(preset, offload, seed, **setup):
    chance = random.Random(f"{preset}{offload}{setup}{seed}")
    options = {
        "offload": offload,
        "min_tokens": chance.choice([0, 100, 160]),
        "sparse_ratio": chance.choice([0.25, 0.5]),
        "local_window_sz": chance.choice([1, 2]),
        "retrieval_stride": chance.choice([None, 1, 2]),
        "summary": chance.choice([None, *PRESETS]),
    }
    if preset != "GSA":
        options["wait_for_selection"] = chance.choice([None, True, False])
    if preset == "GSAOnDevice" and not offload:
        options["gpu_concurrency_threshold"] = 2
        setup["blocks"] = 100  # room for two long requests
    impl, layout = chance.choice([(FlashAttentionImpl, "LBHNC"), (TritonAttentionImpl, "LBNHC")])
    with temporary_workspace() as workspace:
        engine = SparseEngine(
            workspace,
            {preset: options},
            [LAYER] * (2 if offload else 4),
            impl=impl,
            layout=layout,
            seed=chance.random(),
            settings={"static_weights": True, "use_layerwise": chance.random() < 0.4},
            scheduling_policy=chance.choice(["fcfs", "priority"]),
            enable_prefix_caching=chance.random() < 0.6,
            max_num_batched_tokens=chance.choice([48, 512]),
            **{"blocks": chance.choice([26, 40, 100]), **setup},
        )
        try:
            live_one_life(engine, chance)
        finally:
            engine.stop()
    return engine.counts


def assert_invariants(preset, offload, **setup):
    counts = sum((work(preset, offload, seed, **setup) for seed in SEEDS), Counter())
    assert counts["sparse rows"]
    assert counts["saved blocks"]
    assert bool(counts["offloaded rows"]) == bool(counts["slot loads"]) == offload
    assert preset != "GSA" or not counts["waits for slots"]


@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.parametrize("preset", PRESETS)
def test_the_invariants_hold_with_offload(preset, setup):
    assert_invariants(preset, True, **SETUPS[setup])


@pytest.mark.parametrize(("preset", "setup"), list(zip(PRESETS, itertools.cycle(SETUPS))))
def test_the_invariants_hold_on_the_device(preset, setup):
    assert_invariants(preset, False, **SETUPS[setup])


@pytest.mark.skipif(vllm.__version_tuple__ < (0, 33), reason="its CPU runner refuses this")
def test_the_invariants_hold_in_an_asynchronous_pipeline():
    assert_invariants("ESA", True, async_scheduling=True, pipeline_parallel_size=2)


def test_the_invariants_hold_inside_a_multi_connector():
    assert_invariants("Sketch", True, multi=[None])


def test_the_invariants_hold_in_the_callers_process(monkeypatch):
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    assert_invariants("Sketch", True, async_scheduling=True)
