"""Pins, their limits, and vLLM's `kv_hints`."""

import itertools
import math

import pytest
from vllm.v1.kv_hints import KvHintAction, KvHintsEnvelope

from tests.scheduler.engine import Extras, eventually
from tests.scheduler.script import prompt_of
from tests.scheduler.test_hit_stats import MODELS, asking
from ucm._ids import engine_salt, tenant_tag
from ucm.integration.vllm._connector.operator_calls import CALL
from ucm.integration.vllm._engine.transfer_params import _MARK

PROMPT = prompt_of("pinned", 75)
ROOMY = {"clients": {"max_pin_share": 0.5, "total_pin_share": 0.5}}
_messages = itertools.count()


def sender(salt=None, *actions, version="0.1", **more):
    """Each action is its kind and its payload."""
    listed = [KvHintAction(str(n), f"cpu.{kind}", "1.0", x) for n, (kind, x) in enumerate(actions)]
    hints = KvHintsEnvelope(version, str(next(_messages)), listed) if actions else None
    return {"extras": Extras({"cache_salt": salt, "kv_hints": hints, **more}, {})}


def settle(engine):
    pins = engine.ucm._side.scheduler.pins
    eventually(lambda: not (pins._pending or pins._removals))


def send(engine, prompt, **options):
    hit = engine.run(prompt, **options)
    settle(engine)
    return hit


def pin(engine, prompt, value, salt=None, **more):
    send(engine, prompt, **asking(ucm_pin=value, **more), **sender(salt))
    return engine.transfer_params[str(len(engine.scripts) - 1)]["ucm_pinned_tokens"]


def ask(engine, name, **arguments):
    return getattr(engine.core, CALL)(name, arguments)


def lives(engine):
    """In minutes."""
    seconds = (each["seconds_left"] for each in ask(engine, "list_pins")["pins"])
    return sorted(math.inf if each is None else round(each / 60) for each in seconds)


def share(engine):
    store = engine.ucm._side.scheduler._store.stats()
    return store.cache_pinned_bytes / store.cache_capacity_bytes


def flood(engine):
    for number in range(30):
        engine.run(prompt_of(f"flood {len(engine.scripts)} {number}", 75))


@pytest.mark.parametrize("model", MODELS)
def test_a_pinned_prompt_outlasts_a_flood_until_it_is_let_go(start, model):
    cache = "2MiB" if model != "state hybrid" else "4MiB"
    engine = start(model, pipeline="Cache", cache=cache, settings=ROOMY)
    assert pin(engine, PROMPT, True) == 72
    flood(engine)
    assert engine.run(PROMPT) == 72
    assert pin(engine, PROMPT, 0) == 0
    engine.assert_no_pins()


def test_a_pin_ends_in_an_idle_engine_and_needs_room_in_cache(start, ucm_log):
    engine = start(pipeline="Cache", cache="1MiB", settings=ROOMY)
    assert pin(engine, PROMPT, 0.2) == 72
    engine.assert_no_pins()
    flood(engine)
    assert engine.run(PROMPT) == 0
    for number in range(20):
        pin(engine, prompt_of(f"pinned {number}", 75), True, ucm_operator=_MARK)
    assert 0 < share(engine) <= 0.5
    assert "a prompt is not pinned" in ucm_log.text
    assert pin(start(pipeline="Posix"), PROMPT, True) == 0


def test_only_the_operators_pin_has_no_end_and_no_client_releases_it(start):
    limits = {
        "acme": {"max_pin_seconds": 7200},
        f"tag:{tenant_tag('b').hex()}": {"max_pin_seconds": 0},
    }
    engine = start(settings={"clients": {"tenants": limits}})
    pin(engine, PROMPT, True, ucm_operator=_MARK)
    pin(engine, PROMPT, True, ucm_operator=_MARK.decode())
    pin(engine, PROMPT, 10**6, engine_salt("own", "key\nacme", "acme"))
    assert pin(engine, PROMPT, 60, "b") == 0
    assert lives(engine) == [60, 120, math.inf]
    pin(engine, PROMPT, 0)
    assert lives(engine) == [120, math.inf]


@pytest.mark.parametrize("engines", [1, 2])
def test_a_tenant_has_its_share_and_many_tenants_have_theirs(start, monkeypatch, engines):
    monkeypatch.setattr("ucm.integration.vllm._engine.replicas.local_engines", lambda: engines)
    engine = start(pipeline="Cache", cache="4MiB")
    for salts, most in [(itertools.repeat("a"), 0.1), (map(str, itertools.count()), 0.25)]:
        for salt in itertools.islice(salts, 30):
            pin(engine, prompt_of(f"pinned {len(engine.scripts)}", 75), True, salt)
        assert 0.7 * most < share(engine) * engines <= most
    assert pin(engine, PROMPT, True, "a", ucm_operator=_MARK) == 72


def test_pins_that_share_records_count_them_once_and_are_limited_in_number(start, monkeypatch):
    monkeypatch.setattr("ucm._prefix.scheduler.pins._MAX_PINS_OF_A_TENANT", 3)
    engine = start()
    pins = engine.ucm._side.scheduler.pins
    pin(engine, PROMPT[:65], 60)
    size = pins._size
    assert [pin(engine, PROMPT[:64] + [n] * 17, 60) for n in (5, 6, 7, 6)] == [80, 80, 0, 80]
    assert pins._size == size * (64 + 2 * 16) // 64
    pins.release_all()
    assert (pins._size, pins._count, pins._accounts) == (0, 0, {})


def test_a_lease_grows_with_its_session_and_is_never_shortened(start):
    engine = start(pipeline="Cache", cache="2MiB", settings=ROOMY)
    send(engine, PROMPT[:40], **sender(None, ("retain", {}), session_id="s"))
    assert lives(engine) == [5]
    send(engine, PROMPT, **sender(None, ("retain", {"lease_id": "s", "ttl_s": 10**400})))
    send(engine, PROMPT, **sender(None, ("retain", {"lease_id": "s", "ttl_s": 1})))
    assert lives(engine) == [60]
    flood(engine)
    assert engine.run(PROMPT) == 72
    send(engine, [7, 8], **sender(None, ("release", {}), session_id="s"))
    engine.assert_no_pins()
    assert engine.run(PROMPT) == 72


@pytest.mark.parametrize("model", MODELS)
def test_only_its_own_tenant_can_release_or_invalidate_a_lease(start, workspace, model):
    engine, lease = start(model), {"lease_id": "s"}
    send(engine, PROMPT, **sender("a", ("retain", lease)))
    for stranger in ("b", None):
        send(engine, [7, 8], **sender(stranger, ("release", lease), ("invalidate", lease)))
    assert (lives(engine), engine.run(PROMPT, **sender("a"))) == ([5], 72)
    send(engine, [7, 8], **sender("a", ("invalidate", lease)))
    if model == "full":
        assert workspace.records() == []
    assert lives(engine) == []
    assert engine.run(PROMPT, **sender("a")) < 72


def test_an_invalidation_spares_what_another_pin_holds(start, ucm_log):
    engine, lease = start(), {"lease_id": "s"}
    pin(engine, PROMPT[:33], True, ucm_operator=_MARK)
    send(engine, PROMPT, **sender(None, ("retain", lease)))
    send(engine, [7, 8], **sender(None, ("invalidate", lease)))
    assert engine.run(PROMPT) == 32
    assert "remain" not in ucm_log.text


def test_a_release_overtakes_a_retain_that_is_still_running(start):
    engine, lease = start(), {"lease_id": "s"}
    for salt in ("a", "b"):
        engine.add(PROMPT, max_tokens=20, **sender(salt, ("retain", lease)))
    engine.add([7, 8], **sender("a", ("release", lease)))
    engine.drain()
    assert [each["tag"] for each in ask(engine, "list_pins")["pins"]] == [tenant_tag("b").hex()]


def test_a_request_that_invalidates_itself_stores_nothing(start):
    engine = start()
    send(engine, PROMPT, **sender(None, ("invalidate", {"scope": "request"})))
    assert [engine.run(PROMPT) for _ in range(2)] == [0, 72]


def test_hints_that_are_not_understood_ask_for_nothing(start):
    engine, lease = start(), {"lease_id": "s"}
    payloads = [{}, {"lease_id": 7}, {"lease_id": "x" * 257}]
    payloads += [lease | {"ttl_s": each} for each in (0, -1, True, "5", math.nan, math.inf)]
    unknown = [("keep", lease), ("invalidate", {"scope": "all"})]
    send(engine, PROMPT, **sender(None, *(("retain", each) for each in payloads), *unknown))
    assert send(engine, PROMPT, **sender(None, ("retain", lease), version="9")) == 72
    assert lives(engine) == []


@pytest.mark.parametrize("model", MODELS)
def test_the_operator_sees_where_a_prompt_lies(start, workspace, model):
    def look_up(salt):
        return ask(engine, "look_up", tokens=PROMPT, cache_salt=salt, adapter=None).result()

    engine = start(model)
    engine.run(PROMPT, **sender("a"))
    assert look_up("a")["tiers"] == {"Cache": 72, "Posix": 0}
    assert look_up("b")["ucm_tokens"] == look_up("b")["vllm_tokens"] == 0
    assert look_up("a")["vllm_tokens"] > 0
    engine = start(model, pipeline="Posix")
    assert (look_up("a")["tiers"], look_up("a")["vllm_tokens"]) == ({"Posix": 72}, 0)
