"""Sparse attention on real vLLM, against dense attention that is masked to the same blocks."""

import contextlib
import re
from dataclasses import dataclass

import pytest

from tests.engine import masked
from tests.engine.masked import BLOCK, Reference
from tests.engine.offline import EngineError, answer_of, greedy, running
from tests.engine.support import Answer, eventually, prompt_of
from ucm.sparse.state import get_ucm_sparse

LAYERS = 4
# On, one over and one under a block's edge.
EDGES = (640, 641, 671)
SHORT = 100
SKETCH = {"Sketch": {"min_tokens": 300}}


@dataclass
class Result:
    prompt: list[int]
    answer: Answer
    sequences: list

    @property
    def notes(self):
        (ranks,) = self.sequences
        return ranks[0]


def in_workers(llm, function, *arguments):
    return llm.collective_rpc(function, args=arguments)


def generate_together(llm, prompts, max_tokens):
    outputs = llm.generate(
        [{"prompt_token_ids": each} for each in prompts], greedy(max_tokens), use_tqdm=False
    )
    return [
        Result(
            output.prompt_token_ids,
            answer_of(output),
            masked.read_notes(in_workers(llm, masked.notes_of, output.request_id)),
        )
        for output in outputs
    ]


@contextlib.contextmanager
def sparse(model, workspace, method, store=None, **arguments):
    settings = workspace.settings(**{"cache_buffer_capacity_gb": "64MiB", **(store or {})})
    with running(
        model,
        workspace,
        settings={**settings, "ucm_sparse_config": method},
        environment={"VLLM_ALLOW_INSECURE_SERIALIZATION": "1"},
        **{"max_num_batched_tokens": 256, **arguments},
    ) as engine:
        if ":" not in next(iter(method)):
            engine.run(in_workers, masked.start_noting)
        yield engine


@pytest.fixture(scope="module")
def reference(model):
    return Reference(model)


def error_of(reference, result, sequences):
    """A token that no sequence has notes of came of a prefill, which is dense."""
    tokens, start = result.prompt + result.answer.tokens, len(result.prompt) - 1
    expected = reference.logprobs(tokens[:-1])
    for ranks in sequences:
        positions = sorted({position for position, _ in ranks[0]})
        expected[positions] = reference.logprobs(tokens[:-1], ranks)[positions]
    assert len(expected[start:]) == len(result.answer.logprobs)
    return max(
        abs(row[token].item() - logprob)
        for row, token, logprob in zip(
            expected[start:], result.answer.tokens, result.answer.logprobs, strict=True
        )
    )


def assert_masked(reference, result):
    assert error_of(reference, result, result.sequences) < 1e-3
    assert error_of(reference, result, []) > 0.05


def assert_dense(reference, result):
    assert not result.sequences
    assert error_of(reference, result, []) < 1e-3


def run_edges(engine, reference, max_tokens=40):
    """Small steps mix each request's decoding with the others' prefill."""
    prompts = [prompt_of(length, length) for length in (SHORT, *EDGES)]
    short, *results = engine.run(generate_together, prompts, max_tokens)
    assert_dense(reference, short)
    for result in results:
        assert_masked(reference, result)
    return results


def changes_of(result, layer):
    """The steps at which the layer's choice among the prompt's middle changed."""
    start, middle = len(result.prompt), len(result.prompt) // BLOCK - 2
    choices = [
        [block for block in blocks if block < middle]
        for (_, noted_layer), blocks in sorted(result.notes.items())
        if noted_layer == layer
    ]
    assert min(result.notes)[0] == start
    return [step for step in range(1, len(choices)) if choices[step] != choices[step - 1]]


def offloads_in(engine):
    return len(re.findall(r"offloaded \d+ blocks", engine.log()))


def held_blocks(llm):
    pool = llm.llm_engine.engine_core.engine_core.scheduler.kv_cache_manager.block_pool
    return pool.num_gpu_blocks - 1 - pool.get_num_free_blocks()


def pinned_records(worker):
    return get_ucm_sparse()._selector.offload._store.stats().cache_pinned_records


def assert_all_returned(engine):
    """An engine in its caller's process tells its workers of an end only in its next step."""
    engine.run(generate_together, [[3]], 1)
    assert engine.run(held_blocks) == 0
    eventually(lambda: engine.run(in_workers, pinned_records) == [0])


class TestSketch:
    @pytest.fixture(scope="class")
    @classmethod
    def engine(cls, model, class_workspace):
        with sparse(model, class_workspace, SKETCH, num_gpu_blocks_override=80) as engine:
            yield engine

    def test_it_equals_masked_attention_in_a_mixed_batch(self, engine, reference):
        for result in run_edges(engine, reference):
            for (position, _), blocks in result.notes.items():
                assert len(blocks) == -(-(position // BLOCK + 1) // 4)
            assert len(changes_of(result, 1)) > 20

    @pytest.mark.parametrize("source", ["vLLM", "UCM"])
    def test_a_prefix_hit_gets_summaries_too(self, engine, reference, source):
        prompt = prompt_of(source, 650)
        (cold,) = engine.run(generate_together, [prompt], 8)
        if source == "UCM":
            engine.reset_prefix_cache()
        (warm,) = engine.run(generate_together, [prompt], 8)
        assert warm.answer.cached_tokens == 640
        assert_masked(reference, warm)
        assert warm.notes == cold.notes

    @pytest.mark.parametrize("source", ["vLLM", "UCM"])
    def test_no_other_request_gets_kv_that_was_made_sparsely(self, engine, reference, source):
        prompt = prompt_of(f"turns {source}", 400)
        (first,) = engine.run(generate_together, [prompt], 130)
        if source == "UCM":
            engine.reset_prefix_cache()
        (second,) = engine.run(generate_together, [[*prompt, *first.answer.tokens, 3]], 1)
        assert second.answer.cached_tokens == 384
        assert_dense(reference, second)

    def test_a_request_turns_sparse_as_it_grows_and_what_came_before_is_cached(
        self, engine, reference
    ):
        prompt = prompt_of("grows", 250)
        (first,) = engine.run(generate_together, [prompt], 100)
        assert min(first.notes)[0] == 299
        assert_masked(reference, first)
        engine.reset_prefix_cache()
        (second,) = engine.run(generate_together, [prompt + first.answer.tokens], 1)
        assert second.answer.cached_tokens == 288

    def test_a_preempted_request_resumes_and_all_blocks_return(self, engine, reference):
        prompts = [prompt_of(f"crowd {number}", 760) for number in range(3)]
        results = engine.run(generate_together, prompts, 80)
        assert max(len(result.sequences) for result in results) > 1
        for result in results:
            assert_masked(reference, result)
        assert engine.run(held_blocks) == 0


def test_ratio_1_is_dense_and_is_cached_in_full(model, workspace, reference):
    with sparse(model, workspace, {"Sketch": {"min_tokens": 0, "sparse_ratio": 1}}) as engine:
        results = engine.run(generate_together, [prompt_of(each, each) for each in EDGES], 40)
        for result in results:
            assert_dense(reference, result)
        (again,) = engine.run(generate_together, [results[0].prompt + results[0].answer.tokens], 1)
        assert again.answer.cached_tokens == 672


@pytest.mark.parametrize(
    ("method", "stride"),
    [
        ({"ESA": {"min_blocks": 5}}, 5),
        (
            {"ESA": {"min_blocks": 5, "retrieval_stride": 2, "summary": "Sketch", "offload": True}},
            2,
        ),
        ({"KVStarMultiStep": {"offload": True}}, 8),
    ],
    ids=["ESA", "ESA with sketches, offloaded", "KVStarMultiStep, offloaded"],
)
def test_an_older_selection_serves_for_a_stride(model, workspace, reference, method, stride):
    with sparse(model, workspace, method) as engine:
        for result in run_edges(engine, reference):
            changes = {step for layer in range(LAYERS) for step in changes_of(result, layer)}
            # At a stride of 2, the first round has the query of the first selection.
            assert changes == set(range(max(stride, 4), 39, stride))
        (options,) = method.values()
        assert offloads_in(engine) == len(EDGES) * ("offload" in options)


def test_gsa_prefetches_into_spare_slots(model, workspace, reference):
    options = {"min_tokens": 300, "sparse_ratio": 0.4, "offload": True, "prefetch_blocks": 1}
    with sparse(model, workspace, {"GSA": options}) as engine:
        for result in run_edges(engine, reference):
            assert any(changes_of(result, layer) for layer in range(LAYERS))
            for (position, layer), blocks in result.notes.items():
                before = result.notes.get((position - 1, layer), blocks)
                assert len(set(before) - set(blocks)) <= 1
        assert offloads_in(engine) == len(EDGES)
        assert_all_returned(engine)


def test_gsa_on_device_has_dense_and_reusing_layers(model, workspace, reference):
    options = {"seq_len_threshhold": 300, "vllm_hash_attention_topk": 256}
    # Alone: neither cache keeps a prefix.
    alone = {"store": {"store_pipeline": "Empty"}, "enable_prefix_caching": False}
    with sparse(model, workspace, {"GSAOnDevice": options}, **alone) as engine:
        for result in run_edges(engine, reference):
            assert {layer for _, layer in result.notes} == {2, 3}
            for (position, _), blocks in result.notes.items():
                assert len(blocks) == 8
                assert blocks == result.notes[position, 2]


def most_at_once(llm, prompts, max_tokens):
    scheduler, counts = llm.llm_engine.engine_core.engine_core.scheduler, []
    schedule = scheduler.schedule

    def schedule_and_count(*arguments):
        step = schedule(*arguments)
        counts.append(sum(tokens == 1 for tokens in step.num_scheduled_tokens.values()))
        return step

    scheduler.schedule = schedule_and_count
    results = generate_together(llm, prompts, max_tokens)
    del scheduler.schedule
    return max(counts), results


def fail_one_load(worker):
    offload = get_ucm_sparse()._selector.offload
    load, loads = offload.load, []

    def load_or_lose(layer, needs):
        loads.append(layer)
        if len(loads) > 40 and offload._copies:
            for park in offload._copies.values():
                park.ids = park.ids[:, ::-1]
        return load(layer, needs)

    offload.load = load_or_lose


def mend_loads(worker):
    del get_ucm_sparse()._selector.offload.load


def abort_once_offloaded(llm, prompt):
    llm.llm_engine.add_request("aborted", {"prompt_token_ids": prompt}, greedy(300))
    for _ in range(200):
        llm.llm_engine.step()
        held, (pinned,) = held_blocks(llm), in_workers(llm, pinned_records)
        if pinned and held < 10 and llm.llm_engine.engine_core.engine_core.scheduler.running:
            break
    llm.llm_engine.abort_request(["aborted"])
    return held, pinned


class TestOffload:
    @pytest.fixture(scope="class")
    @classmethod
    def engine(cls, model, class_workspace):
        method = {"Sketch": {"min_tokens": 300, "offload": True, "sparse_ratio": 0.2}}
        store = {"store_pipeline": "Cache", "cache_buffer_capacity_gb": "36MiB"}
        with sparse(model, class_workspace, method, store, num_gpu_blocks_override=60) as engine:
            yield engine

    def test_it_equals_masked_attention_in_a_mixed_batch(self, engine, reference):
        before = offloads_in(engine)
        run_edges(engine, reference)
        assert offloads_in(engine) - before == len(EDGES)
        assert_all_returned(engine)

    def test_more_requests_decode_at_once_in_the_same_pool(self, engine, reference):
        """Dense, the pool has room for two."""
        prompts = [prompt_of(f"many {number}", 800) for number in range(8)]
        most, results = engine.run(most_at_once, prompts, 60)
        assert most >= 4
        for result in results:
            assert_masked(reference, result)
        assert_all_returned(engine)

    def test_a_preempted_request_resumes(self, engine, reference):
        prompts = [prompt_of(f"crowd {number}", 600) for number in range(5)]
        results = engine.run(generate_together, prompts, 240)
        assert max(len(result.sequences) for result in results) > 1
        for result in results:
            assert_masked(reference, result)
        assert_all_returned(engine)

    def test_a_failed_load_is_computed_again(self, engine, reference):
        engine.run(in_workers, fail_one_load)
        (result,) = engine.run(generate_together, [prompt_of("fails", 700)], 40)
        engine.run(in_workers, mend_loads)
        first, second = (ranks[0] for ranks in result.sequences)
        void = max(first)[0] + (max(first)[1] == LAYERS - 1)
        first = {place: blocks for place, blocks in first.items() if place[0] < void}
        assert error_of(reference, result, [[first], [second]]) < 1e-3
        assert "an offloaded block failed to load" in engine.log()
        assert_all_returned(engine)

    def test_an_abort_returns_every_block_and_pin(self, engine):
        held, pinned = engine.run(abort_once_offloaded, prompt_of("aborted", 800))
        assert held < 10
        assert pinned == 22
        assert_all_returned(engine)


def test_each_of_two_ranks_selects_and_offloads(model, workspace, reference):
    method = {"Sketch": {"min_tokens": 300, "offload": True, "bits": 4}}
    with sparse(model, workspace, method, apart=True, tensor_parallel_size=2) as engine:
        for result in run_edges(engine, reference):
            ((one, other),) = result.sequences
            assert one != other
        assert offloads_in(engine) == len(EDGES)
        eventually(lambda: engine.run(in_workers, pinned_records) == [0, 0])
        engine.reset_prefix_cache()  # which needs every block back


def test_a_compiled_model_is_sparse_too(model, workspace, reference):
    with sparse(model, workspace, SKETCH, enforce_eager=False) as engine:
        assert "enforce_eager=False" in engine.log()
        run_edges(engine, reference, 8)


def test_the_example_method_runs_on_the_same_hooks(model, workspace, reference):
    method = {"examples.sink_and_recent:SinkAndRecent": {"recent_blocks": 3}}
    with sparse(model, workspace, method) as engine:
        (result,) = engine.run(generate_together, [prompt_of("own", 660)], 20)
        notes = {
            (position, layer): [0, *range(position // BLOCK - 2, position // BLOCK + 1)]
            for position in range(660, 679)
            for layer in range(LAYERS)
        }
        result.sequences = [[notes]]
        assert_masked(reference, result)
        (again,) = engine.run(generate_together, [result.prompt], 1)
        assert again.answer.cached_tokens == 4 * BLOCK


def test_offload_without_cache_stops_start_up(model, workspace):
    with (
        pytest.raises(EngineError, match="UCM cannot start: offload keeps blocks in Cache"),
        sparse(model, workspace, {"Sketch": {"offload": True}}, {"store_pipeline": "Posix"}),
    ):
        pass
