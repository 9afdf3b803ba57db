"""What the presets promise of blocks, caches and faults. `sparse_worker` checks every row."""

import pytest
from vllm.v1.core.sched.interface import PauseState

from tests.scheduler.script import prompt_of
from tests.scheduler.sparse_engine import MAX_LENGTH, SparseEngine
from tests.scheduler.sparse_worker import BLOCK

LONG = prompt_of(0, 16 * BLOCK)
RESIDENT = {"Sketch": {"min_tokens": 100, "sparse_ratio": 0.375}}
OFFLOADED = {"Sketch": {**RESIDENT["Sketch"], "offload": True}}
PREFETCHED = {"GSA": OFFLOADED["Sketch"]}


@pytest.fixture
def engine_class():
    return SparseEngine


def blocks_read(engine, name, length):
    return [len(engine.attended[name, length, f"model.layers.{layer}.attn"]) for layer in range(4)]


def offload(engine, prompt=LONG, tokens=40, **options):
    name = engine.add(prompt, tokens, **options)
    engine.step_until(lambda: engine.is_offloaded(name))
    return name


def test_only_a_long_request_that_decodes_is_sparse(start):
    engine = start(RESIDENT, max_num_batched_tokens=255)
    long, short = engine.add(LONG, 3), engine.add(prompt_of(1, 97), 5)
    engine.drain()
    assert blocks_read(engine, long, 256) == [16] * 4  # a prompt's token, though alone in its step
    assert blocks_read(engine, long, 257) == [7] * 4
    assert blocks_read(engine, short, 99) == [7] * 4
    assert blocks_read(engine, short, 100) == [4] * 4


@pytest.mark.parametrize("own_cache", [False, True], ids=["the store", "vLLM's cache"])
def test_a_next_turn_hits_the_prompt_and_nothing_that_was_made_sparsely(start, own_cache):
    engine = start(RESIDENT, enable_prefix_caching=own_cache)
    first = engine.add(LONG, 50)
    engine.drain()
    second = engine.add(LONG + engine.answers[first])
    engine.drain()
    assert engine.first_computed[second] == len(LONG)


def test_an_answer_that_stayed_dense_is_a_hit(start):
    engine = start({"Sketch": {"min_tokens": 18 * BLOCK + 1}})
    first = engine.add(LONG, 60)
    engine.drain()
    assert engine.run(LONG + engine.answers[first]) == 18 * BLOCK


def test_layers_are_dense_or_reuse_a_selection_across_a_pipeline(start):
    layers = {
        "vllm_hash_attention_rollback_layers": [0],
        "vllm_hash_attention_skip_layers": [False, False, True, True],
    }
    method = {"GSAOnDevice": {"min_tokens": 0, "vllm_hash_attention_topk": 8 * BLOCK, **layers}}
    for stages in (1, 2):
        engine = start(method, pipeline_parallel_size=stages)
        name = engine.add(LONG, 3)
        engine.drain()
        assert blocks_read(engine, name, 258) == [17, 8, 8, 8]
        chosen = [engine.attended[name, 258, f"model.layers.{layer}.attn"] for layer in (1, 2)]
        assert (chosen[0] == chosen[1]) == (stages == 1)


@pytest.mark.parametrize("end", ["abort", "preemption"])
def test_an_offloaded_request_holds_only_windows_slots_and_summaries_until_its_end(start, end):
    engine = start(OFFLOADED)
    name = offload(engine)
    engine.step_until(lambda: not engine.ucm._side.scheduler.saves.are_under_way())
    assert engine.blocks_in_use() == 6 + 1 + 2  # with the newest block, and the summaries
    assert engine.ucm._side.scheduler._store.stats().cache_pinned_records >= 13
    if end == "abort":
        engine.abort(name)
    else:
        assert engine.core.reset_prefix_cache(reset_running_requests=True)
    assert engine.blocks_in_use() == 0
    engine.drain()


def test_blocks_stay_until_every_rank_has_pinned_them(start):
    engine = start(OFFLOADED, tensor_parallel_size=2)
    engine.workers[1].late_cache.copy_polls = 10
    name = engine.add(LONG, 40)
    engine.step_until(lambda: len(engine.answers[name]) == 10)
    assert not engine.is_offloaded(name)
    engine.step_until(lambda: engine.is_offloaded(name))
    engine.drain()


def test_pins_take_half_of_cache_at_most_and_a_request_without_room_stays(start, ucm_log):
    engine = start(
        OFFLOADED, pipeline="Cache", cache="1MiB", blocks=200, max_num_batched_tokens=2048
    )
    store = engine.ucm._side.scheduler._store
    engine.drops_ordinary_saves = True
    names = [engine.add(prompt_of(seed, 300), 80) for seed in range(5)]
    engine.step_until(lambda: len(engine.answers[names[-1]]) == 5)
    assert store.stats().cache_pinned_bytes <= store.stats().cache_capacity_bytes // 2
    assert "half of Cache" in ucm_log.text
    offloaded = list(filter(engine.is_offloaded, names))
    assert 0 < len(offloaded) < len(names)
    for name in offloaded:
        engine.abort(name)
    engine.step_until(lambda: any(map(engine.is_offloaded, engine.live)))
    engine.drain()


@pytest.mark.parametrize("asynchronous", [False, True])
@pytest.mark.parametrize("method", [OFFLOADED, PREFETCHED], ids=["Sketch", "GSA"])
def test_a_failed_slot_load_costs_one_recompute(start, method, asynchronous):
    engine = start(method, async_scheduling=asynchronous, blocks=26)
    name = offload(engine)
    request, engine.slot_failures = engine.scheduler.requests[name], 1
    engine.drain()
    assert request.num_preemptions == 1


@pytest.mark.parametrize("slot_failures", [0, 1], ids=["summaries", "failed slots"])
def test_nothing_but_kv_is_left_in_a_block_that_is_given_out_again(start, slot_failures):
    engine = start(OFFLOADED, max_num_seqs=32, blocks=26, enable_prefix_caching=False)
    name = offload(engine)
    engine.slot_failures = slot_failures
    engine.step()
    engine.abort(name)
    for seed in range(25):
        engine.add(prompt_of(seed, 1))
    engine.drain()


def test_gsa_decodes_on_while_its_loads_hang(start):
    engine = start(PREFETCHED)
    name = offload(engine, tokens=100)
    engine.slot_delays = (10**6, 10**6)
    engine.step_until(lambda: len(engine.answers[name]) == 99)
    assert engine.workers[0].late_cache.loads_under_way
    assert not engine.counts["waits for slots"]
    engine.drain()


@pytest.mark.parametrize("lag", range(2))
def test_a_request_may_leave_the_device_while_its_round_waits_for_anothers_loads(start, lag):
    engine = start({"GSA": {**PREFETCHED["GSA"], "retrieval_stride": 1}})
    offload(engine, tokens=40)
    for _ in range(lag):
        engine.step()
    engine.workers[0].late_cache.copy_polls = 2
    name = engine.add(prompt_of(1, 300), 30)
    engine.step_until(lambda: len(engine.answers[name]) == 2)
    engine.slot_delays = (2, 2)
    engine.drain()


def test_no_load_is_under_way_when_the_engine_gives_up_its_memory(start):
    engine = start(PREFETCHED, settings={"static_weights": True})
    offload(engine, tokens=100)
    engine.slot_delays = (10**6, 10**6)
    engine.step_until(lambda: engine.workers[0].late_cache.loads_under_way)
    engine.core.sleep(mode="keep")
    engine.core.wake_up()
    engine.drain()


@pytest.mark.parametrize("by_layer", [False, True], ids=["computed by another", "loaded by layer"])
def test_blocks_are_not_offloaded_in_the_step_that_fills_them(start, by_layer):
    """A resumed request whose hit lacks only its last token decodes in its first step."""
    engine = start(OFFLOADED, settings={"use_layerwise": by_layer}, scheduling_policy="priority")
    if not by_layer:
        engine.drops_ordinary_saves = True
    name = engine.add(LONG, 40, priority=1)
    engine.step()
    engine.scheduler.set_pause_state(PauseState.PAUSED_ALL)
    engine.step_until(lambda: not engine.ucm._side.scheduler.saves.are_under_way())
    assert engine.core.reset_prefix_cache(reset_running_requests=True)
    engine.scheduler.set_pause_state(PauseState.UNPAUSED)
    engine.workers[0].sleep()
    if not by_layer:
        engine.add([*LONG, 1], priority=0)
    engine.step_until(lambda: len(engine.answers[name]) == 2)
    assert blocks_read(engine, name, len(LONG) + 1) == [7] * 4
    engine.drain()
    assert engine.counts["slot loads"]


def test_a_request_that_outgrows_the_room_for_its_summaries_ends_densely(start, ucm_log):
    engine = start(RESIDENT, blocks=MAX_LENGTH // BLOCK + 1, max_num_batched_tokens=32)
    name = engine.add(LONG, MAX_LENGTH - len(LONG))
    engine.drain()
    assert blocks_read(engine, name, 257) == [7] * 4
    assert blocks_read(engine, name, MAX_LENGTH - 1) == [25] * 4
    assert "no room for its summaries" in ucm_log.text


def test_a_decoder_offloads_a_prompt_that_it_was_handed(start):
    prompt = [*LONG, 1, 2, 3]
    prefiller = start(OFFLOADED, role="kv_producer")
    name = prefiller.add(prompt, extra_args={"kv_transfer_params": {"do_remote_decode": True}})
    prefiller.drain()
    decoder = start(OFFLOADED, role="kv_consumer", async_scheduling=True)
    handed = {"kv_transfer_params": prefiller.transfer_params[name]}
    name = offload(decoder, prompt, extra_args=handed)
    decoder.drain()
    assert decoder.first_computed[name] >= len(LONG)


def test_a_request_whose_prompt_may_go_on_is_dense_and_borrows_nothing(start):
    engine = start(OFFLOADED, max_num_batched_tokens=128)
    name = engine.add(LONG, 40)
    engine.scheduler.requests[name].resumable = True
    engine.step_until(lambda: len(engine.answers[name]) == 10)
    assert not engine.counts["sparse rows"]
    assert engine.blocks_in_use() == 17


def test_a_cache_whose_size_is_settled_after_the_warm_up_is_accepted(start):
    engine = start(RESIDENT, blocks_given_back=7)
    engine.run(LONG, 2)
    assert engine.counts["sparse rows"]
