"""Decode context parallelism: ranks that would hold the same heads share out a block's tokens."""

import pytest

from tests.scheduler.script import prompt_of

PROMPT = prompt_of("context", 75)


def ranks(tensor, context, run=1):
    return {
        "tensor_parallel_size": tensor,
        "decode_context_parallel_size": context,
        "cp_kv_cache_interleave_size": run,
    }


@pytest.mark.parametrize("run", [1, 4])
@pytest.mark.parametrize("model", ["full", "latent", "latent state hybrid"])
def test_each_rank_gets_back_its_own_tokens(start, model, run):
    assert start(model, **ranks(4, 2, run)).run(PROMPT) == 0
    assert start(model, **ranks(4, 2, run)).run(PROMPT, max_tokens=9) == 72


def test_a_share_that_two_ranks_hold_is_stored_once_and_each_share_is_needed(start, workspace):
    engine = start("latent", pipeline="Posix", **ranks(4, 2))
    engine.run(PROMPT[:18])
    assert len(workspace.records()) == 2
    for record in workspace.records():
        record.unlink()
        assert [engine.run(PROMPT[:18]), engine.run(PROMPT[:18])] == [0, 16]


@pytest.mark.parametrize("other", [ranks(4, 1), ranks(4, 2, run=2)], ids=str)
def test_tokens_that_are_shared_out_another_way_miss(start, other):
    start("latent", **ranks(4, 2)).run(PROMPT)
    assert start("latent", **other).run(PROMPT) == 0
