"""`ucm purge` beside a running engine, whose own prefix cache it cannot reach."""

import json

import pytest

from harness.cli import ucm
from tests.scheduler.script import prompt_of
from tests.scheduler.test_hand_off import KINDS, decode, host, prefill  # noqa: F401
from tests.scheduler.test_pins import pin
from tests.scheduler.test_weight_updates import run_without_a_reset

PROMPT = prompt_of("purged", 75)


def purge(engine, workspace, *flags):
    engine.drain()
    engine.workers[0].connector._worker.path.store.flush().finish()
    (file := workspace.root / "ucm.json").write_text(json.dumps(engine.ucm.launch_config))
    outcome = ucm("purge", *(flags or ["--all"]), "--yes", "--config", file)
    assert outcome.code == 0
    assert "/reset_prefix_cache" in outcome.out
    return engine.counts["saved blocks"]


@KINDS
@pytest.mark.parametrize("pipeline", ["Cache|Posix", "Posix", "Cache"])
def test_blocks_from_before_are_saved_only_once_they_are_recomputed(
    start, workspace, model, pipeline
):
    engine = start(model, pipeline=pipeline)
    engine.run(PROMPT)
    saved = purge(engine, workspace)
    for prompt in (PROMPT, PROMPT + prompt_of("more", 40), PROMPT[:40] + prompt_of("fork", 40)):
        if run_without_a_reset(engine, prompt):
            assert engine.counts["saved blocks"] == saved
    assert [engine.run(PROMPT) < 72, engine.run(PROMPT)] == [True, 72]


def test_blocks_from_after_are_saved_again_from_vllms_cache(start, workspace):
    engine = start(pipeline="Posix", max_num_batched_tokens=16)
    purge(engine, workspace)
    engine.run(PROMPT)
    for record in workspace.records():
        record.unlink()
    run_without_a_reset(engine, PROMPT)
    run_without_a_reset(engine, PROMPT)
    assert engine.run(PROMPT) == 72


def test_what_a_purge_left_in_the_store_is_built_on(start, workspace):
    engine, longer = start(), PROMPT + prompt_of("more", 40)
    engine.run(PROMPT)
    purge(engine, workspace, "--older-than", "1d")
    run_without_a_reset(engine, longer)
    assert engine.run(longer) == 112


def test_a_request_that_runs_across_a_purge_saves_nothing_more(start, workspace, monkeypatch):
    engine = start(max_num_batched_tokens=8)
    engine.add(PROMPT, max_tokens=20)
    engine.step_until(lambda: engine.first_computed)
    with monkeypatch.context() as patch:
        patch.setattr(engine, "drain", lambda: None)
        purge(engine, workspace)
    engine.drain()
    assert not engine.counts["saved blocks"]


def test_an_idle_engine_gives_up_its_pins_unless_they_are_newer(start, workspace):
    engine = start()
    pin(engine, PROMPT, True)
    purge(engine, workspace, "--older-than", "1d")
    assert engine.ucm._side.scheduler.pins.all()
    purge(engine, workspace)
    engine.assert_no_pins()


def test_a_decoder_does_not_wait_for_them(host, workspace):  # noqa: F811
    prefiller, decoder = host(), host()
    prefill(prefiller, PROMPT)
    purge(prefiller, workspace)
    assert decode(decoder, PROMPT, prefill(prefiller, PROMPT), prefiller) == 0
