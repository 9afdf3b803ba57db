"""Blend in vLLM's scheduler: under seeded traffic with faults, and what it and ReRoPE refuse."""

import itertools
import random
from collections import Counter

import pytest
import torch
from vllm.config import LoRAConfig
from vllm.v1.core.sched.interface import PauseState

from harness.workspace import temporary_workspace
from tests.scheduler.blend_engine import SEPARATOR, BlendEngine
from tests.scheduler.sparse_engine import MAX_LENGTH
from tests.scheduler.sparse_worker import BLOCK
from tests.scheduler.test_hit_stats import outcome
from tests.scheduler.test_random_workloads import SEEDS
from tests.scheduler.test_sparse_framework import impl
from ucm.integration.vllm._sparse.blend import chunk_prefills
from ucm.integration.vllm.blend_connector import UCMBlendConnector

MAX_OUTPUT = 20
OFFLOADED = {"Sketch": {"min_tokens": 120, "offload": True}}
SETUPS = {
    "plain": {},
    "asynchronous": {"async_scheduling": True, "tensor_parallel_size": 2},
    "before sparse decoding": {"async_scheduling": True, "decoding": OFFLOADED},
    "in a MultiConnector": {"multi": [None]},
}


@pytest.fixture
def engine_class():
    return BlendEngine


def chunk_of(seed, length):
    return [*random.Random(seed).choices(range(SEPARATOR), k=length - 1), SEPARATOR]


A, B, C = chunk_of("a", 21), chunk_of("b", 50), chunk_of("c", 37)
QUESTION = [1, 2, 3]


def live_one_life(engine, chance):
    lengths = [2, BLOCK - 1, BLOCK, BLOCK + 1, 40, 4 * BLOCK, 90]
    chunks = [chunk_of(chance.random(), length) for length in lengths]
    engine.delays = (0, chance.choice([0, 2, 12]))
    engine.load_failures = engine.save_failures = 0.06
    for _ in range(150):
        event = chance.random()
        if event < 0.3 and len(engine.live) < 6:
            if chance.random() < 0.2:
                chunks.append(chunk_of(chance.random(), chance.choice(lengths)))
            chosen = chance.choices(chunks, k=chance.randint(1, 5))
            prompt = [*itertools.chain(*chosen), *QUESTION * chance.choice([0, 1, 9])]
            tokens = chance.choice([1, MAX_OUTPUT])
            engine.add(prompt[: MAX_LENGTH - MAX_OUTPUT], tokens, chance.randrange(3))
        elif 0.3 < event < 0.36 and engine.live:
            engine.abort(chance.choice(sorted(engine.live, key=list(engine.scripts).index)))
        elif 0.4 < event < 0.405:
            engine.sleep_and_wake(new_weights=False)
        elif 0.5 < event < 0.51:
            engine.preempt_all()
        elif event > 0.95:
            engine.core.reset_prefix_cache()
        engine.step()
    engine.drain()


def work(seed, **setup):
    chance = random.Random(f"{setup}{seed}")
    with temporary_workspace() as workspace:
        engine = BlendEngine(
            workspace,
            seed=chance.random(),
            settings={"static_weights": True, "use_layerwise": chance.random() < 0.4},
            scheduling_policy=chance.choice(["fcfs", "priority"]),
            enable_prefix_caching=chance.random() < 0.6,
            max_num_batched_tokens=chance.choice([48, 512]),
            blocks=chance.choice([26, 40, 100]),
            **setup,
        )
        try:
            live_one_life(engine, chance)
        finally:
            engine.stop()
    return engine.counts


@pytest.mark.parametrize("setup", SETUPS)
def test_the_invariants_hold_with_blend(setup):
    counts = sum((work(seed, **SETUPS[setup]) for seed in SEEDS), Counter())
    assert counts["blends"]
    assert counts["prefills"]


def test_a_chunk_is_computed_once_and_only_after_the_first_token(start):
    engine = start(max_num_batched_tokens=48)
    both = engine.add(A + B + QUESTION, 9), engine.add(B + A + QUESTION, 9)
    while not any(engine.answers[each] for each in both):  # either lookup may end first
        assert not engine.counts["prefills"]
        engine.step()
    engine.drain()
    assert engine.counts["prefills"] == 2


def test_the_next_prompt_waits_for_chunks_that_are_on_their_way(start):
    engine = start()
    engine.delays = (9, 9)
    first = engine.add(A + B + QUESTION)
    engine.step_until(lambda: first not in engine.live)
    second = engine.add(B + A + QUESTION)
    engine.drain()
    assert engine.first_computed[second] == len(B + A)


@pytest.mark.usefixtures("prompt_lookups")
def test_it_does_not_wait_for_chunks_that_are_behind_it_in_the_queue(start):
    engine = start(scheduling_policy="priority")
    first = engine.add(A + B + QUESTION, priority=5)
    engine.step_until(lambda: first not in engine.live)
    second = engine.add(B + A + QUESTION, priority=0)
    engine.step()
    assert second not in engine.live


def start_blending(engine, prompt):
    engine.run(A + B + C + QUESTION)
    engine.delays = (9, 9)
    name = engine.add(prompt)
    engine.step_until(lambda: name in engine.ucm._methods.blend.planner._blends)
    return name


def test_an_aborted_blends_loads_end_before_its_blocks_are_loaded_again(start):
    engine = start()
    engine.abort(start_blending(engine, C + B + A + QUESTION))
    name, failed_before = engine.add(B + C + A + QUESTION), []
    engine.before_load = lambda: failed_before.append(engine.counts["failed loads"])
    engine.drain()
    assert engine.first_computed[name] == len(A + B + C)
    assert failed_before == [3] * 3


def test_a_paused_engine_blends_nothing(start):
    engine = start()
    start_blending(engine, C + B + A + QUESTION)
    engine.scheduler.set_pause_state(PauseState.PAUSED_ALL)
    for _ in range(60):
        step = engine.scheduler.schedule()
        engine.scheduler.update_from_output(
            step, engine.core.model_executor.execute_model(step).result()
        )
    assert not engine.counts["blends"]
    engine.scheduler.set_pause_state(PauseState.UNPAUSED)
    engine.drain()
    assert engine.counts["blends"]


def test_the_requests_that_compute_chunks_count_as_no_prompts(start):
    engine = start()
    assert outcome(engine, A + B + QUESTION) == {"new": 64, "tail": 10}
    assert engine.counts["prefills"] == 2


def test_only_so_many_chunks_wait_to_be_computed(start, monkeypatch, ucm_log):
    monkeypatch.setattr(chunk_prefills, "_MAX_AT_ONCE", 2)
    engine = start()
    engine.run(A + B + C + QUESTION)
    assert engine.counts["prefills"] == 2
    assert "a chunk is not stored" in ucm_log.text


@pytest.mark.parametrize(
    "sampling",
    [
        {"extra_args": {"kv_transfer_params": {"blend": False}}},
        {"extra_args": {"kv_transfer_params": {"do_remote_decode": True}}},
        {"skip_reading_prefix_cache": True},
    ],
    ids=["it declines", "a hand-off", "it reads no cache"],
)
def test_a_request_that_needs_exact_kv_is_not_blended(start, sampling):
    engine = start()
    engine.run(A + B + QUESTION)
    assert engine.run(C + B + A + QUESTION, **sampling) == 0
    assert engine.run(B + A + QUESTION) == len(B + A)


def test_chunks_miss_after_new_weights(start):
    engine = start()
    engine.run(A + B + QUESTION)
    engine.sleep_and_wake(new_weights=True)
    assert engine.run(B + A + QUESTION) == 0
    assert engine.run(C + A + QUESTION) == len(C + A)


def test_a_request_that_leaves_no_room_to_borrow_is_computed(start, ucm_log):
    engine = start(blocks=MAX_LENGTH // BLOCK + 1)
    chunks = [chunk_of(seed, BLOCK + 1) for seed in range(23)]
    engine.run([*itertools.chain(*chunks)])
    assert engine.run([*itertools.chain(*chunks[::-1])]) == BLOCK  # its first chunk is a prefix
    assert "no room to spare" in ucm_log.text


def rope(**parameters):
    return {"hf_overrides": {"head_dim": 16, "rope_parameters": {"rope_theta": 1e4, **parameters}}}


def checking(layer):
    return {"options": {"separator": [1], "compute_meta": {layer: {"ratio": 0.2}}}}


REFUSALS = {
    "RoPE of type linear": rope(rope_type="linear", factor=2.0),
    "RoPE of type dynamic": rope(rope_type="dynamic", factor=2.0),
    "pipeline parallelism": {"pipeline_parallel_size": 2},
    "speculative decoding": {"drafter": 2, "drafter_has_kv": False},
    "--offload-group-size": {"offload_group_size": 2},
    "the role kv_consumer": {"role": "kv_consumer"},
    "soft-capped logits": impl(logits_soft_cap=50.0),
    "attention sinks": impl(sinks=torch.zeros(4)),
    "after the first, such as model.layers.1.attn": checking("model.layers.0.attn"),
    "compute_meta has 'layer 1'": checking("layer 1"),
    "give ids below 64": {"options": {"separator": [3, 64]}},
    "with no tokenizer": {"options": {"separator": "###"}},
}


@pytest.mark.parametrize("cause", REFUSALS)
def test_what_blend_does_not_support_is_refused_by_name(start, cause, ucm_log):
    with pytest.raises(ValueError, match=cause):
        start(**REFUSALS[cause])
    assert ucm_log.text.count("UCM cannot start") == 1


def test_settings_that_cannot_work_are_named_with_their_fix(start, monkeypatch):
    engine = start()
    config = engine.core.vllm_config

    def connect(method):
        config.kv_transfer_config.kv_connector_extra_config["ucm_sparse_config"] = method
        UCMBlendConnector(config, engine.ucm.role, engine.scheduler.kv_cache_config)

    with pytest.raises(ValueError, match="UCMBlendConnector needs ucm_sparse_config"):
        connect(None)
    with pytest.raises(ValueError, match="window of 513 is past the training length of 512"):
        connect({"ReRoPE": {"window": 513}})
    monkeypatch.setattr(config.compilation_config.pass_config, "fuse_attn_quant", True)
    with pytest.raises(ValueError, match="ReRoPE with fuse_attn_quant"):
        connect("ReRoPE")
    monkeypatch.setattr(config.model_config, "max_model_len", 600)
    with pytest.raises(ValueError, match='"max_position_embeddings": 600'):
        connect("ReRoPE")
    monkeypatch.setattr(config, "lora_config", LoRAConfig())
    with pytest.raises(ValueError, match="--enable-lora"):
        connect("ReRoPE")


def test_blend_alone_keeps_full_cuda_graphs():
    asks, blend = UCMBlendConnector.requires_piecewise_for_cudagraph, {"Blend": {"separator": "#"}}
    assert not asks({"ucm_sparse_config": blend})
    assert asks({"ucm_sparse_config": {**blend, "Sketch": {}}})
    assert asks({"ucm_sparse_config": "ReRoPE"})
