"""Real engines on one store, whose weights, config and flags differ."""

import shutil

import httpx
import pytest

from harness.models import make_model
from harness.server import quick_flags, ucm_flags
from harness.workspace import temporary_workspace
from tests.engine.chatting import make_chat_model
from tests.engine.models import rewrite_weights
from tests.engine.offline import running
from tests.engine.support import assert_answer, assert_differs, prompt_of, serving, settings_of

PROMPT, STORED = prompt_of("weights", 200), 192


def answer_of_one_life(model, workspace=None, **arguments):
    with running(model, workspace, **arguments) as engine:
        return engine.complete(PROMPT)


def with_other_weights(model, folder):
    def negate_values(weights):
        return {name: -each if "v_proj" in name else each for name, each in weights.items()}

    return rewrite_weights(shutil.copytree(model, folder), negate_values)


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    """Unlike Llama's, its config can be given a window."""
    return make_model(tmp_path_factory.mktemp("old"), model_type="mistral", sliding_window=None)


@pytest.fixture(scope="module")
def new(old, tmp_path_factory):
    return with_other_weights(old, tmp_path_factory.mktemp("new") / "copy")


@pytest.fixture(scope="module")
def cold(old, new):
    answers = {model: answer_of_one_life(model) for model in (old, new)}
    assert_differs(answers[old], answers[new])
    return answers


@pytest.fixture(scope="module")
def records(old):
    with temporary_workspace() as workspace:
        answer_of_one_life(old, workspace)
        yield workspace.disk


@pytest.fixture
def store(records, workspace):
    """It holds the prompt's KV for the old weights."""
    shutil.copytree(records, workspace.disk)
    return workspace


def test_a_copy_of_the_weights_hits_until_it_is_overwritten(old, new, cold, store, tmp_path):
    for source, cached in ((old, STORED), (new, 0)):
        shutil.copytree(source, tmp_path, dirs_exist_ok=True)
        answer = answer_of_one_life(tmp_path, store)
        assert_answer(answer, cold[source], cached)


@pytest.mark.parametrize(
    "override",
    [
        {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0}},
        {"sliding_window": 64},
        {"rms_norm_eps": 0.1},
    ],
    ids=["rope", "window", "norm"],
)
def test_an_override_that_changes_kv_misses(old, cold, store, override):
    with running(old, store, hf_overrides=override) as engine:
        first, again = engine.complete(PROMPT), engine.complete(PROMPT)
    assert_differs(first, cold[old])
    assert first.cached_tokens == 0
    assert_answer(again, first, STORED)


def test_overrides_and_flags_that_leave_kv_hit(old, cold, store):
    answer = answer_of_one_life(
        old,
        store,
        hf_overrides={"rms_norm_eps": 1e-6},  # as it was
        override_generation_config={"temperature": 0.5},
        served_model_name="another",
        seed=7,
        max_model_len=512,
        max_num_batched_tokens=64,
        enable_prefix_caching=False,
        enable_lora=True,
        enable_prompt_embeds=True,
        load_format="safetensors",
        skip_tokenizer_init=True,
    )
    assert_answer(answer, cold[old], STORED)


def load_weights(llm, folder):
    llm.collective_rpc("reload_weights", kwargs={"weights_path": str(folder)})


def test_a_live_update_neither_hits_old_kv_nor_spoils_it(old, new, cold, store):
    fresh = prompt_of("after the update", 200)
    with running(old, store, apart=True) as engine:
        assert engine.complete(PROMPT).cached_tokens == STORED
        engine.run(load_weights, new)
        for cached in (0, STORED):
            answer = engine.complete(PROMPT)
            assert_answer(answer, cold[new], cached)
        engine.complete(fresh)
    with running(old, store) as engine:
        assert engine.complete(fresh).cached_tokens == 0
        answer = engine.complete(PROMPT)
        assert_answer(answer, cold[old], STORED)
        engine.run(load_weights, new)
        assert_answer(engine.complete(PROMPT), cold[new], 0)  # no epoch recurs


def test_answers_follow_a_live_update_in_every_api_server(workspace, tmp_path):
    model = make_chat_model(tmp_path / "chat")
    updated = with_other_weights(model, tmp_path / "updated")
    layer = {"cache_path": str(workspace.root), "lookup_timeout": 30}
    settings = settings_of(workspace) | {"ucm_serving": layer}
    flags = [*quick_flags(), *ucm_flags(settings), "--api-server-count", "2"]

    def ask_both():
        """The kernel spreads connections between the servers, so these reach both."""
        body = {"prompt": "Once upon a time", "temperature": 0, "max_tokens": 8}
        url = f"{server.url}/v1/completions"
        replies = [httpx.post(url, json=body, timeout=60) for _ in range(24)]
        (text,) = {each.json()["choices"][0]["text"] for each in replies}
        return text, [each.headers["X-UCM-Cache"] for each in replies].count("exact")

    def reload(folder):
        body = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
        httpx.post(f"{server.url}/collective_rpc", json=body, timeout=60).raise_for_status()
        server.reset_prefix_cache()

    with serving(model, flags, workspace) as server:
        old_text, hits = ask_both()
        assert hits == 23
        reload(updated)
        new_text, hits = ask_both()
        assert (new_text != old_text, hits) == (True, 23)
        reload(model)
        assert ask_both()[0] == old_text
