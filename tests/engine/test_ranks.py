"""Engines with several ranks: tensor, pipeline and data parallel."""

import asyncio

from vllm import AsyncEngineArgs
from vllm.v1.engine.async_llm import AsyncLLM

from tests.engine.models import LATENT_ARGUMENTS, make_kind
from tests.engine.offline import answer_of, greedy, running
from tests.engine.support import assert_answer, assert_same, eventually, prompt_of

PROMPT, STORED = prompt_of("ranks", 390), 384
TENSOR_PARALLEL = {"apart": True, "tensor_parallel_size": 2}
PIPELINE = {"apart": True, "pipeline_parallel_size": 2, "max_num_batched_tokens": 100}


def answer_of_one_life(model, workspace=None, **arguments):
    with running(model, workspace, **arguments) as engine:
        return engine.complete(PROMPT)


def test_latent_kv_is_stored_once_and_serves_any_number_of_ranks(workspace, tmp_path):
    model = make_kind(tmp_path, "latent")
    cold = answer_of_one_life(model, **LATENT_ARGUMENTS)
    with running(model, workspace, **LATENT_ARGUMENTS, **TENSOR_PARALLEL) as engine:
        for cached in (0, STORED):
            assert_answer(engine.complete(PROMPT), cold, cached)
    kv_bytes = STORED * 4 * (512 + 64) * 4
    assert kv_bytes < sum(file.stat().st_size for file in workspace.records()) < 1.1 * kv_bytes
    assert_answer(answer_of_one_life(model, workspace, **LATENT_ARGUMENTS), cold, STORED)


def warm_up(llm):
    """It makes a buffer that a later stage needs, and vLLM's CPU build skips it in eager mode."""
    llm.collective_rpc("execute_dummy_batch")


def test_a_pipeline_hits_as_far_as_every_stage_has_its_records(model, workspace):
    cold = answer_of_one_life(model)
    with running(model, workspace, **PIPELINE) as engine:
        engine.run(warm_up)
        assert_answer(engine.complete(PROMPT), cold, 0)
    assert len(workspace.records()) == 6
    settings = workspace.settings(store_pipeline="Posix")
    with running(model, workspace, settings=settings, **PIPELINE) as engine:
        engine.run(warm_up)
        assert_answer(engine.complete(PROMPT), cold, STORED)
        cached = []
        for record in workspace.records():
            record.unlink()
            answer = engine.complete(PROMPT)
            assert_same(answer, cold)
            cached.append(answer.cached_tokens)
            eventually(record.exists)
    assert sorted(cached) == [0, 0, 128, 128, 256, 256]


def make_balancer(**arguments):
    return AsyncLLM.from_engine_args(AsyncEngineArgs(**arguments))


def ask_each_rank(balancer):
    async def ask():
        for rank in range(2):
            prompt = {"prompt_token_ids": PROMPT}
            stream = balancer.generate(prompt, greedy(), str(rank), data_parallel_rank=rank)
            yield answer_of([output async for output in stream][-1])
            while not await balancer.reset_prefix_cache():  # its saves still hold blocks
                await asyncio.sleep(0.05)

    async def collect():
        return [answer async for answer in ask()]

    return asyncio.run(collect())


def test_one_data_parallel_rank_hits_what_the_other_stored(model, workspace):
    cold = answer_of_one_life(model)
    arguments = {"apart": True, "maker": make_balancer, "data_parallel_size": 2}
    with running(model, workspace, **arguments) as engine:
        first, second = engine.run(ask_each_rank)
    assert_answer(first, cold, 0)
    assert_answer(second, cold, STORED)
