"""What the request layer needs of each vLLM's server, whose routes have run only on the oldest."""

import json
from importlib import import_module
from importlib.util import find_spec

import pytest
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.utils.argparse_utils import FlexibleArgumentParser

from ucm.integration.vllm import _drafts, _served_model, plugin
from ucm.serving import _generation  # noqa: F401
from ucm.serving._http.middleware import Middleware, _is_route


def parse(settings, *flags):
    places = (f"vllm.entrypoints.{name}.cli_args" for name in ("launchers", "common"))
    make_arg_parser = import_module(next(filter(find_spec, places))).make_arg_parser
    transfer = {"kv_connector": "UCMConnector", "kv_role": "kv_both"}
    config = json.dumps({**transfer, "kv_connector_extra_config": settings})
    return make_arg_parser(FlexibleArgumentParser()).parse_args(
        ["--kv-transfer-config", config, *flags]
    )


def test_the_middleware_runs_inside_the_keys_check_and_only_if_asked_for():
    from vllm.entrypoints.launchers.app import build_app

    def outermost_first(settings):
        arguments = parse(settings, "--api-key", "a")
        plugin._prepare(arguments)
        return [each.cls.__name__ for each in build_app(arguments, ("generate",)).user_middleware]

    names = outermost_first({"ucm_serving": True})
    assert names.index("AuthenticationMiddleware") < names.index(Middleware.__name__)
    assert Middleware.__name__ not in outermost_first({"chunk_tokens": 64})


def test_only_a_server_in_development_mode_has_the_routes_that_retire_answers(monkeypatch):
    from vllm.entrypoints.launchers.app import build_app

    def has_route(mode):
        monkeypatch.setenv("VLLM_SERVER_DEV_MODE", mode)
        return _is_route({"app": build_app(parse({}), ("generate",))}, "/reset_prefix_cache")

    assert [has_route("0"), has_route("1")] == [False, True]


def test_the_flags_that_shape_replies_are_found():
    flags = _served_model._server_flags(parse({}, "--response-role", "robot"))
    assert flags["response_role"] == "robot"
    assert "port" not in flags


def test_drafts_are_refused_where_they_cannot_work():
    has_seam = find_spec("vllm.v1.spec_decode.custom_class_proposer")
    with pytest.raises(ValueError, match="speculative_config" if has_seam else "needs a vLLM"):
        _drafts.switch_on(AsyncEngineArgs(speculative_config={"method": "ngram"}), 8)
