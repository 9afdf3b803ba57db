"""Each opt-in feature, once, on the vLLM that `make test-vllm` has installed."""

import contextlib
import re
from importlib.util import find_spec

import httpx
import msgspec
import pytest
import zmq
from vllm.config import KVEventsConfig

from harness.cli import ucm
from harness.server import free_port, quick_flags, ucm_flags
from tests.engine import masked, test_blend, test_sparse
from tests.engine.models import make_adapter
from tests.engine.offline import EngineError, answer_of, generate, running
from tests.engine.rope_reference import Reference
from tests.engine.support import (
    assert_answer,
    assert_differs,
    eventually,
    prompt_of,
    serving,
    settings_of,
)
from tests.engine.test_blend import ask_together, assert_dense, chunks_of, joined, ranges_of
from tests.engine.test_layerwise import Watched, watch_layers
from tests.engine.test_rerope import assert_capped

TOKENS, STORED = 270, 256


@pytest.fixture(scope="module")
def reference(model):
    return Reference(model)


@pytest.mark.parametrize("offload", [False, True], ids=["in place", "offloaded"])
def test_sparse_decoding(model, workspace, offload):
    method = {"Sketch": {"min_tokens": 300, "offload": offload}}
    prompts = [prompt_of("short", 100), prompt_of("long", 640)]
    with test_sparse.sparse(model, workspace, method) as engine:
        short, long = engine.run(test_sparse.generate_together, prompts, 16)
        assert test_sparse.offloads_in(engine) == offload
    test_sparse.assert_dense(masked.Reference(model), short)
    test_sparse.assert_masked(masked.Reference(model), long)


def test_blending(model, workspace, reference):
    chunks = chunks_of("blend", 70, 150, 33)
    with test_blend.blending(model, workspace) as engine:
        engine.run(test_blend.ask, joined(chunks))
        engine.run(test_blend.run_until_idle)
        chunks.reverse()
        answer = engine.run(test_blend.ask, joined(chunks))
    test_blend.assert_blended(reference, joined(chunks), answer, ranges_of(chunks)[1:])


def test_rerope(model, workspace, reference):
    prompt, settings = (
        prompt_of("rerope", TOKENS),
        {"ucm_sparse_config": {"ReRoPE": {"window": 64}}},
    )
    with running(model, workspace, settings=settings) as engine:
        assert_capped(reference, prompt, engine.complete(prompt, 8), 64)


def test_the_request_layer_answers_a_repeated_request(model, workspace):
    layer = {"ucm_serving": {"cache_path": str(workspace.root)}}
    settings = settings_of(workspace, cache_buffer_capacity_gb="64MiB") | layer
    body = {"prompt": "t5 t6 t7", "max_tokens": 4, "temperature": 0}
    with serving(model, [*quick_flags(), *ucm_flags(settings)], workspace, forks=True) as server:
        idle = ucm("top", "--json", "--url", server.url).json  # before the engine's first step
        assert (idle["hit_tokens"]["Posix"], idle["budget_bytes"].keys()) == (0, {"Cache", "Posix"})
        miss, hit = (
            httpx.post(f"{server.url}/v1/completions", json=body, timeout=60) for _ in "12"
        )
        assert server.metric("request_success_total") == 1
    assert [each.headers["X-UCM-Cache"] for each in (miss, hit)] == ["miss", "exact"]
    assert hit.json()["choices"][0]["text"] == miss.json()["choices"][0]["text"]


def test_drafts_run_or_are_refused(model, workspace, reference):
    layer = {"cache_path": str(workspace.root), "features": {"enable_drafts": True}}
    starting = running(model, workspace, settings={"ucm_serving": layer})
    prompt = prompt_of("repeats", 10) * 5
    if find_spec("vllm.v1.spec_decode.custom_class_proposer"):
        with starting as engine:
            assert_dense(reference, prompt, engine.complete(prompt, 8))
            assert "custom_class" in engine.log()
    else:
        with pytest.raises(EngineError) as refusal, starting as engine:
            engine.complete(prompt)
        assert len(re.findall("UCM cannot start: enable_drafts", str(refusal.value))) == 1


def ask_with(llm, prompt, params, max_tokens):
    (output,) = ask_together(llm, [prompt], max_tokens, params=params)
    return answer_of(output), output.kv_transfer_params


class TestOneEngine:
    """With `use_layerwise`, adapters and KV events."""

    @pytest.fixture(scope="class")
    @classmethod
    def subscriber(cls):
        with contextlib.closing(zmq.Context.instance().socket(zmq.SUB)) as socket:
            socket.subscribe(b"")
            socket.bind(f"tcp://127.0.0.1:{free_port()}")
            yield socket

    @pytest.fixture(scope="class")
    @classmethod
    def engine(cls, model, class_workspace, subscriber):
        address = subscriber.getsockopt_string(zmq.LAST_ENDPOINT)
        with running(
            model,
            class_workspace,
            apart=True,
            settings={"use_layerwise": True},
            worker_extension_cls=f"{Watched.__module__}.Watched",
            enable_lora=True,
            kv_events_config=KVEventsConfig(True, publisher="zmq", endpoint=address),
        ) as engine:
            yield engine

    def test_layers_land_in_their_hooks(self, engine, reference):
        prompt = prompt_of("layerwise", TOKENS)
        engine.complete(prompt)
        engine.run(watch_layers)
        answer = engine.complete(prompt)
        assert engine.run(watch_layers) == [0, 1, 2, 3]
        assert answer.cached_tokens == STORED
        assert_dense(reference, prompt, answer)

    def test_an_adapter_hits_only_its_own_kv(self, engine, tmp_path):
        prompt, adapter = prompt_of("lora", TOKENS), ("a", 1, make_adapter(tmp_path, 1))
        base, cold = engine.complete(prompt), engine.complete(prompt, adapter=adapter)
        assert cold.cached_tokens == 0
        assert_differs(cold, base)
        assert_answer(engine.complete(prompt, adapter=adapter), cold, STORED)

    def test_events_tell_of_what_is_stored(self, engine, subscriber):
        prompt, events = prompt_of("events", TOKENS), []

        def listen():
            engine.run(generate, [3], 1)  # an engine publishes only while it steps
            while subscriber.poll(20):
                events.extend(msgspec.msgpack.decode(subscriber.recv_multipart()[2])[1])
            return events

        def on_disk():
            stored = (each for each in listen() if each.get("medium") == "STORAGE")
            return [token for each in stored for token in each["token_ids"]]

        # A reset is an event, and those before the subscription has reached the engine are lost.
        eventually(lambda: engine.reset_prefix_cache() or listen())
        engine.run(generate, prompt)
        eventually(lambda: on_disk()[-STORED:] == prompt[:STORED])

    def test_a_decoder_gets_what_it_hands_off(self, engine, model, class_workspace, reference):
        prompt = prompt_of("hand-off", TOKENS)
        settings = settings_of(class_workspace, store_pipeline="Posix")
        with running(model, class_workspace, settings=settings) as decoder:
            _, params = engine.run(ask_with, prompt, {"do_remote_decode": True}, 1)
            answer, _ = decoder.run(ask_with, prompt, params, 4)
            assert f"hand-off: {STORED} of {STORED} tokens came" in decoder.log()
            assert re.search(r"loaded blocks in .*: Posix 8$", decoder.log(), re.MULTILINE)
        assert_dense(reference, prompt, answer)
