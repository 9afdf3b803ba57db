"""Clients' limits, the operator's key, and what a request's sender gets in the engine."""

import asyncio
from types import SimpleNamespace

import pytest

from harness.cli import ucm
from ucm._cli.documents import Document
from ucm._cli.local_server import free_port
from ucm._cli.warm_ups import Role, warm_ups
from ucm._ids import layer_tenant_tag, tenant_tag
from ucm._operator_key import read_operator_key
from ucm._settings.config import read_config
from ucm.serving._http.callers import Callers
from ucm.serving._http.retention import retention_seconds

OPERATOR_KEY = "the-key-of-the-operator"


def sent(config, api_keys=(), priority=0, cache_salt=None, **headers):
    """What a route's request has become when it leaves for the engine, the second time."""
    requests = []

    class Core:
        async def add_request_async(self, request):
            requests.append(request)

    async def route(*_):
        params = SimpleNamespace(extra_args=None)
        request = SimpleNamespace(priority=priority, cache_salt=cache_salt, sampling_params=params)
        for _ in range(2):
            await engine.engine_core.add_request_async(request)

    engine = SimpleNamespace(engine_core=Core())
    scope = {
        "type": "http",
        "app": SimpleNamespace(state=SimpleNamespace(engine_client=engine)),
        "headers": [(key.replace("_", "-").encode(), x.encode()) for key, x in headers.items()],
    }
    asyncio.run(Callers(route, read_config(config), api_keys, OPERATOR_KEY)(scope, None, None))
    assert requests[0] == requests[1]
    return requests[1]


def test_a_request_gets_a_salt_only_where_tenants_are_told_apart():
    layer, bearer = {"ucm_serving": True}, {"authorization": "Bearer secret"}
    assert sent({"hash": "md5"}, "ab", **bearer).cache_salt is None
    assert sent(layer, "a", cache_salt="own", **bearer).cache_salt == "own"
    assert sent(layer).cache_salt is None
    for keys in ("", "ab"):
        salt = sent(layer, keys, cache_salt="own", **bearer).cache_salt
        assert (tenant_tag(salt), "secret" in salt) == (layer_tenant_tag("secret"), False)
    assert sent({"hash": "md5"}, cache_salt=salt).cache_salt != salt
    named = sent({"ucm_serving": {"tenant_header": "Who"}}, "a", who="Müller", **bearer)
    assert tenant_tag(named.cache_salt) == layer_tenant_tag("Müller")


def test_vllms_priority_is_capped_for_all_but_chosen_tenants_and_the_operator():
    chosen = {f"tag:{tenant_tag('s').hex()}": {"max_priority": "high"}}
    config = {"clients": {"max_priority": "normal", "tenants": chosen}}
    assert [sent(config, priority=each).priority for each in (-9, 9)] == [0, 9]
    assert sent(config, priority=-9, cache_salt="s").priority == -1
    assert sent(config, priority=-9, x_ucm_operator_key=OPERATOR_KEY).priority == -9
    assert sent({"hash": "md5"}, priority=-9).priority == -9


def test_a_tenants_limits_fall_back_on_those_of_all_clients():
    given = {"max_pin_seconds": 0, "tenants": {"acme": {"max_pin_share": 0.2}}}
    limits = read_config({"clients": given}).clients.limits_of(layer_tenant_tag("acme"))
    assert (limits.max_pin_seconds, limits.max_pin_share) == (0, 0.2)


@pytest.mark.parametrize(
    ("clients", "message"),
    [
        (True, "give keys and values"),
        ({"max_pin_seconds": float("inf")}, "max_pin_seconds is inf"),
        ({"total_pin_share": 25}, "total_pin_share is 25"),
        ({"max_pin_second": 1}, "max_pin_seconds"),
        ({"tenants": {"a": {"max_priority": "top"}}}, "max_priority is 'top'"),
        ({"tenants": {"tag:12": {}}}, "32 hexadecimal digits"),
    ],
)
def test_a_bad_limit_is_named(clients, message):
    with pytest.raises(ValueError, match=message):
        read_config({"clients": clients})


def test_a_weak_or_missing_operators_key_is_refused_and_not_shown(tmp_path, monkeypatch):
    monkeypatch.setenv("UCM_OPERATOR_KEY", "")
    assert read_operator_key(None) is None
    monkeypatch.setenv("UCM_OPERATOR_KEY", "hunter2")
    (tmp_path / "empty").touch()
    for file in (None, tmp_path / "empty", tmp_path / "absent"):
        with pytest.raises(ValueError, match="operator's key") as refusal:
            read_operator_key(file)
        assert "hunter2" not in str(refusal.value)


def test_only_a_mark_in_its_proper_place_asks_for_retention():
    mark = {"cache_control": {"type": "ephemeral"}}
    assert retention_seconds({"messages": [{"content": [{"content": [mark]}]}]}) == 300
    assert retention_seconds({"tools": [{"input_schema": mark}, 7], "system": "a"}) == 0
    assert retention_seconds({"prompt_cache_retention": [], "cache_control": "ephemeral"}) == 0


def test_warm_finds_each_requests_route_and_line():
    text = '{\n"prompt": "a", "n": 3}\n\n{"url": "/v1/messages", "body": {"messages": []}}\n'
    assert warm_ups([Document("file", text)], Role.REQUEST) == [
        ("file:1", "/v1/completions", {"prompt": "a", "max_tokens": 1}),
        ("file:4", "/v1/messages", {"messages": [], "max_tokens": 1}),
    ]


@pytest.mark.parametrize(
    ("stdin", "message"),
    [
        (b'{"prompt": "a"}\n{', "stdin is not JSON"),
        (b'{"prompt": "a"}\n[]', "stdin:2 is no request"),
        (b'{"url": "/ucm/erase", "body": {}}', "stdin:1 is no request"),
    ],
)
def test_warm_sends_nothing_if_any_request_is_malformed(stdin, message):
    outcome = ucm("warm", "--as", "request", "--url", f"127.0.0.1:{free_port()}", stdin=stdin)
    assert (outcome.code, message in outcome.err) == (2, True)
