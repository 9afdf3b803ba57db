"""A drafter's KV never changes an answer, only the drafts, so those are what is compared."""

from unittest import mock

import pytest
import torch

from tests.engine.models import make_eagle
from tests.engine.offline import generate, running
from tests.engine.support import assert_answer, prompt_of

PROMPT, STORED = prompt_of("drafts", 300), 288


def answer_and_drafts(llm, prompt, spoil=False):
    scheduler = llm.llm_engine.engine_core.engine_core.scheduler
    layers = llm.llm_engine.vllm_config.compilation_config.static_forward_context
    step, drafts = llm.llm_engine.step, []

    def step_and_look():
        outputs = step()
        drafts.extend(token for request in scheduler.running for token in request.spec_token_ids)
        for name in list(layers)[4:] if spoil else []:
            layers[name].kv_cache.zero_()
        return outputs

    with mock.patch.object(llm.llm_engine, "step", step_and_look), torch.inference_mode():
        answer = generate(llm, prompt, 12)
    assert llm.reset_prefix_cache()
    return answer, drafts


@pytest.mark.parametrize("method", ["eagle", "draft_model"])
def test_a_drafters_kv_is_restored_and_kv_stored_without_it_misses(
    model, workspace, tmp_path, method
):
    drafter = make_eagle(tmp_path) if method == "eagle" else model
    drafting = {"method": method, "model": str(drafter), "num_speculative_tokens": 2}
    # It parts from the prompt just after a block, whose last token's KV EAGLE makes from the next.
    forked = PROMPT[:256] + prompt_of("another ending", 20)
    with running(model, workspace) as engine:
        engine.complete(PROMPT)
    with running(model, speculative_config=drafting) as plain:
        cold, cold_fork = (plain.run(answer_and_drafts, prompt) for prompt in (PROMPT, forked))
        assert plain.run(answer_and_drafts, PROMPT, True)[1] != cold[1]

    def check(engine, prompt, expected, cached):
        answer, drafts = engine.run(answer_and_drafts, prompt)
        assert_answer(answer, expected[0], cached)
        assert drafts == expected[1]

    with running(model, workspace, speculative_config=drafting) as engine:
        check(engine, PROMPT, cold, 0)
    with running(model, workspace, speculative_config=drafting) as engine:
        check(engine, PROMPT, cold, STORED)
        check(engine, forked, cold_fork, 128 if method == "eagle" else 256)
