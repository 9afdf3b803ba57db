"""What a connector costs a GPU's short steps, counted in steps and calls."""

import time
from collections import Counter
from contextlib import ExitStack, closing
from types import SimpleNamespace

import pytest
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1

from harness.paced_engine import PacedEngine, prompt
from ucm._metrics import registry
from ucm._prefix.scheduler.scheduler import Scheduler
from ucm.integration.vllm._connector import scheduler_side
from ucm.integration.vllm._identity import chains

pytestmark = pytest.mark.usefixtures("prompt_lookups")
POLLS = hasattr(KVConnectorBase_V1, "supports_transfer_polling")
RECORD, LONG = 128, 20_000


@pytest.fixture
def start(workspace):
    with ExitStack() as stack:

        def start_engine(decoding=1, **settings):
            settings = workspace.settings(cache_buffer_capacity_gb="64MiB", **settings)
            engine = PacedEngine(workspace.root / "model", settings, step_seconds=0, blocks=9000)
            stack.enter_context(closing(engine))
            engine.step(*(engine.request(prompt(n, 200 + 9 * n), 1100) for n in range(decoding)))
            engine.run(4)
            return engine

        yield start_engine


def spy(monkeypatch, owner, name):
    calls, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **k: calls.append(a) or real(*a, **k))
    return calls


def store(engine, tokens):
    outcome = engine.start(tokens)
    engine.run(12)
    engine.empty_own_cache()
    return outcome


def test_a_hit_in_cache_starts_two_steps_after_a_miss_would(start):
    engine, tokens = start(), prompt("hit", 1025)
    assert store(engine, tokens) == (0, 0)
    assert engine.start(tokens) == (2 if POLLS else 4, 1024)


def test_a_short_hit_in_cache_is_computed_among_long_steps(start, ucm_log):
    engine, tokens = start(store_pipeline="Cache|Empty"), prompt("hit", 129)
    store(engine, tokens)
    policy = engine.core.scheduler.connector._side.scheduler.planner.policy
    policy.steps._clock = lambda: engine.worker.stream.ended * 0.25
    policy.steps._last_end = 0
    engine.core.scheduler.scheduler_config.long_prefill_token_threshold = 4096
    engine.step(engine.request(prompt("long", 40_000), 1))
    engine.run(6)
    assert engine.start(tokens) == (0, 0)
    assert "missed tokens: slower_to_load 128" in ucm_log.text


def test_a_decoding_request_is_visited_only_to_save_four_records(start, monkeypatch):
    engine = start(decoding=8)
    visits = spy(monkeypatch, Scheduler, "advance")
    saves = spy(monkeypatch, engine.worker.connector._worker.path, "dump")
    engine.run(8 * RECORD)
    assert len(saves) == 2 * 8
    assert len(visits) <= 2 * len(saves)
    engine.drain()
    engine.empty_own_cache()
    assert engine.start(prompt(0, 200) + [7] * 1100)[1] == 1296


def test_a_long_new_prompt_starts_before_most_of_it_is_hashed(start, monkeypatch, ucm_log):
    engine, tokens = start(), prompt("long", LONG)
    hashed = spy(monkeypatch, chains, "block_ids")
    assert engine.start(tokens) == (0, 0)
    assert sum(len(words) for _, words, _ in hashed) == 1024
    assert f"missed tokens: new {LONG - 1}, tail 1" in ucm_log.text
    engine.run(12)
    assert sum(len(words) for _, words, _ in hashed) == LONG
    engine.empty_own_cache()
    fork = tokens[:18_000] + prompt("fork", 100)
    assert store(engine, fork)[1] == 18_000 - 18_000 % RECORD
    assert store(engine, tokens[:18_000] + prompt("third", 100))[1] == 18_000


def test_a_long_prompt_that_only_the_disk_knows_hits_in_full(start, workspace):
    tokens = prompt("long", LONG + 1)
    store(start(store_pipeline="Posix"), tokens)
    assert start(store_pipeline="Posix").start(tokens)[1] == LONG


@pytest.mark.parametrize("ending", ["an abort", "a pause"])
def test_metrics_are_seldom_taken_from_a_busy_engine_and_all_before_it_rests(
    start, monkeypatch, ending
):
    from vllm.v1.core.sched.interface import PauseState

    monkeypatch.setattr(scheduler_side, "_METRICS_PERIOD", 1e6)
    engine, counts = start(), Counter()
    registry.take()
    takes = spy(monkeypatch, registry, "take")
    engine.start(prompt("miss", 257))
    engine.run(20)
    assert not takes
    if ending == "a pause":
        engine.core.scheduler.set_pause_state(PauseState.PAUSED_ALL)
    else:
        engine.core.abort_requests(["0"])
    while engine.core.scheduler.has_requests() or engine.core.batch_queue:
        engine.step()
        for batch in (engine.outputs or {}).values():
            for readings in (batch.scheduler_stats.kv_connector_stats or {}).values():
                counts.update({(name, label): sum(values) for name, _, label, values in readings})
    assert counts["missed_tokens", "new"] == 256


def test_no_metrics_are_taken_before_the_first_token_of_a_hit_on_an_idle_engine(start, monkeypatch):
    engine, tokens = start(decoding=0), prompt("hit", 1025)
    store(engine, tokens)
    engine.drain()
    later = time.monotonic() + 3600
    monkeypatch.setattr(scheduler_side, "time", SimpleNamespace(monotonic=lambda: later))
    takes = spy(monkeypatch, registry, "take")
    engine.step(request := engine.request(tokens, 100))
    engine.run(20)
    assert engine.worker.first_steps[request.request_id][1] == 1024
    assert not takes
    later += 1
    engine.run(4)
    assert takes
