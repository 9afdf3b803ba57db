"""NLPEnhancedVLLMHandler on vLLM's AsyncLLM. The tests share one engine, and the last kills it."""

import asyncio
import contextlib
import copy
import functools
import re
import time
import uuid
from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest
import transformers
from vllm import SamplingParams
from vllm.exceptions import VLLMClientError
from vllm.lora.request import LoRARequest
from vllm.sampling_params import RequestOutputKind, StructuredOutputsParams
from vllm.v1.engine.exceptions import EngineDeadError, EngineGenerateError

from scripts.manual import DOCS
from tests.engine.chatting import make_chat_model
from tests.engine.models import make_adapter, rewrite_weights
from ucm._settings.config import read_config
from ucm.integration.vllm._serving.served_model import ServedModel
from ucm.serving import (
    HandlerConfig,
    NLPEnhancedVLLMHandler,
    Priority,
    QueueFullError,
    RequestCancelledError,
    RequestTimeoutError,
)

ASKED, REWORDED = "How do I reset my password?", "How can I reset my password"


def greedy(**changes):
    return SamplingParams(**{"temperature": 0, "max_tokens": 12, "ignore_eos": True, **changes})


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    folder = tmp_path_factory.mktemp("handler")
    config = HandlerConfig(
        model=str(make_chat_model(folder / "model")),
        engine_args={"dtype": "bfloat16", "enforce_eager": True, "enable_lora": True},
        cache_path=folder,
        max_concurrent=2,
        max_queue_size=8,
        lookup_timeout=30,
        retry_delay_seconds=0,
        features={"enable_similarity_search": True, "enable_drafts": True},
    )
    adapters = [make_adapter(tmp_path_factory.mktemp("adapter"), seed) for seed in (1, 2)]
    handler = NLPEnhancedVLLMHandler(config)
    others = set(psutil.Process().children(recursive=True))
    with asyncio.Runner() as runner:
        runner.run(handler.start())
        processes = set(psutil.Process().children(recursive=True)) - others
        yield SimpleNamespace(
            runner=runner, handler=handler, adapters=adapters, folder=folder, processes=processes
        )
        runner.run(handler.stop())
    assert handler.vllm_engine is None


def on_the_loop(test):
    @functools.wraps(test)
    def run(rig, **fixtures):
        rig.tenant = uuid.uuid4().hex
        rig.runner.run(asyncio.wait_for(test(rig, **fixtures), 120))
        assert rig.handler.output_processor.get_stats().active_collectors == 0

    return run


async def ask(rig, prompt=ASKED, params=None, **options):
    options = {"tenant": rig.tenant, **options}
    request_id = await rig.handler.add_request(prompt, params or greedy(), **options)
    return await rig.handler.get_result(request_id)


async def kind(rig, *arguments, **options):
    return (await ask(rig, *arguments, **options)).metrics["cache"]


async def until_the_engine_is_idle(rig):
    async with asyncio.timeout(20):  # far less than the requests would take
        while rig.handler.vllm_engine.get_num_unfinished_requests():
            await asyncio.sleep(0.01)


@on_the_loop
async def test_the_usual_calls(rig, ucm_log):
    handler, config = rig.handler, rig.handler.config
    sampling_params = SamplingParams(temperature=0.7, max_tokens=100)
    before = handler.request_manager_v2.get_stats()

    async def process_request(prompt, **options):
        texts = []
        async for output in handler.add_request_v2(
            prompt=prompt, sampling_params=sampling_params, **options
        ):
            texts.append(output.outputs[0].text)
            if output.finished:
                break
        assert all(texts[-1].startswith(text) for text in texts)
        return output

    config.features.enable_detailed_logging = True
    simple = await process_request("什么是机器学习？", priority=Priority.NORMAL)  # noqa: RUF001
    config.features.enable_detailed_logging = False
    compound = await process_request("什么是机器学习，以及它与人工智能的关系？")  # noqa: RUF001
    assert [each.metrics["has_conjunctions"] for each in (simple, compound)] == [False, True]
    assert [each.metrics["similar_answers_count"] for each in (simple, compound)] == [0, 1]
    assert 0 < compound.metrics["nlp_processing_time"] < compound.metrics["processing_time"]
    assert simple.request_id in ucm_log.text
    assert "机器" not in ucm_log.text

    tasks = [process_request("紧急问题", priority=priority) for priority in Priority]
    assert len({each.outputs[0].text for each in await asyncio.gather(*tasks)}) == 4
    request_id = await handler.add_request("非紧急问题", sampling_params)
    assert (await handler.get_result(request_id)).finished

    stats = handler.request_manager_v2.get_stats()
    assert stats.total_requests - before.total_requests == 7
    assert stats.completed_requests - before.completed_requests == 7
    assert stats.failed_requests == before.failed_requests
    assert stats.average_processing_time > 0
    assert handler.output_processor.get_stats().total_outputs_processed > 7
    assert handler.request_manager_v2.is_running
    assert handler.output_processor.is_running


@pytest.mark.parametrize(
    "params",
    [
        greedy(),
        greedy(temperature=1, seed=3, n=2, logprobs=2),
        greedy(ignore_eos=False, structured_outputs=StructuredOutputsParams(choice=["a", "b"])),
    ],
    ids=["plain", "choices", "stopped"],
)
@on_the_loop
async def test_a_hit_equals_the_answer_with_its_finish_reason(rig, params):
    first, again = await ask(rig, ASKED, params), await ask(rig, ASKED, params)
    assert [each.metrics["cache"] for each in (first, again)] == ["miss", "exact"]
    assert again.outputs == [replace(each, weight_versions=None) for each in first.outputs]
    reasons = [output.finish_reason for output in again.outputs]
    assert reasons == ["stop" if params.structured_outputs else "length"] * params.n


@on_the_loop
async def test_deltas_add_up_to_the_whole(rig):
    params = greedy(output_kind=RequestOutputKind.DELTA)
    stream = rig.handler.add_request_v2(ASKED, params, tenant=rig.tenant)
    parts = [output.outputs[0] async for output in stream]
    whole = await ask(rig)
    assert (whole.metrics["cache"], len(parts) > 1) == ("exact", True)
    assert "".join(part.text for part in parts) == whole.outputs[0].text
    assert [token for part in parts for token in part.token_ids] == whole.outputs[0].token_ids


@on_the_loop
async def test_the_key_covers_the_tenant_and_the_parameters(rig):
    entry = (await ask(rig)).metrics["entry_id"]
    assert await kind(rig, REWORDED) == "similar"
    assert await kind(rig, tenant=f"{rig.tenant}2") == "miss"
    changes = {"stop": ["zebra"]}, {"min_tokens": 1}, {"bad_words": ["zebra"]}, {"max_tokens": 3}
    for change in changes:
        assert [await kind(rig, ASKED, greedy(**change)) for _ in range(2)] == ["miss", "exact"]
    assert [await kind(rig, {"prompt_token_ids": [5, 6]}) for _ in range(2)] == ["miss", "exact"]
    scored = await ask(rig, ASKED, greedy(prompt_logprobs=1))
    assert (scored.metrics["cache"], len(scored.prompt_logprobs) > 5) == ("bypass", True)
    assert await rig.handler.delete(entry, tenant=rig.tenant)
    assert await rig.handler.delete_tenant(rig.tenant) == 5


@on_the_loop
async def test_a_request_that_changes_while_it_waits_spoils_nothing(rig):
    prompt, params = {"prompt_token_ids": [5]}, greedy()
    blockers = [await rig.handler.add_request(text, greedy(max_tokens=8000)) for text in "ab"]
    name = await rig.handler.add_request(prompt, params, tenant=rig.tenant)
    prompt["prompt_token_ids"][0], params.max_tokens = 6, 1
    assert all(map(rig.handler.cancel, blockers))
    await asyncio.gather(*map(rig.handler.get_result, blockers), return_exceptions=True)
    first = await rig.handler.get_result(name)
    fresh = await ask(rig, {"prompt_token_ids": [5]}, cache_control="no-cache")
    assert first.outputs[0].text == fresh.outputs[0].text


@on_the_loop
async def test_the_key_covers_an_adapters_contents(rig, tmp_path):
    async def kinds(*adapter):
        return [await kind(rig, lora_request=LoRARequest(*adapter)) for _ in range(2)]

    await ask(rig)
    assert await kinds("one", 1, rig.adapters[0]) == ["miss", "exact"]
    assert await kinds("two", 2, rig.adapters[1]) == ["miss", "exact"]
    assert await kinds("alias", 3, rig.adapters[0]) == ["exact", "exact"]
    assert await kinds("one", 1, rig.adapters[1]) == ["bypass", "bypass"]
    newer = make_adapter(tmp_path, 3)
    assert await kinds("newer", 4, newer) == ["bypass", "bypass"]


@on_the_loop
async def test_the_key_covers_the_weights_and_the_template(rig, tmp_path, monkeypatch):
    engine = rig.handler.vllm_engine

    async def identity(folder, template=None, **settings):
        time.sleep(0.02)  # files from the engine's own instant are in doubt
        config = copy.deepcopy(engine.vllm_config)
        # This engine has no connector to carry settings.
        monkeypatch.setattr(
            f"{ServedModel.__module__}.read_config", lambda _: read_config(settings)
        )
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        config.model_config.model, config.instance_id = str(folder), str(time.time_ns())
        tokenizer.chat_template = template or tokenizer.chat_template
        other = SimpleNamespace(vllm_config=config, renderer=SimpleNamespace(tokenizer=tokenizer))
        other.engine_core = engine.engine_core
        return await ServedModel(other, rig.handler.config).identity()

    folder = make_chat_model(tmp_path)
    ours = await identity(rig.folder / "model")
    assert await identity(folder) == ours != await identity(folder, "{{ messages }}")
    assert await identity(folder, compression="none") == ours
    assert await identity(folder, compression="int8") != ours
    rewrite_weights(folder, lambda old: old | {"model.norm.weight": -old["model.norm.weight"]})
    seen = [ours, await identity(folder)]
    (folder / "generation_config.json").write_text('{"eos_token_id": [2, 198]}')
    seen.append(await identity(folder))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, add_prefix_space=True)
    tokenizer.save_pretrained(folder)
    assert len({*seen, await identity(folder)}) == 4


@pytest.mark.parametrize("verdict", ["Yes", "No"])
@on_the_loop
async def test_the_model_itself_can_verify(rig, monkeypatch, verdict):
    engine = rig.handler.vllm_engine
    generate, tokenizer, prompts = engine.generate, engine.renderer.tokenizer, []

    def swayed(prompt, params, *more, **options):
        if params.allowed_token_ids:
            prompts.append(tokenizer.decode(prompt["prompt_token_ids"]))
            params.allowed_token_ids = tokenizer.encode(verdict)
        return generate(prompt, params, *more, **options)

    await ask(rig)
    monkeypatch.setattr(rig.handler.config, "verifier", "model")
    monkeypatch.setattr(engine, "generate", swayed)
    assert await kind(rig, REWORDED) == ("similar" if verdict == "Yes" else "miss")
    (prompt,) = prompts
    assert ASKED in prompt
    assert REWORDED in prompt


@on_the_loop
async def test_identical_requests_share_and_one_may_leave(rig):
    handler, params = rig.handler, greedy(max_tokens=100)
    names = [await handler.add_request(ASKED, params, tenant=rig.tenant) for _ in range(3)]
    assert handler.cancel(names[0])
    left, *rest = await asyncio.gather(*map(handler.get_result, names), return_exceptions=True)
    assert isinstance(left, RequestCancelledError)
    assert [each.metrics["cache"] for each in rest] == ["shared", "shared"]
    assert rest[0].outputs == rest[1].outputs
    assert len(rest[0].outputs[0].token_ids) == 100


@pytest.mark.parametrize("way", ["break", "cancelled task", "deadline"])
@on_the_loop
async def test_leaving_aborts_the_engines_request(rig, way):
    params = greedy(max_tokens=8000)
    if way == "break":
        async for _ in rig.handler.add_request_v2(ASKED, params, tenant=rig.tenant):
            assert rig.handler.vllm_engine.get_num_unfinished_requests() == 1
            break
    else:
        own, outer = (1, None) if way == "deadline" else (None, 1)
        with pytest.raises(RequestTimeoutError if own else TimeoutError):
            await asyncio.wait_for(ask(rig, ASKED, params, timeout=own), outer)
    await until_the_engine_is_idle(rig)
    assert await rig.handler.delete_tenant(rig.tenant) == 0


@on_the_loop
async def test_the_limits_hold_and_unclaimed_results_are_forgotten(rig, monkeypatch):
    handler = rig.handler
    monkeypatch.setattr(handler.config, "result_ttl_seconds", 0.05)
    names = [await handler.add_request(str(n), greedy(max_tokens=8000)) for n in range(10)]
    with pytest.raises(QueueFullError):
        await handler.add_request("one too many", greedy())
    await asyncio.sleep(0.2)
    assert handler.vllm_engine.get_num_unfinished_requests() == 2
    assert all(map(handler.cancel, names))
    await until_the_engine_is_idle(rig)
    while handler.output_processor.get_stats().active_collectors:
        await asyncio.sleep(0.01)
    with pytest.raises(KeyError, match="result_ttl_seconds"):
        await handler.get_result(names[0])


@on_the_loop
async def test_a_slow_reader_gets_one_output_for_all_that_it_missed(rig):
    stream = rig.handler.add_request_v2(ASKED, greedy(max_tokens=60), tenant=rig.tenant)
    await anext(stream)
    await ask(rig, ASKED, greedy(max_tokens=60))
    (last,) = [output async for output in stream]
    assert len(last.outputs[0].token_ids) == 60


@pytest.mark.parametrize("failures", [2, 3])
@on_the_loop
async def test_an_engines_passing_error_is_retried(rig, monkeypatch, failures):
    engine, errors = rig.handler.vllm_engine, [OSError("passing")] * failures
    add_request = engine.add_request

    async def failing(*arguments, **options):
        if errors:
            raise errors.pop()
        return await add_request(*arguments, **options)

    monkeypatch.setattr(engine, "add_request", failing)
    with pytest.raises(EngineGenerateError) if failures == 3 else contextlib.nullcontext():
        assert (await ask(rig)).metrics["retries"] == 2


@on_the_loop
async def test_a_bad_request_is_refused_at_once(rig):
    retries = rig.handler.request_manager_v2.get_stats().retries
    with pytest.raises(VLLMClientError, match="8192"):
        await ask(rig, "word " * 9000)
    for options in ({"priority": "high"}, {"timeout": 0}, {"tenant": 7}, {"params": {"n": 1}}):
        with pytest.raises(ValueError, match=next(iter(options))):
            await ask(rig, **options)
    assert rig.handler.request_manager_v2.get_stats().retries == retries


@on_the_loop
async def test_a_handler_can_borrow_an_engine(rig):
    await ask(rig)
    engine = rig.handler.vllm_engine
    async with NLPEnhancedVLLMHandler({"cache_path": rig.folder}, engine) as second:
        borrowed = SimpleNamespace(handler=second, tenant=rig.tenant)
        assert [await kind(borrowed, text) for text in (ASKED, REWORDED)] == ["exact", "miss"]
    with pytest.raises(RequestCancelledError, match=r"await start\(\)"):
        await ask(borrowed)
    assert await kind(rig, "Still there?") == "miss"


@on_the_loop
async def test_the_manuals_example(rig, monkeypatch, capsys):
    monkeypatch.setenv("XDG_CACHE_HOME", str(rig.folder))
    on_our_engine = functools.partial(NLPEnhancedVLLMHandler, engine=rig.handler.vllm_engine)
    monkeypatch.setattr("ucm.serving.NLPEnhancedVLLMHandler", on_our_engine)
    program = {"__name__": "example"}
    page = (DOCS / "reference/request-layer.md").read_text()
    exec(re.search(r"```python\n(.*?)```", page, re.S)[1], program)
    await program["main"]()
    assert capsys.readouterr().out.strip()


@on_the_loop
async def test_the_engines_death_reaches_its_callers(rig):
    stream = rig.handler.add_request_v2(ASKED, greedy(max_tokens=8000))
    await anext(stream)
    for process in rig.processes:
        if process.name().startswith("VLLM::"):
            process.kill()
    with pytest.raises(EngineDeadError):
        _ = [output async for output in stream]
    with pytest.raises(EngineDeadError):
        await ask(rig)
