"""Blend on real vLLM, against its definition. A block has 32 tokens, and a record 128."""

import itertools
import json
import re
from functools import partial

import pytest

from harness.models import make_model
from harness.server import ucm_flags
from tests.engine import masked
from tests.engine.offline import answer_of, greedy, running
from tests.engine.rope_reference import Reference, error_of
from tests.engine.support import prompt_of, settings_of
from tests.engine.test_sparse import held_blocks, in_workers

SEPARATOR = [500, 501]
BUDGET = 96
LLAMA_3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_type": "llama3"}
YARN = {"factor": 8.0, "rope_type": "yarn"}


def scaled_model(folder, scaling):
    original = {"rope_theta": 1e4, "original_max_position_embeddings": 256}
    return make_model(folder, rope_parameters=scaling | original)


def text_of(seed, length):
    return [token % 490 for token in prompt_of(seed, length)]


def chunks_of(seed, *lengths):
    return [text_of(f"{seed}{n}", length - 2) + SEPARATOR for n, length in enumerate(lengths)]


def joined(chunks, question="why"):
    return [*itertools.chain(*chunks), *text_of(question, 9)]


def ranges_of(chunks):
    ends = itertools.accumulate(map(len, chunks), initial=0)
    return list(itertools.starmap(range, itertools.pairwise(ends)))


def ask_together(llm, prompts, max_tokens=4, salt=None, params=None):
    given = [{"prompt_token_ids": each, "cache_salt": salt} for each in prompts]
    sampling = greedy(max_tokens, extra_args=params and {"kv_transfer_params": params})
    return llm.generate(given, sampling, use_tqdm=False)


def ask(llm, prompt, *options):
    return answer_of(ask_together(llm, [prompt], *options)[0])


def ask_all(llm, prompts, max_tokens):
    return list(map(answer_of, ask_together(llm, prompts, max_tokens)))


def scheduler_of(llm):
    return llm.llm_engine.engine_core.engine_core.scheduler


def run_until_idle(llm):
    """An engine in its caller's process computes missed chunks only while it is called."""
    while scheduler_of(llm).has_requests():
        llm.llm_engine.step()


def assert_dense(reference, prompt, answer):
    assert error_of(reference.dense, prompt, answer) < 1e-3


def assert_blended(reference, prompt, answer, reused, ratio=0.15, **definition):
    blend = partial(reference.blend, chunks=reused, **definition)
    assert error_of(partial(blend, ratio=ratio), prompt, answer) < 1e-3
    assert error_of(reference.dense, prompt, answer) > 0.02
    assert error_of(partial(blend, ratio=0), prompt, answer) > 0.02


def blending(model, workspace, options=None, decoding=None, **arguments):
    method = {"Blend": options or {"separator": SEPARATOR}, **(decoding or {})}
    arguments = {"max_num_batched_tokens": BUDGET, **arguments}
    return running(model, workspace, settings={"ucm_sparse_config": method}, **arguments)


def count_step_tokens(llm, prompts):
    """vLLM's and Blend's together, for each step. The first prompt is on its way at the start."""
    scheduler, steps = scheduler_of(llm), []
    schedule = scheduler.schedule

    def schedule_and_count(*arguments):
        step = schedule(*arguments)
        orders = step.kv_connector_metadata.plan.blend
        steps.append(
            (step.total_num_scheduled_tokens, sum(orders.tokens.values()) if orders else 0)
        )
        return step

    scheduler.schedule = schedule_and_count
    answers = ask_all(llm, prompts, 4)
    del scheduler.schedule
    return steps, answers


def abort_after(llm, prompt, steps):
    llm.llm_engine.add_request("aborted", {"prompt_token_ids": prompt}, greedy(50))
    for _ in range(steps):
        llm.llm_engine.step()
    llm.llm_engine.abort_request(["aborted"])
    run_until_idle(llm)
    return held_blocks(llm)


class TestOneEngine:
    @pytest.fixture(scope="class")
    @classmethod
    def model(cls, tmp_path_factory):
        return scaled_model(tmp_path_factory.mktemp("llama3"), LLAMA_3)

    @pytest.fixture(scope="class")
    @classmethod
    def reference(cls, model):
        return Reference(model)

    @pytest.fixture(scope="class")
    @classmethod
    def engine(cls, model, class_workspace):
        settings = settings_of(class_workspace, store_pipeline="Posix")
        settings |= {"ucm_sparse_config": {"Blend": {"separator": SEPARATOR}}}
        arguments = {"max_num_batched_tokens": BUDGET, "num_gpu_blocks_override": 60}
        with running(model, class_workspace, settings=settings, **arguments) as engine:
            yield engine

    def test_chunks_of_any_length_that_missed_hit_in_the_next_prompt(self, engine, reference):
        chunks = chunks_of("any", 3, 31, 32, 33, 150, 64, 7)
        first = engine.run(ask, joined(chunks))
        assert first.cached_tokens == 0
        assert_dense(reference, joined(chunks), first)
        for order in ([4, 6, 0, 3, 5, 2, 1], [1, 4, 1, 2]):
            again = [chunks[number] for number in order]
            answer = engine.run(ask, joined(again))
            assert answer.cached_tokens == sum(map(len, again))
            assert_blended(reference, joined(again), answer, ranges_of(again)[1:])

    def test_a_prompt_may_end_with_its_separator(self, engine, reference):
        one, other = chunks_of("ends", 70, 90)
        for chunk in (one, other):
            engine.run(ask, chunk)
        answer = engine.run(ask, one + other)
        assert answer.cached_tokens == 159
        assert_blended(reference, one + other, answer, [range(70, 159)])

    def test_a_new_chunk_among_stored_ones_is_computed_and_then_stored(self, engine, reference):
        a, b, c, d = chunks_of("new", 50, 90, 70, 110)
        engine.run(ask, joined([b, d]))
        answer = engine.run(ask, joined([a, d, c, b]))
        assert_blended(reference, joined([a, d, c, b]), answer, ranges_of([a, d, c, b])[1::2])
        answer = engine.run(ask, joined([c, a]))
        assert_blended(reference, joined([c, a]), answer, ranges_of([c, a])[1:])

    @pytest.mark.parametrize("source", ["vLLM", "UCM"])
    def test_a_true_prefix_is_reused_exactly(self, engine, reference, source):
        a, b, c, d = chunks_of(f"prefix {source}", 100, 190, 80, 60)
        engine.run(ask, joined([a, b, c, d]))
        for chunks, reused in (
            ([a, b, c, d], []),
            ([a, b, d, c], [range(290, 350), range(350, 430)]),
        ):
            if source == "UCM":
                engine.run(run_until_idle)
                engine.reset_prefix_cache()
            answer = engine.run(ask, joined(chunks, "how"))
            if reused:
                assert_blended(reference, joined(chunks, "how"), answer, reused)
            else:
                assert answer.cached_tokens == 416
                assert_dense(reference, joined(chunks, "how"), answer)

    def test_a_prefix_may_end_within_a_chunk(self, engine, reference):
        a, b, c = chunks_of("within", 40, 250, 60)
        engine.run(ask, joined([c, b]))
        engine.run(ask, a + b[:40])
        answer = engine.run(ask, joined([a, b]))
        assert_blended(reference, joined([a, b]), answer, [range(40, 290)], prefix=64)

    @pytest.mark.parametrize("source", ["vLLM", "UCM"])
    def test_no_other_request_gets_blended_kv(self, engine, reference, source):
        a, b, c = chunks_of(f"others {source}", 140, 150, 160)
        engine.run(ask, joined([c, b, a]))
        prompt = joined([a, b, c])
        assert_blended(reference, prompt, engine.run(ask, prompt, 60), ranges_of([a, b, c])[1:])
        if source == "UCM":
            engine.reset_prefix_cache()
        for tokens, params in ((prompt, {"blend": False}), (prompt[:280], None)):
            answer = engine.run(ask, tokens, 4, None, params)
            assert_dense(reference, tokens, answer)
            if params:
                assert answer.cached_tokens == 128

    @pytest.mark.parametrize(("own", "other"), [("one", "two"), ("one", None), (None, "one")])
    def test_chunks_are_private_to_their_salt(self, engine, reference, own, other):
        a, b = chunks_of(f"salts {own} {other}", 80, 90)
        engine.run(ask, joined([a, b]), 4, own)
        answer = engine.run(ask, joined([b, a]), 4, own)
        assert_blended(reference, joined([b, a]), answer, [range(90, 170)])
        assert engine.run(ask, joined([b, a]), 4, other).cached_tokens == 0

    def test_a_damaged_chunk_is_computed_and_stored_again(self, engine, reference, class_workspace):
        a, b, c = chunks_of("damage", 50, 90, 70)
        engine.run(ask, joined([a, c]))
        engine.run(run_until_idle)
        before = set(class_workspace.records())
        engine.run(ask, b)
        engine.run(run_until_idle)
        for file in set(class_workspace.records()) - before:
            data = bytearray(file.read_bytes())
            data[len(data) // 2] ^= 1
            file.write_bytes(data)
        engine.reset_prefix_cache()
        answer = engine.run(ask, joined([c, b, a]))
        assert_blended(reference, joined([c, b, a]), answer, [range(160, 210)])
        answer = engine.run(ask, joined([a, b]))
        assert_blended(reference, joined([a, b]), answer, [range(50, 140)])

    def test_it_keeps_to_a_steps_budget_and_is_not_starved(self, engine, reference):
        a, b, c = chunks_of("budget", 50, 130, 120)
        engine.run(ask, joined([c, b, a]))
        engine.run(run_until_idle)
        long, blended = text_of("long", 900), joined([a, b, c])
        steps, answers = engine.run(count_step_tokens, [blended, long])
        assert max(map(sum, steps)) == BUDGET
        assert sum(own for _, own in steps) == 250 + 37
        assert steps.count((BUDGET // 2, BUDGET // 2)) >= 5
        assert_blended(reference, blended, answers[0], ranges_of([a, b, c])[1:])
        assert_dense(reference, long, answers[1])

    def test_a_preempted_request_is_blended_again(self, engine, reference):
        *firsts, b, c = chunks_of("crowd", 20, 20, 20, 20, 190, 200)
        for first in firsts:
            engine.run(ask, first)
        engine.run(ask, joined([b, c]))
        prompts = [joined([first, c, b]) for first in firsts]
        before = len(re.findall("blending 2 chunks", engine.log()))
        for prompt, answer in zip(prompts, engine.run(ask_all, prompts, 80), strict=True):
            assert_blended(reference, prompt, answer, [range(20, 220), range(220, 410)])
        assert len(re.findall("blending 2 chunks", engine.log())) > before + len(prompts)

    def test_an_abort_at_any_step_returns_every_block(self, engine):
        a, b, c = chunks_of("aborts", 33, 97, 129)
        engine.run(ask, joined([c, b, a]))
        engine.run(run_until_idle)
        for steps in range(7):
            assert engine.run(abort_after, joined([a, b, c]), steps) == 0


def test_upstreams_connector_and_keys_and_ratio_1_is_dense(model, workspace):
    options = {
        "chunk_end_token_id": 500,
        "compute_meta": {"model.layers.2.self_attn.attn": {"ratio": 1}},
    }
    settings = settings_of(workspace, cache_buffer_capacity_gb="64MiB")
    settings |= {"ucm_sparse_config": {"Blend": options}, "use_layerwise": True}
    transfer = json.loads(ucm_flags(settings)[1]) | {
        "kv_connector": "UCMBlendConnector",
        "kv_connector_module_path": "ucm.integration.vllm.blend_connector",
    }
    padded = [text_of(n, 128 - n) + [500] * n for n in (1, 20, 31)]
    with running(model, apart=True, kv_transfer_config=transfer) as engine:
        for chunk in padded:
            engine.run(ask, chunk, 1)
        engine.reset_prefix_cache()
        answer = engine.run(ask, joined(padded))
        assert answer.cached_tokens == 384
        assert_dense(Reference(model), joined(padded), answer)
        assert "blending 2 chunks: 128 tokens reused, 256 computed" in engine.log()


def ask_with_notes(llm, prompt):
    in_workers(llm, masked.start_noting)
    (output,) = ask_together(llm, [prompt], 30)
    return answer_of(output), masked.read_notes(in_workers(llm, masked.notes_of, output.request_id))


def test_two_ranks_agree_on_the_tokens_and_then_decode_sparsely(tmp_path, workspace):
    model, chunks = scaled_model(tmp_path, YARN), chunks_of("ranks", 45, 210, 170, 200)
    arguments = {
        "tensor_parallel_size": 2,
        "environment": {"VLLM_ALLOW_INSECURE_SERIALIZATION": "1"},
    }
    sketch = {"Sketch": {"min_tokens": 300, "offload": True}}
    with blending(model, workspace, decoding=sketch, apart=True, **arguments) as engine:
        engine.run(ask, joined(chunks[::-1]), 1)
        answer, (ranks,) = engine.run(ask_with_notes, joined(chunks))
        assert_blended(Reference(model), joined(chunks), answer, ranges_of(chunks)[1:], ranks=ranks)
        assert "offloaded" in engine.log()
        engine.reset_prefix_cache()  # which needs every block back


def test_a_compiled_model_that_turns_some_neighbouring_channels(tmp_path, workspace):
    model = make_model(tmp_path, model_type="glm", head_dim=64, pad_token_id=0, eos_token_id=1)
    options = {"separator": SEPARATOR, "compute_meta": {"model.layers.2.self_attn.attn": {}}}
    chunks = chunks_of("compiled", 45, 210, 170)
    compiled = {"enforce_eager": False, "compilation_config": {"mode": 3, "backend": "eager"}}
    with blending(model, workspace, options, **compiled) as engine:
        engine.run(ask, joined(chunks[::-1]))
        answer = engine.run(ask, joined(chunks))
        reused = ranges_of(chunks)[1:]
        assert_blended(Reference(model), joined(chunks), answer, reused, check_layer=2)
