"""Load or recompute in an engine. tests/python/test_policy.py has the policy's own rules."""

import pytest

from tests.scheduler.engine import eventually
from tests.scheduler.script import prompt_of
from ucm._prefix.scheduler import prefetch

PROMPTS = [prompt_of(f"slow {number}", 75) for number in range(6)]


@pytest.fixture
def restarted(start):
    """Starts an engine that has timed some steps, with the prompts on its disk."""

    def restart(prompts, model="full", **options):
        engine = start(model, **options)
        for prompt in prompts:
            engine.run(prompt)
        engine = start(model, settings={"recompute_if_faster": True}, **options)
        for seed in range(3):
            engine.run(prompt_of(seed, 64))
        assert engine.ucm._side.scheduler.planner.policy.prefill.is_known
        engine.counts.clear()
        return engine

    return restart


def test_a_load_that_lags_is_given_up_and_hits_are_computed_until_a_probe_is_quick(
    restarted, ucm_log, monkeypatch
):
    monkeypatch.setattr(prefetch, "_PROBE_PERIOD", 0)
    engine = restarted(PROMPTS, async_scheduling=True)
    prefetcher = engine.ucm._side.scheduler.planner.prefetcher
    engine.delays = (10**9, 10**9)
    name = engine.add(PROMPTS[0])
    engine.step_until(lambda: engine.stage(name) == "WAITING_FOR_REMOTE_KVS")
    engine.step()
    engine.delays = (0, 0)
    eventually(lambda: engine.step() or not engine.live)
    assert engine.first_computed[name] < 72
    assert "then failed (cancelled" in ucm_log.text

    engine.drain()
    engine.counts.clear()
    assert engine.run(PROMPTS[1]) == 0
    assert "computing 72 stored tokens: Posix would take" in ucm_log.text
    assert not engine.counts["loads"] + engine.counts["failed loads"]
    assert not engine.counts["saved blocks"]

    def loads_after_a_probe(prompt):
        eventually(lambda: prefetcher.timings)
        return engine.run(prompt) == 72

    assert any(map(loads_after_a_probe, PROMPTS[2:]))


@pytest.mark.parametrize("model", ["full", "window hybrid", "state hybrid"])
def test_the_head_in_cache_is_loaded_and_the_tail_on_a_slow_disk_computed(restarted, model):
    head = PROMPTS[0][:33]
    engine = restarted([head, PROMPTS[0]], model)
    engine.ucm._side.scheduler.planner.policy.begin_load = lambda *_: None  # no deadline
    assert engine.run(head) == 32
    engine.slow_down_the_disk()
    assert engine.run(PROMPTS[0]) == 32
    assert not engine.counts["failed loads"]
    assert not engine.counts["saved blocks"] or "state" in model


def test_a_head_in_cache_is_of_no_use_if_its_window_is_on_the_slow_disk(restarted):
    head = PROMPTS[0][:49]
    engine = restarted([head, PROMPTS[0]], "window hybrid")
    engine.ucm._side.scheduler.planner.policy.begin_load = lambda *_: None
    assert engine.run(head) == 48
    engine.slow_down_the_disk()
    assert engine.run(PROMPTS[0][:33]) == 0


def test_by_default_a_tiny_model_hits_from_cache_whatever_the_disk(start):
    engine = start(settings={"recompute_if_faster": None})
    engine.run(PROMPTS[0])
    engine.slow_down_the_disk()
    assert engine.run(PROMPTS[0]) == 72
