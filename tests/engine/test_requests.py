"""What a request brings besides its tokens: adapters, salts, embeddings and images."""

import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image
from vllm.config import PoolerConfig
from vllm.lora.request import LoRARequest

from harness.server import quick_flags, ucm_flags
from harness.workspace import temporary_workspace
from tests.engine.models import IMAGE_TOKEN, IMAGE_TOKENS, make_adapter, make_vision_model
from tests.engine.offline import greedy, running
from tests.engine.support import (
    assert_answer,
    assert_differs,
    complete,
    prompt_of,
    serving,
    settings_of,
)

PROMPT, STORED = prompt_of("requests", 200), 192
FEATURES = {"enable_lora": True, "enable_prompt_embeds": True}


@pytest.fixture(scope="module")
def adapters(tmp_path_factory):
    """Each one's name, number and path."""
    return {
        name: (name, number, make_adapter(tmp_path_factory.mktemp(name), number))
        for number, name in enumerate("ab", 1)
    }


@pytest.fixture(scope="module")
def plain(model):
    with running(model, **FEATURES) as engine:
        yield engine


@pytest.fixture(scope="module")
def engine(model):
    with (
        temporary_workspace() as workspace,
        running(model, workspace, apart=True, **FEATURES) as engine,
    ):
        yield engine


def add_adapter(llm, adapter):
    llm.llm_engine.add_lora(LoRARequest(*adapter))


def copy_of(adapter, folder):
    return str(shutil.copytree(adapter[2], folder, dirs_exist_ok=True))


def test_each_adapter_and_the_base_model_hit_only_their_own_kv(engine, plain, adapters):
    choices = [adapters["a"], adapters["b"], None]
    expected = [plain.complete(PROMPT, adapter=adapter) for adapter in choices]
    for one, other in zip(expected, [*expected[1:], expected[0]], strict=True):
        assert_differs(one, other)
    for cached in (0, STORED):
        for adapter, cold in zip(choices, expected, strict=True):
            assert_answer(engine.complete(PROMPT, adapter=adapter), cold, cached)


def test_a_new_copy_of_an_adapter_hits_under_another_name(engine, plain, adapters, tmp_path):
    prompt = prompt_of("copied", 200)
    engine.complete(prompt, adapter=adapters["a"])
    copy = ("copy", 10, copy_of(adapters["a"], tmp_path))
    cold = plain.complete(prompt, adapter=adapters["a"])
    assert_answer(engine.complete(prompt, adapter=copy), cold, STORED)


def test_an_adapter_replaced_under_its_name_misses_live_and_after_a_restart(
    model, plain, adapters, workspace, tmp_path
):
    adapter = ("replaced", 1, copy_of(adapters["a"], tmp_path))
    with running(model, workspace, **FEATURES) as engine:
        engine.complete(PROMPT, adapter=adapter)
        assert engine.complete(PROMPT, adapter=adapter).cached_tokens == STORED
        copy_of(adapters["b"], tmp_path)
        # The worker still holds the old weights, whose KV must not pass for the new ones'.
        cold = plain.complete(PROMPT, adapter=adapters["a"])
        assert_answer(engine.complete(PROMPT, adapter=adapter), cold, 0)
        assert "adapter 'replaced' is not cached until a restart" in engine.log()
    with running(model, workspace, **FEATURES) as engine:
        cold = plain.complete(PROMPT, adapter=adapters["b"])
        for cached in (0, STORED):
            assert_answer(engine.complete(PROMPT, adapter=adapter), cold, cached)


def test_an_added_adapter_whose_folder_is_swapped_before_its_first_use_stores_nothing(
    engine, plain, adapters, tmp_path
):
    prompt = prompt_of("swapped", 200)
    adapter = ("swapped", 20, copy_of(adapters["a"], tmp_path / "current"))
    successor = Path(copy_of(adapters["b"], tmp_path / "next"))
    engine.run(add_adapter, adapter)
    Path(adapter[2]).rename(tmp_path / "previous")
    successor.rename(adapter[2])
    for used, weights in ((adapter, adapters["a"]), (adapters["b"], adapters["b"])):
        cold = plain.complete(prompt, adapter=weights)
        assert_answer(engine.complete(prompt, adapter=used), cold, 0)


def test_a_server_with_another_hash_seed_hits_with_adapters_loaded_at_run_time(
    model, plain, adapters, workspace, tmp_path
):
    cold = {name: plain.complete(PROMPT, adapter=adapter) for name, adapter in adapters.items()}
    with running(model, workspace, **FEATURES) as engine:
        engine.complete(PROMPT, adapter=adapters["a"])
    flags = [*quick_flags(), "--enable-lora", "--enable-prompt-tokens-details"]
    flags += [
        "--block-size",
        "32",
        *ucm_flags(settings_of(workspace, cache_buffer_capacity_gb="64MiB")),
    ]
    environment = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1", "PYTHONHASHSEED": "12345"}
    with serving(model, flags, workspace, forks=True, **environment) as server:

        def load(name, weights, **more):
            body = {"lora_name": name, "lora_path": copy_of(adapters[weights], tmp_path / name)}
            with server._request("POST", "/v1/load_lora_adapter", body | more):
                server.reset_prefix_cache()

        load("live", "a")
        assert_answer(complete(server, PROMPT, model="live"), cold["a"], STORED)
        load("live", "b", load_inplace=True)
        assert_answer(complete(server, PROMPT, model="live"), cold["b"], 0)
        for name, cached in (("fresh", 0), ("fresher", STORED)):
            load(name, "b")
            assert_answer(complete(server, PROMPT, model=name), cold["b"], cached)


def test_salts_are_apart_from_each_other_and_from_an_adapter_of_that_name(engine, adapters):
    tokens = prompt_of("salts", 200)
    salted = [{"prompt_token_ids": tokens, "cache_salt": salt} for salt in "ab"]
    for cached in (0, STORED):
        for prompt in (tokens, salted[0], salted[1]):
            assert engine.complete(prompt).cached_tokens == cached
        for prompt in (tokens, salted[0]):
            assert engine.complete(prompt, adapter=adapters["a"]).cached_tokens == cached


def test_embeddings_hit_as_far_as_they_are_the_same(engine, plain):
    rows, other = torch.randn(2, 200, 256, generator=torch.manual_seed(0)) * 0.08
    for embeddings, cached in (
        (rows, 0),
        (other, 0),
        (rows.clone(), STORED),
        (torch.cat([rows[:140], other[140:]]), 128),
    ):
        prompt = {"prompt_embeds": embeddings}
        assert_answer(engine.complete(prompt), plain.complete(prompt), cached)


def test_embeddings_among_tokens_hit_only_with_the_same_mask(engine, plain):
    rows = torch.randn(200, 256, generator=torch.manual_seed(1)) * 0.08
    for first_token, cached in ((150, 0), (10, 0), (10, STORED)):
        mask = [position >= first_token for position in range(200)]
        prompt = {"prompt_embeds": rows, "prompt_token_ids": [0] * 200, "prompt_is_token_ids": mask}
        assert_answer(engine.complete(prompt), plain.complete(prompt), cached)


def prompt_logprobs(llm, tokens):
    (output,) = llm.generate({"prompt_token_ids": tokens}, greedy(prompt_logprobs=0))
    steps = zip(tokens[1:], output.prompt_logprobs[1:], strict=True)
    return [step[token].logprob for token, step in steps]


def test_prompt_logprobs_of_a_stored_prompt_are_all_computed(engine, plain):
    prompt = prompt_of("logprobs", 200)
    engine.complete(prompt)
    assert engine.complete(prompt).cached_tokens == STORED
    expected = plain.run(prompt_logprobs, prompt)
    assert engine.run(prompt_logprobs, prompt) == pytest.approx(expected, abs=2e-4)


def pool(llm, task):
    (output,) = llm.encode({"prompt_token_ids": PROMPT}, pooling_task=task)
    return output.outputs.data.numpy(), output.num_cached_tokens


def test_pooling_hits_for_the_last_token_but_not_for_every_token(model, workspace):
    def pooling(task):
        return {"runner": "pooling", "convert": "embed", "pooler_config": PoolerConfig(task=task)}

    with running(model, workspace, **pooling("token_embed")) as engine:
        cold, _ = engine.run(pool, "token_embed")
        engine.reset_prefix_cache()
        assert engine.run(pool, "token_embed") == (pytest.approx(cold, abs=2e-4), 0)
    assert len(cold) == len(PROMPT)
    with running(model, workspace, **pooling("embed")) as engine:
        assert engine.run(pool, "embed") == (pytest.approx(cold[-1], abs=2e-4), STORED)


# The text before the image fills one record.
BEFORE_IMAGE = 128
WITH_IMAGE = (140 + IMAGE_TOKENS + 60) // 32 * 32


def with_image(colour, **more):
    tokens = [*prompt_of("before", 140), IMAGE_TOKEN, *prompt_of("after", 60)]
    image = Image.new("RGB", (64, 64), colour)
    return {"prompt_token_ids": tokens, "multi_modal_data": {"image": image}, **more}


def named(colour, name):
    return with_image(colour, multi_modal_uuids={"image": [name]})


@pytest.fixture(scope="module")
def vision_model(tmp_path_factory):
    return make_vision_model(tmp_path_factory.mktemp("vision"))


UNNORMALISED = {"mm_processor_kwargs": {"do_normalize": False}}


@pytest.fixture(scope="module")
def seen(vision_model):
    """Cold answers."""
    with running(vision_model) as plain:
        answers = {colour: plain.complete(with_image(colour)) for colour in ("red", "blue")}
        for colour in ("red", "blue"):
            answers[f"raw {colour}"] = plain.complete(with_image(colour, **UNNORMALISED))
    for one, other in (("red", "blue"), ("red", "raw red"), ("raw red", "raw blue")):
        assert_differs(answers[one], answers[other])
    return answers


def test_a_hit_ends_before_an_image_that_differs_or_is_processed_differently(
    vision_model, seen, workspace
):
    with running(vision_model, workspace) as engine:
        assert_answer(engine.complete(with_image("red")), seen["red"], 0)
        assert_answer(engine.complete(named("red", "photo")), seen["red"], BEFORE_IMAGE)
    with running(vision_model, workspace) as engine:
        for prompt, cold, cached in (
            (with_image("blue"), "blue", BEFORE_IMAGE),
            (with_image("red", **UNNORMALISED), "raw red", BEFORE_IMAGE),
            (named("blue", "photo"), "blue", BEFORE_IMAGE),
            (named("red", "other photo"), "red", BEFORE_IMAGE),
            (named("red", "other photo"), "red", WITH_IMAGE),
            (with_image("red"), "red", WITH_IMAGE),
            (with_image("red", **UNNORMALISED), "raw red", WITH_IMAGE),
        ):
            assert_answer(engine.complete(prompt), seen[cold], cached)


def test_trusted_names_of_images_hit_only_if_they_are_equal_in_full(vision_model, seen, workspace):
    with running(vision_model, workspace, settings={"trust_media_uuids": True}) as engine:
        for colour, name, cached in (
            ("red", "1000abcd", 0),
            ("blue", "2000abcd", BEFORE_IMAGE),
            ("red", "1000abcd", WITH_IMAGE),
        ):
            assert_answer(engine.complete(named(colour, name)), seen[colour], cached)


def test_images_that_vllm_only_numbers_are_told_apart(vision_model, seen, workspace):
    """With both its caches off vLLM does not hash images, and its numbers recur in the next run."""
    uncached = {"enable_prefix_caching": False, "mm_processor_cache_gb": 0}
    for colour, cached in (("red", 0), ("blue", BEFORE_IMAGE)):
        with running(vision_model, workspace, **uncached) as engine:
            answer = engine.complete(with_image(colour, **UNNORMALISED))
            assert_answer(answer, seen[f"raw {colour}"], cached)
