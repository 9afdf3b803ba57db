"""ReRoPE on real vLLM, against its definition. The models' own length is 256."""

from functools import partial

import pytest

from harness.models import make_model
from tests.engine.offline import EngineError, answer_of, generate, greedy, running
from tests.engine.rope_reference import Reference, error_of
from tests.engine.support import prompt_of

LONGER = {"hf_overrides": {"max_position_embeddings": 1024}, "max_num_batched_tokens": 200}
PROMPT = prompt_of("long", 700)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("short"), max_position_embeddings=256)


def generate_together(llm, prompts, max_tokens):
    given = [{"prompt_token_ids": each} for each in prompts]
    return list(map(answer_of, llm.generate(given, greedy(max_tokens), use_tqdm=False)))


def assert_capped(reference, prompt, answer, *definition):
    assert error_of(lambda tokens: reference.rerope(tokens, *definition), prompt, answer) < 1e-3
    assert error_of(reference.dense, prompt, answer) > 0.05


def test_it_is_dense_within_its_window_and_capped_beyond_and_caches_apart(model, workspace):
    reference = Reference(model)
    engine_with = partial(running, model, workspace, **LONGER)
    with engine_with(settings={"ucm_sparse_config": "ReRoPE"}) as engine:
        short, crossing = prompt_of("short", 60), prompt_of("crosses", 120)
        assert error_of(reference.dense, short, engine.complete(short, 40)) < 1e-3
        assert "a window of 128, for a training length of 256, without" in engine.log()
        assert_capped(reference, crossing, engine.complete(crossing, 60), 128)
        others = [prompt_of("beside", 30), prompt_of("another", 333)]
        answers = engine.run(generate_together, [*others, PROMPT], 20)
        assert error_of(reference.dense, others[0], answers[0]) < 1e-3
        assert_capped(reference, others[1], answers[1], 128)
        for _ in ("vLLM's own cache", "UCM's"):
            answer = engine.complete(PROMPT)
            assert answer.cached_tokens == 672
            assert_capped(reference, PROMPT, answer, 128)

    upstreams = {"VLLM_USE_REROPE": "true", "REROPE_WINDOW": "128", "TRAINING_LENGTH": "200"}
    with engine_with(environment=upstreams) as engine:
        answer = engine.complete(PROMPT, 8)
        assert answer.cached_tokens == 0
        assert_capped(reference, PROMPT, answer, 128, 200)
        assert error_of(lambda tokens: reference.rerope(tokens, 128), PROMPT, answer) > 0.05


def test_two_ranks_of_a_model_that_turns_some_neighbouring_channels(tmp_path, workspace):
    model = make_model(tmp_path, model_type="glm", head_dim=64, pad_token_id=0, eos_token_id=1)
    settings = {"ucm_sparse_config": {"ReRoPE": {"window": 77}}}
    with running(model, workspace, settings=settings, apart=True, tensor_parallel_size=2) as engine:
        assert_capped(Reference(model), PROMPT, engine.run(generate, PROMPT, 8), 77)


def test_a_model_whose_keys_do_not_just_turn_stops_start_up(tmp_path, workspace):
    model = make_model(tmp_path, model_type="gpt2", num_key_value_heads=4)
    with (
        pytest.raises(EngineError, match=r"UCM cannot start: .*by more than a rotation"),
        running(model, workspace, settings={"ucm_sparse_config": "ReRoPE"}) as engine,
    ):
        engine.complete(PROMPT)
