"""A request's way through vLLM's protocol, one hard case at a time."""

import logging
import random

import pytest

from tests.scheduler.late_path import LateTransfer
from tests.scheduler.script import prompt_of
from tests.scheduler.wrappers import ASCEND
from ucm import _rate_limit
from ucm.integration.vllm._identity.namespaces import Identity

PROMPT = prompt_of("lifecycle", 75)
KINDS = pytest.mark.parametrize("model", ["full", "window", "window hybrid", "state hybrid"])
ASYNCHRONOUS = pytest.mark.parametrize("asynchronous", [False, True])


@KINDS
@ASYNCHRONOUS
def test_an_abort_at_any_step_frees_its_blocks_once(start, model, asynchronous):
    engine = start(model, async_scheduling=asynchronous, tensor_parallel_size=2, pipeline="Cache")
    engine.run(PROMPT[:43])
    engine.delays = (1, 4)
    for steps in range(14):
        assert engine.core.reset_prefix_cache()
        name = engine.add(PROMPT[:43] + prompt_of(steps, 30), max_tokens=40)
        for _ in range(steps):
            engine.step()
        engine.abort(name)
        engine.drain()
    stages = ("WAITING", "WAITING_FOR_REMOTE_KVS", "RUNNING")
    assert all(engine.counts[f"aborts when {stage}"] for stage in stages)


@KINDS
@ASYNCHRONOUS
def test_a_failed_load_is_recomputed_once(start, model, asynchronous):
    engine = start(model, async_scheduling=asynchronous, tensor_parallel_size=2)
    engine.run(PROMPT)
    engine.delays, engine.load_failures = (0, 5), 1
    assert engine.run(PROMPT, max_tokens=5) < 72
    groups = len(engine.scheduler.kv_cache_config.kv_cache_groups)
    assert engine.counts["failed loads"] == 2 * groups


@pytest.mark.parametrize(("model", "kept"), [("full", 32), ("window", 0), ("window hybrid", 0)])
def test_a_record_that_vanishes_after_its_lookup_is_stored_again(start, workspace, model, kept):
    engine = start(model, pipeline="Posix")
    engine.run(PROMPT[:33])
    head = set(workspace.records())
    engine.run(PROMPT)
    tail = set(workspace.records()) - head
    engine.before_load = lambda: [record.unlink(missing_ok=True) for record in tail]
    assert engine.run(PROMPT) == kept
    engine.before_load = lambda: None
    assert engine.run(PROMPT) == 72


def test_saves_that_keep_failing_log_one_line(start, ucm_log, monkeypatch):
    monkeypatch.setattr(_rate_limit, "_PERIOD", 3600)
    engine = start()
    engine.save_failures = 1
    assert [engine.run(PROMPT) for _ in range(3)] == [0, 0, 0]
    assert [each.levelno for each in ucm_log.records].count(logging.WARNING) == 1


def test_a_store_that_starts_no_tasks_costs_a_recompute(start):
    engine = start()
    engine.run(PROMPT)
    engine.workers[0].connector.store.close()
    assert engine.run(PROMPT) == 0
    engine.ucm.store.close()
    assert engine.run(PROMPT) == 0


@pytest.mark.parametrize("model", ["full", "window hybrid"])
def test_steps_smaller_than_a_record_store_every_block(start, model):
    engine = start(model, max_num_batched_tokens=6, max_num_seqs=2)
    engine.run(prompt_of("long", 82))
    assert [engine.run(prompt_of("long", 82)[:end]) for end in (17, 49, 82)] == [16, 48, 80]


@pytest.mark.parametrize("model", ["full", "window hybrid", "state hybrid"])
@ASYNCHRONOUS
def test_slow_saves_survive_preemption_in_a_nearly_full_pool(start, model, asynchronous):
    options = {"blocks": 10, "max_num_batched_tokens": 16, "async_scheduling": asynchronous}
    engine = start(model, **options)
    engine.delays = (3, 9)
    prompts = [prompt_of(seed, 35) for seed in range(8)]
    for prompt in prompts:
        engine.add(prompt, max_tokens=60)
    engine.drain()
    assert engine.counts["preemptions"]
    engine = start(model)
    assert sum(engine.run(prompt, max_tokens=3) for prompt in prompts)


@KINDS
@pytest.mark.parametrize("failures", [0, 0.3])
def test_many_loads_never_deadlock_a_small_pool(start, model, failures):
    engine, chance = start(model, pipeline="Cache", blocks=10), random.Random(0)
    prompts = [prompt_of(seed, chance.randint(20, 110)) for seed in range(6)]
    for prompt in prompts:
        engine.run(prompt)
    engine.delays, engine.load_failures = (0, 4), failures
    for _ in range(4):
        assert engine.core.reset_prefix_cache()
        for prompt in chance.choices(prompts, k=6):
            engine.add(prompt + prompt_of(chance.random(), chance.choice([0, 40])))
        engine.drain()
    assert engine.counts["loads"] + engine.counts["failed loads"] >= 18


@KINDS
@pytest.mark.usefixtures("prompt_lookups")
def test_loads_run_side_by_side_where_there_is_room(start, model):
    engine = start(model)
    prompts = [prompt_of(seed, 50) for seed in range(4)]
    for prompt in prompts:
        engine.run(prompt)
    engine.core.reset_prefix_cache()
    engine.delays = (5, 5)
    names = [engine.add(prompt) for prompt in prompts]
    engine.step()
    assert {engine.stage(name) for name in names} == {"WAITING_FOR_REMOTE_KVS"}


def test_a_preempted_request_resumes_from_what_it_stored(start):
    engine = start(blocks=10, enable_prefix_caching=False, pipeline="Cache")
    for seed in range(2):
        engine.add(prompt_of(seed, 35), max_tokens=100)
    engine.drain()
    assert engine.counts["preemptions"]
    assert engine.counts["loaded blocks"] > 35 // 4


@KINDS
def test_blocks_come_back_after_slow_and_failing_saves_with_no_new_traffic(start, model):
    engine = start(model, tensor_parallel_size=2)
    engine.delays, engine.save_failures = (20, 60), 0.5
    for seed in range(8):
        engine.add(prompt_of(seed, 40))
    engine.step_until(lambda: not engine.live)
    assert engine.pool.get_usage() > 0
    engine.drain()
    engine.assert_no_pins()


def test_saves_hold_half_the_pool_at_most(start):
    engine = start(blocks=200, max_num_batched_tokens=16)
    engine.delays = (1000, 1000)
    for seed in range(12):
        engine.add(prompt_of(seed, 70))
    engine.step_until(lambda: not engine.live)
    assert 0.45 < engine.pool.get_usage() < 0.51
    engine.drain()


@pytest.mark.usefixtures("prompt_lookups")
def test_lookups_that_are_never_loaded_pin_nothing(start):
    engine = start(max_num_seqs=1)
    engine.run(PROMPT)
    engine.core.reset_prefix_cache()
    for _ in range(300):
        name = engine.add(PROMPT)
        request = engine.scheduler.requests[name]
        assert engine.ucm.get_num_new_matched_tokens(request, 0) == (72, True)
        engine.abort(name)
    engine.drain()
    engine.assert_no_pins()


@KINDS
def test_sleep_keeps_the_cache_if_the_weights_come_back_the_same(start, model):
    engine = start(model)
    engine.delays = (5, 5)
    engine.add(PROMPT, max_tokens=50)
    engine.step_until(lambda: engine.answers)
    engine.sleep_and_wake(new_weights=False)
    assert engine.run(PROMPT) == 72


def test_a_handshake_after_waking_reads_nothing_of_the_model(start, monkeypatch):
    (worker,) = start().workers
    first = worker.connector.get_handshake_metadata()
    monkeypatch.setattr(worker.config.compilation_config, "static_forward_context", None)
    assert worker.connector.get_handshake_metadata() == first


def test_a_worker_waits_for_a_load_only_if_no_request_runs(start, monkeypatch):
    engine = start(pipeline_parallel_size=2)
    engine.run(PROMPT)
    engine.core.reset_prefix_cache()
    waits, wait = [], LateTransfer.wait
    monkeypatch.setattr(
        LateTransfer,
        "wait",
        lambda each, seconds=None: waits.append(seconds) or wait(each, seconds),
    )
    other = engine.add([1], max_tokens=10)
    engine.delays = (100, 100)
    engine.add(PROMPT)
    engine.step_until(lambda: len(engine.answers[other]) == 9)
    assert set(waits) == {0}
    engine.drain()
    assert any(waits)


@KINDS
def test_a_reset_after_new_weights_misses_also_after_a_restart(start, model):
    engine = start(model)
    engine.delays = (5, 5)
    engine.add(PROMPT)
    engine.step_until(lambda: not engine.live)  # its saves are still under way
    engine.sleep_and_wake(new_weights=True)
    other = prompt_of("new weights", 75)
    assert [engine.run(prompt) for prompt in (PROMPT, other, PROMPT)] == [0, 0, 72]
    assert start(model).run(other) == 0


@KINDS
def test_a_new_namespace_between_a_match_and_its_load_fails_the_load(start, model, monkeypatch):
    engine = start(model)
    engine.run(PROMPT)
    admit = engine.ucm.update_state_after_alloc

    def admit_after_a_change(request, blocks, tokens):
        if tokens:
            engine.ucm._side.tracker._on_change(Identity(bytes(16)))
        admit(request, blocks, tokens)

    monkeypatch.setattr(engine.ucm, "update_state_after_alloc", admit_after_a_change)
    assert engine.run(PROMPT) == 0
    assert engine.counts["failed loads"]


def test_a_request_that_needs_its_whole_prompt_computes_it(start):
    engine = start()
    engine.run(PROMPT)
    assert engine.run(PROMPT, skip_reading_prefix_cache=True) == 0
    assert not engine.counts["loads"]


@pytest.mark.parametrize("failures", [0, 1])
def test_ascends_wrapper_hits_and_recovers(start, failures):
    start(**ASCEND).run(PROMPT)
    engine = start(**ASCEND)
    engine.load_failures = failures
    assert (engine.run(PROMPT) == 72) != failures


@KINDS
def test_inside_multi_connector_a_failed_load_is_recomputed(start, model):
    engine = start(model, multi=[None])
    engine.run(PROMPT)
    assert engine.run(PROMPT) == 72
    engine.load_failures = 1
    assert engine.run(PROMPT) < 72
