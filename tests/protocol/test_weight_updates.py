"""Weights that change in a running engine. The scripted workers check each byte of KV against the
weights that they hold then, and each block that is saved against those that named it."""

import pytest
import torch

from tests.protocol.script import prompt_of
from tests.protocol.test_outcomes import outcome
from ucm.integration.vllm import _fingerprints

OLD, NEW = prompt_of("old weights", 75), prompt_of("new weights", 75)


def run_without_a_reset(engine, prompt):
    name = engine.add(prompt)
    engine.drain()
    return engine.first_computed[name]


@pytest.mark.parametrize("own_cache", [True, False])
def test_old_kv_misses_and_new_kv_spoils_no_store(start, own_cache):
    engine = start(enable_prefix_caching=own_cache)
    engine.run(OLD)
    engine.update_weights()
    ask = engine.run if own_cache else lambda prompt: run_without_a_reset(engine, prompt)
    assert [ask(prompt) for prompt in (OLD, NEW, OLD)] == [0, 0, 72]
    engine = start()
    assert [engine.run(prompt) for prompt in (OLD, NEW)] == [72, 0]


def test_nothing_is_cached_while_vllms_own_cache_holds_the_old_weights_kv(start, ucm_log):
    engine = start()
    engine.run(OLD)
    engine.update_weights()
    saved = engine.counts["saved blocks"]
    run_without_a_reset(engine, NEW)
    assert engine.counts["saved blocks"] == saved
    assert "call reset_prefix_cache" in ucm_log.text
    assert outcome(engine, NEW) == {"new": 72, "tail": 3}
    assert engine.run(NEW) == 72


def test_a_request_that_runs_across_an_update_saves_nothing_more(start):
    engine = start(max_num_batched_tokens=8, enable_prefix_caching=False)
    engine.may_read_early = True  # its answer is of both weights, as without UCM
    name = engine.add(OLD, max_tokens=20)
    engine.step_until(lambda: engine.first_computed)
    engine.update_weights()
    engine.step_until(lambda: engine.answers[name])
    engine.abort(name)
    engine.drain()
    assert not engine.counts["saved blocks"]


def test_calls_that_leave_the_weights_keep_the_cache(start):
    engine = start()
    engine.run(OLD)
    engine.update_weights(1)
    engine.update_weights(-1)
    assert engine.core.reset_prefix_cache(reset_connector=True)
    assert engine.run(OLD) == 72


def test_a_program_that_reaches_the_weights_itself_is_noticed(start, monkeypatch):
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    start().run(OLD)
    engine = start(enable_prefix_caching=False)
    engine.weights += 1
    assert run_without_a_reset(engine, OLD) == 0


def test_so_is_a_change_some_time_after_the_call_that_prepared_it(start):
    engine = start(enable_prefix_caching=False)
    engine.update_weights(0)
    run_without_a_reset(engine, OLD)
    engine.weights += 1
    assert run_without_a_reset(engine, OLD) == 0


@pytest.mark.parametrize("static", [False, True])
def test_the_weights_are_not_read_without_cause(start, monkeypatch, static):
    monkeypatch.setattr(_fingerprints, "take", None)
    engine = start(settings={"static_weights": static})
    if static:
        engine.update_weights(0)
    assert [engine.run(OLD), engine.run(OLD)] == [0, 72]


class Holder:
    def __init__(self, dtype):
        self.model = torch.nn.Linear(1031, 1033).to(dtype)
        self.model.weight.data = self.model.weight.data.t()

    def get_model(self):
        return self.model


def flip_a_bit(weight):
    weight.t().view(torch.uint8)[-1, -3] ^= 1


def swap_two_rows(weight):
    weight[[5, 6]] = weight[[6, 5]]


@pytest.mark.parametrize("change", [flip_a_bit, swap_two_rows, torch.Tensor.neg_])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_any_change_shows_in_the_whole_fingerprint(dtype, change):
    worker = Holder(dtype)
    before = _fingerprints.take(worker, True)
    assert before.whole
    assert before == _fingerprints.take(worker, True)
    change(worker.model.weight.data)
    assert before.whole != _fingerprints.take(worker, True).whole
