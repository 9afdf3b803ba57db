"""What the request layer needs of each vLLM's server, whose routes have run only on the oldest."""

import asyncio
import datetime
import json
from importlib import import_module
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import tokenizers
import transformers
from vllm.config import VllmConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.utils.argparse_utils import FlexibleArgumentParser

from tests.scheduler.models import model_folder
from ucm.integration.vllm import plugin
from ucm.integration.vllm._serving import drafts, served_model
from ucm.integration.vllm._serving.served_requests import parse_request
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


def test_the_middleware_runs_inside_the_keys_check_and_only_if_asked_for(monkeypatch):
    from vllm.entrypoints.launchers.app import build_app

    def outermost_first(settings):
        arguments = parse(settings, "--api-key", "a")
        plugin._prepare(arguments)
        return [each.cls.__name__ for each in build_app(arguments, ("generate",)).user_middleware]

    names = outermost_first({"ucm_serving": True})
    assert names.index("AuthenticationMiddleware") < names.index("Callers")
    assert names.index("Callers") < names.index(Middleware.__name__)
    assert Middleware.__name__ not in outermost_first({"chunk_tokens": 64})
    assert "OperatorRoutes" not in names
    monkeypatch.setenv("UCM_OPERATOR_KEY", "the-key-of-the-operator")
    names = outermost_first({"chunk_tokens": 64})
    assert names.index("Callers") < names.index("OperatorRoutes")


def test_only_a_server_in_development_mode_has_the_routes_that_retire_answers(monkeypatch):
    from vllm.entrypoints.launchers.app import build_app

    def has_route(mode):
        monkeypatch.setenv("VLLM_SERVER_DEV_MODE", mode)
        return _is_route({"app": build_app(parse({}), ("generate",))}, "/reset_prefix_cache")

    assert [has_route("0"), has_route("1")] == [False, True]


def test_the_flags_that_shape_replies_are_found():
    flags = served_model._server_flags(parse({}, "--response-role", "robot"))
    assert flags["response_role"] == "robot"
    assert "port" not in flags


def test_a_chat_is_rendered_by_the_servers_template_and_with_its_date(monkeypatch, tmp_path):
    from vllm.entrypoints.launchers.render.app_state import init_render_app_state

    template = "{{ strftime_now('%F') }} {{ mood }} {{ messages[0].content }}"
    flags = ["--chat-template", template, "--default-chat-template-kwargs", '{"mood": "glad"}']
    model = model_folder(tmp_path, 1)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"word": 0}, "word"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(model)
    arguments, state = parse({}, "--model", model, *flags), SimpleNamespace()
    config = VllmConfig(AsyncEngineArgs(model=model).create_model_config())
    body = {"messages": [{"role": "user", "content": "Hi"}], "top_p": 1, "n": 1}

    async def parsed_on(day):
        clock = SimpleNamespace(now=lambda: datetime.date(2030, 1, day))
        monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", clock)
        return await parse_request(json.dumps(body).encode(), True, state.online_renderer, str)

    async def both():
        await init_render_app_state(config, state, arguments)
        return await parsed_on(1), await parsed_on(2)

    first, second = asyncio.run(both())
    assert (first.prompt, second.prompt) == ("2030-01-01 glad Hi", "2030-01-02 glad Hi")
    for each in (first, second):
        del each.fields["request_id"]
        assert json.dumps(each.fields) == json.dumps({"top_p": 1.0, "messages": body["messages"]})


def test_drafts_are_refused_where_they_cannot_work():
    has_seam = find_spec("vllm.v1.spec_decode.custom_class_proposer")
    with pytest.raises(ValueError, match="speculative_config" if has_seam else "needs a vLLM"):
        drafts.switch_on(AsyncEngineArgs(speculative_config={"method": "ngram"}), 8)


def test_left_over_pools_are_reclaimed_before_the_engine_starts(monkeypatch, tmp_path):
    reclaimed = []
    monkeypatch.setattr("ucm._shared_memory.reclaim_pools", reclaimed.append)
    plugin._prepare(parse({"cache_directory": str(tmp_path)}))
    assert [*map(str, reclaimed)] == [str(tmp_path)]
