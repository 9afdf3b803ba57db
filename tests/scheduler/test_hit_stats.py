"""Why tokens miss, and the choices that one request can make."""

from collections import Counter
from concurrent.futures import Future

import pytest

from tests.scheduler.engine import Engine
from tests.scheduler.script import prompt_of
from ucm._core import Store
from ucm._metrics import registry
from ucm._prefix.scheduler.search import Search
from ucm.integration.vllm._identity import namespaces
from ucm.integration.vllm._identity.chains import RequestChain

PROMPT = prompt_of("outcomes", 75)
MODELS = ["full", "window hybrid", "state hybrid"]


def asking(**params):
    return {"extra_args": {"kv_transfer_params": params}}


def outcome(engine, prompt, **sampling):
    """Tokens by tier and by reason, as they leave the engine's core."""
    tokens, step = Counter(), engine.core.step_fn

    def watched():
        outputs, executed = step()
        for batch in (outputs or {}).values():
            stats = batch.scheduler_stats and batch.scheduler_stats.kv_connector_stats
            for readings in (stats or {}).values():
                for name, _, label, values in readings:
                    tokens[label] += values[0] if name in ("hit_tokens", "missed_tokens") else 0
        return outputs, executed

    registry.take()
    engine.core.step_fn = watched
    engine.run(prompt, **sampling)
    engine.core.step_fn = step
    return +tokens


@pytest.mark.parametrize("model", MODELS)
def test_each_token_is_a_hit_in_a_tier_or_a_miss_with_a_reason(start, model, ucm_log):
    engine = start(model)
    assert outcome(engine, PROMPT) == {"new": 72, "tail": 3}
    assert "request_id: 0, missed tokens: new 72, tail 3" in ucm_log.messages
    assert outcome(engine, PROMPT) == {"Cache": 72, "tail": 3}
    assert outcome(start(model), PROMPT) == {"Posix": 72, "tail": 3}


def test_what_was_asked_before_counts_as_evicted(start, workspace):
    engine = start(pipeline="Posix")
    engine.run(PROMPT[:33])
    for record in workspace.records():
        record.unlink()
    assert outcome(engine, PROMPT) == {"evicted": 32, "new": 40, "tail": 3}


def test_a_prefix_without_its_state(start):
    engine = start("state hybrid")
    engine.run(PROMPT)
    assert outcome(engine, [*PROMPT[:20], 1, 1]) == {"no_state": 20, "tail": 2}


def test_what_has_no_ids_is_not_cacheable(start, monkeypatch):
    monkeypatch.setattr(RequestChain, "ids", lambda *_: b"")  # as for an adapter that is in doubt
    assert outcome(start(), PROMPT) == {"not_cacheable": 72, "tail": 3}


@pytest.mark.parametrize("model", MODELS)
def test_what_a_load_failed_to_bring_is_no_hit(start, model):
    start(model).run(PROMPT)
    engine = start(model)
    engine.load_failures = 1
    tokens = outcome(engine, PROMPT)
    assert tokens["load_failed"] > 0
    assert tokens["load_failed"] + tokens["Posix"] + tokens["tail"] == tokens.total() == len(PROMPT)
    assert model == "full" or not tokens["Posix"]


def test_a_load_by_layer_counts_once_it_has_worked(start):
    engine = start(settings={"use_layerwise": True})
    engine.run(PROMPT)
    assert outcome(engine, PROMPT) == {"Cache": 72, "tail": 3}


def test_a_load_whose_client_leaves_is_neither_a_hit_nor_a_failure(start, monkeypatch):
    start().run(PROMPT)
    engine, counts = start(), Counter()
    monkeypatch.setattr(registry, "update", lambda name, value, *_: counts.update({name: value}))
    engine.delays, engine.load_failures = (5, 5), 1
    name = engine.add(PROMPT)
    engine.step_until(lambda: engine.stage(name) == "WAITING_FOR_REMOTE_KVS")
    engine.abort(name)
    engine.drain()
    assert (counts["load_requests_num"], counts["hit_tokens"], counts["failed_loads"]) == (1, 0, 0)


def test_a_preempted_request_counts_once(start, monkeypatch):
    engine, counts = start(blocks=10, enable_prefix_caching=False, pipeline="Cache"), Counter()
    monkeypatch.setattr(registry, "update", lambda name, value, *_: counts.update({name: value}))
    for seed in range(2):
        engine.add(prompt_of(seed, 35), max_tokens=100)
    engine.drain()
    assert engine.counts["preemptions"]
    assert (counts["hit_tokens"], counts["missed_tokens"]) == (0, 2 * 35)


@pytest.mark.usefixtures("prompt_lookups")
def test_a_request_that_computes_every_token_blames_no_tier(start, monkeypatch):
    engine = start()
    engine.run(PROMPT)
    assert outcome(engine, PROMPT, skip_reading_prefix_cache=True) == {"opted_out": 72, "tail": 3}
    monkeypatch.setattr(Search, "poll", lambda *_, **__: None)  # vLLM does not wait for its lookup
    assert outcome(engine, PROMPT, skip_reading_prefix_cache=True) == {"opted_out": 75}


def test_a_slow_tier_and_a_tier_that_is_down(start, monkeypatch):
    start().run(PROMPT)
    engine = start(settings={"recompute_if_faster": True})
    engine.slow_down_the_disk()
    assert outcome(engine, PROMPT) == {"slower_to_load": 72, "tail": 3}
    monkeypatch.setattr(Store, "is_healthy", lambda _: False)
    assert outcome(engine, prompt_of("other", 75)) == {"tier_down": 72, "tail": 3}


@pytest.mark.parametrize("model", MODELS)
def test_a_request_can_skip_saving_or_loading(start, workspace, model):
    engine = start(model, pipeline="Posix")
    engine.run(PROMPT, 20, **asking(ucm_save=False))
    assert workspace.records() == []
    assert outcome(engine, PROMPT, **asking(ucm_load=False)) == {"opted_out": 75}
    assert engine.run(PROMPT, **asking(ucm_load=False)) == 0
    assert engine.run(PROMPT, **asking(ucm_save=False, ucm_load="true", ucm_pin=[1])) == 72


@pytest.mark.parametrize(
    ("model", "first_time"),
    [
        ("full", {"Cache": 32, "fork": 12}),
        ("window hybrid", {"Cache": 32, "fork": 12}),
        ("state hybrid", {"no_state": 44}),
        ("pure state", {"no_state": 44}),
    ],
)
def test_a_fork_misses_once_under_its_own_reason_and_then_hits(start, model, first_time):
    engine, rest = start(model), {"new": 8, "tail": 3}
    engine.run(PROMPT)
    assert outcome(engine, PROMPT[:45] + [100] * 10) == first_time | rest
    assert outcome(start(model), PROMPT[:45] + [200] * 10) == {"Posix": 44} | rest


def test_requests_miss_and_store_nothing_until_the_weights_are_hashed(start, monkeypatch):
    start().run(PROMPT)
    namespace, hashed, real = Future(), [], namespaces.engine_namespace
    monkeypatch.setattr(
        namespaces, "engine_namespace", lambda *given: hashed.append(real(*given)) or namespace
    )
    engine = start()
    assert outcome(engine, PROMPT) == {"hashing_weights": 75}
    assert not engine.counts["saved blocks"]
    namespace.set_result(hashed[0].result())
    assert outcome(engine, PROMPT) == {"Posix": 72, "tail": 3}


def test_a_hash_that_ends_after_a_reset_does_not_name_the_new_weights(start, monkeypatch):
    old = start()
    old.run(PROMPT)
    namespace = Future()
    monkeypatch.setattr(namespaces, "engine_namespace", lambda *_: namespace)
    engine = start()
    engine.sleep_and_wake(new_weights=True)
    namespace.set_result(namespaces.Identity(old.ucm._side.scheduler.namespace, b"digest"))
    assert engine.run(PROMPT) == 0


def test_a_request_under_the_persist_threshold_is_neither_looked_up_nor_saved(start):
    engine = start(settings={"persist_token_threshold": 75})
    engine.run(PROMPT[:74])
    assert [engine.run(PROMPT), engine.run(PROMPT)] == [0, 72]
    assert outcome(engine, PROMPT[:74]) == {"opted_out": 74}


def test_a_hit_within_the_load_threshold_is_computed(start):
    engine = start(settings={"load_tokens_threshold": 32})
    engine.run(PROMPT)
    assert outcome(engine, PROMPT[:33]) == {"opted_out": 32, "tail": 1}
    assert engine.run(PROMPT[:49]) == 48


def test_hit_ratio_caps_a_hit(start):
    engine = start(settings={"hit_ratio": 0.5})
    engine.run(PROMPT)
    assert outcome(engine, PROMPT) == {"Cache": 32, "opted_out": 43}


def test_no_metrics_leave_the_engine_if_they_are_off(start):
    assert outcome(start(settings={"enable_metrics": False}), PROMPT) == {}


@pytest.mark.parametrize(
    "saying",
    [lambda value: asking(ucm_save=value), lambda value: {"extra_args": {"ucm_save": value}}],
    ids=["kv_transfer_params", "vllm_xargs"],
)
def test_only_a_plain_yes_lets_a_request_be_stored(start, saying):
    engine = start()
    for value in (False, "false", "False", 0, 0.0, "no", "", "flase", [], {}, 2):
        engine.run(PROMPT, **saying(value))
        assert not engine.counts["saved blocks"], value
    for seed, value in enumerate((True, "True", 1, 1.0, None)):
        engine.run(prompt_of(seed, 20), **saying(value))
        assert engine.run(prompt_of(seed, 20)) == 19, value


def test_a_fork_is_seen_by_any_engine_that_shares_the_pool(start, workspace):
    first = Engine(workspace)
    try:
        first.run(PROMPT)
        missed = outcome(start(), PROMPT[:45] + [100] * 10)
    finally:
        first.stop()
    assert missed == {"Cache": 32, "fork": 12, "new": 8, "tail": 3}


def test_what_opted_out_of_saving_is_new_and_not_evicted_the_next_time(start):
    engine = start()
    engine.run(PROMPT, **asking(ucm_save=False))
    assert outcome(engine, PROMPT) == {"new": 72, "tail": 3}
