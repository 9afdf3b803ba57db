"""A tenant's records carry its tag on every path, and its erasure disturbs no other."""

import json

import pytest

from harness.cli import ucm
from tests.python.test_follower import until
from tests.scheduler import extras
from tests.scheduler.blend_engine import BlendEngine
from tests.scheduler.script import prompt_of
from tests.scheduler.sparse_engine import SparseEngine
from tests.scheduler.test_blend import QUESTION, A, B
from tests.scheduler.test_hand_off import KINDS, REMOTE_DECODE, answer, host, send  # noqa: F401
from tests.scheduler.test_hit_stats import asking
from tests.scheduler.test_sparse_presets import OFFLOADED, offload
from ucm._ids import tenant_tag

PROMPT = prompt_of("tenants", 75)
ERASED, KEPT = extras.salt(1), extras.salt(2)
TAG = tenant_tag("tenant 1").hex()


def command(engine, workspace, *arguments):
    engine.workers[0].connector._worker.path.store.flush().finish()
    (file := workspace.root / "ucm.json").write_text(json.dumps(engine.ucm.launch_config))
    outcome = ucm(*arguments, "--json", "--config", file)
    assert outcome.code == 0
    return outcome


def erase(engine, workspace):
    command(engine, workspace, "purge", "--cache-salt", "tenant 1", "--yes")


def tenants(engine, workspace):
    tiers = command(engine, workspace, "stat").json["tiers"]
    return {each["tenant"] for tier in tiers for each in tier["tenants"]}


def ask(engine, prompt, tenant, tokens=1):
    """Without a reset of vLLM's own cache. Gives the blocks that it saved."""
    before = engine.counts["saved blocks"]
    engine.add(prompt, tokens, extras=tenant)
    engine.drain()
    return engine.counts["saved blocks"] - before


@KINDS
def test_prompts_answers_forks_and_hand_offs_carry_the_tag(host, workspace, model):  # noqa: F811
    engine = host(model, tensor_parallel_size=2)
    engine.run(PROMPT, 30, extras=ERASED)
    engine.run(PROMPT[:44] + prompt_of("fork", 40), extras=ERASED)
    answer(engine, send(engine, prompt_of("handed off", 75), REMOTE_DECODE, extras=ERASED))
    engine.drain()
    assert tenants(engine, workspace) == {TAG}
    engine.run(PROMPT)
    assert tenants(engine, workspace) == {TAG, "none"}


@pytest.mark.parametrize("engine_class", [BlendEngine])
def test_blends_chunks_carry_the_tag(start, workspace):
    engine = start()
    engine.run(A + B + QUESTION, extras=extras.Extras({"cache_salt": "tenant 1"}, {}))
    assert (engine.counts["prefills"] > 0, tenants(engine, workspace)) == (True, {TAG})


@pytest.mark.parametrize("engine_class", [SparseEngine])
def test_offloaded_blocks_carry_the_tag(start, workspace):
    engine = start(OFFLOADED)
    offload(engine, extras=ERASED)
    assert tenants(engine, workspace) == {TAG}


@pytest.mark.parametrize("pipeline", ["Cache|Posix", "Cache"])
def test_only_the_erased_tenants_old_blocks_are_not_saved_again(start, workspace, pipeline):
    engine, longer = start(pipeline=pipeline), PROMPT + prompt_of("more", 40)
    engine.run(PROMPT, extras=KEPT)
    ask(engine, PROMPT, ERASED)
    erase(engine, workspace)
    assert [ask(engine, each, ERASED) for each in (PROMPT, longer)] == [0, 0]
    assert TAG not in tenants(engine, workspace)
    assert ask(engine, longer, KEPT)
    assert engine.run(longer, extras=KEPT) == 112
    assert [engine.run(PROMPT, extras=ERASED) for _ in range(2)] == [0, 72]


def test_another_tenant_still_saves_again_from_vllms_cache(start, workspace):
    engine = start(pipeline="Posix")
    engine.run(PROMPT, extras=KEPT)
    erase(engine, workspace)
    for record in workspace.records():
        record.unlink()
    for _ in range(2):
        ask(engine, PROMPT, KEPT)
    assert engine.run(PROMPT, extras=KEPT) == 72


def test_of_the_requests_that_run_across_it_only_the_tenants_stop_saving(start, workspace):
    engine = start(max_num_batched_tokens=16, long_prefill_token_threshold=8)
    for tenant in (ERASED, KEPT):
        engine.add(PROMPT, max_tokens=20, extras=tenant)
    engine.step_until(lambda: len(engine.first_computed) == 2)
    erase(engine, workspace)
    engine.drain()
    assert [engine.run(PROMPT, extras=each) for each in (KEPT, ERASED)] == [72, 0]


def test_only_its_pins_are_given_up(start, workspace):
    engine = start()
    for tenant in (ERASED, KEPT):
        engine.run(PROMPT, extras=tenant, **asking(ucm_pin=True))
    pins = engine.ucm._side.scheduler.pins
    until(lambda: pins.maintain() or not pins._pending)
    erase(engine, workspace)
    assert len(pins._pins) == 1


def test_an_engine_follows_a_purge_on_another_host(host, workspace):  # noqa: F811
    elsewhere = workspace.pools / "another host"
    elsewhere.mkdir()
    here, there = host(), host(store={"cache_directory": str(elsewhere)})
    for tenant in (ERASED, KEPT):
        there.run(PROMPT, extras=tenant)
    assert TAG in tenants(there, workspace)
    erase(here, workspace)
    until(lambda: TAG not in tenants(there, workspace))
    assert [there.run(PROMPT, extras=each) for each in (KEPT, ERASED)] == [72, 0]


def test_an_engine_sweeps_out_what_is_past_max_age(start, workspace):
    engine = start(store={"max_age": "1s"})
    engine.run(PROMPT)
    assert engine.counts["saved blocks"]
    until(lambda: not tenants(engine, workspace))
