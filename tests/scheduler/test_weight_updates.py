"""Weights that change in a running engine. The scripted workers check each byte of KV against the
weights that they hold then, and each block that is saved against those that named it."""

from concurrent.futures import Future
from types import SimpleNamespace

import pytest
import torch

from tests.scheduler import extras
from tests.scheduler.script import prompt_of
from tests.scheduler.test_hit_stats import outcome
from ucm._weights import fingerprints
from ucm.integration.vllm._connector import connector
from ucm.integration.vllm._identity import model_digest, namespaces, tracker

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
    assert outcome(engine, NEW) == {"private": 72, "tail": 3}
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
    monkeypatch.setattr(fingerprints, "take", None)
    engine = start(settings={"static_weights": static})
    if static:
        engine.update_weights(0)
    assert [engine.run(OLD), engine.run(OLD)] == [0, 72]


def flip_a_bit(weight):
    weight.t().view(torch.uint8)[-1, -3] ^= 1


def swap_two_rows(weight):
    weight[[5, 6]] = weight[[6, 5]]


@pytest.mark.parametrize("change", [flip_a_bit, swap_two_rows, torch.Tensor.neg_])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_any_change_shows_in_the_whole_fingerprint(dtype, change):
    model = torch.nn.Linear(1031, 1033).to(dtype)
    model.weight.data = model.weight.data.t()
    before = fingerprints.take([model], True)
    assert before.whole
    assert before == fingerprints.take([model], True)
    change(model.weight.data)
    assert before.whole != fingerprints.take([model], True).whole


def test_the_epoch_that_answers_follow_changes_with_the_weights_alone(start):
    engine = start()
    engine.run(OLD)
    assert engine.core.ucm_weights_epoch() == ("", False)
    engine.update_weights(0)
    assert engine.core.ucm_weights_epoch() == ("", True)
    engine.update_weights()
    assert engine.core.ucm_weights_epoch() == (None, True)  # vLLM's cache has the old KV
    assert engine.core.reset_prefix_cache()
    epoch = engine.core.ucm_weights_epoch()
    assert epoch[0]
    assert engine.core.ucm_weights_epoch() == epoch


@pytest.mark.parametrize(("theirs", "after_restart"), [(b"ours", 72), (b"others", 0), (b"", 0)])
def test_a_worker_on_another_host_must_have_the_same_files(
    start, monkeypatch, theirs, after_restart
):
    monkeypatch.setattr(namespaces, "weights_digest", lambda *_, **__: done(b"ours"))
    monkeypatch.setattr(tracker, "digest_here", lambda _: done(b"ours"))
    monkeypatch.setattr(model_digest, "digest_here", lambda _: done(theirs))
    with monkeypatch.context() as patch:
        patch.setattr(connector, "socket", SimpleNamespace(gethostname=lambda: "another"))
        engine = start(settings={"weights_id": None})
    assert outcome(engine, NEW) == {"hashing_weights": 75}
    assert [engine.run(OLD), engine.run(OLD)] == [0, 72]
    assert start(settings={"weights_id": None}).run(OLD) == after_restart


def test_an_adapter_that_is_replaced_as_a_worker_reads_it_stores_nothing(start, tmp_path):
    engine, adapter = start(enable_lora=True), extras.adapter(tmp_path, 0)
    (worker,), file = engine.workers, tmp_path / "adapter-0/adapter_model.safetensors"
    execute = worker.execute_model

    def replace_and_execute(step):
        if step.num_scheduled_tokens:
            file.write_text("another")
        return execute(step)

    worker.execute_model = replace_and_execute
    engine.run(OLD, extras=adapter)
    assert not engine.counts["saved blocks"]


def done(result):
    future = Future()
    future.set_result(result)
    return future
