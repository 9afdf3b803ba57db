"""What hits, for each kind of model. A block holds 4 tokens, and a record up to 16."""

from dataclasses import replace

import pytest
import torch

from tests.scheduler.models import FULL, LATENT, MODELS, STATE, WINDOW
from tests.scheduler.script import Script, prompt_of

PROMPT = prompt_of("kinds", 75)
STAGES = {"pipeline_parallel_size": 2}
NARROW = "window within a block"
WITHOUT_STATES = [name for name in MODELS if "state" not in name]
WINDOWED = [
    name for name in WITHOUT_STATES if {each.kind for each in MODELS[name]} & {"window", "chunk"}
]


def records_by_group(engine, workspace, prompt):
    """Runs a prompt, and gives the files that each of its saves made, in order."""
    made = {}
    engine.after_save = lambda group: made.setdefault(group, []).append(
        set(workspace.records()).difference(*(f for each in made.values() for f in each))
    )
    engine.run(prompt)
    engine.after_save = lambda group: None
    return {group: [file for files in saves for file in files] for group, saves in made.items()}


@pytest.mark.parametrize("parallel", [(1, 1), (2, 2)], ids=["one rank", "four ranks"])
@pytest.mark.parametrize("model", MODELS)
def test_a_prompt_hits_after_a_restart(start, model, parallel):
    ranks = dict(zip(("tensor_parallel_size", "pipeline_parallel_size"), parallel, strict=True))
    assert start(model, **ranks).run(PROMPT) == 0
    assert start(model, **ranks).run(PROMPT, max_tokens=9) == (64 if model == NARROW else 72)


@pytest.mark.parametrize("model", WITHOUT_STATES)
def test_the_next_turn_and_a_shared_prefix_hit(start, model):
    engine = start(model)
    engine.run(PROMPT, max_tokens=30)
    assert engine.run(PROMPT + Script(PROMPT, 30).answer + [1, 2, 3]) == (
        96 if model == NARROW else 104
    )
    assert engine.run(PROMPT[:55] + prompt_of("other", 20)) == 48


@pytest.mark.parametrize("local_tokens", [0, 22])
@pytest.mark.parametrize("length", [47, 48, 49])
@pytest.mark.parametrize("model", ["full", "window hybrid", "chunked-local hybrid", "state hybrid"])
def test_a_whole_prompt_hit_leaves_a_token_to_compute(start, model, length, local_tokens):
    engine = start(model)
    engine.run(PROMPT[:length])
    engine.run(PROMPT[:local_tokens] or [0])
    name = engine.add(PROMPT[:length], max_tokens=3)
    engine.drain()
    assert (
        engine.first_computed[name] == {47: 44, 48: 44 if "state" in model else 47, 49: 48}[length]
    )


@pytest.mark.parametrize("model", ["window", "window hybrid"])
def test_only_the_window_is_loaded(start, model):
    engine = start(model)
    engine.run(PROMPT)
    engine.run(PROMPT)
    groups = len(engine.scheduler.kv_cache_config.kv_cache_groups)
    assert engine.counts["loaded blocks"] == {1: 3, 3: 3 + 3 + 18}[groups]


def test_a_windows_blocks_that_no_hit_can_need_are_not_saved(start):
    engine = start(NARROW)
    engine.run(PROMPT[:64])
    assert engine.counts["saved blocks"] == 4 + 4 * 2
    assert [engine.run(PROMPT[:end]) for end in (32, 33, 64)] == [31, 32, 63]


@pytest.mark.parametrize("model", WINDOWED)
def test_a_hit_ends_where_every_group_has_its_window(start, model, workspace):
    engine = start(model, pipeline="Posix", max_num_batched_tokens=4, max_num_seqs=1)
    files = records_by_group(engine, workspace, PROMPT[:67])
    window = next(each.group for each in engine.workers[0].caches if each.layer.kind != "full")
    files[window][-1].unlink()
    assert engine.run(PROMPT[:67]) == (56 if model == "window" else 48)  # its records are shorter
    assert engine.run(PROMPT[:67]) == 64


def test_a_hit_needs_a_state_in_every_group(start, workspace):
    options = {"max_num_batched_tokens": 16, "prefix_cache_retention_interval": None}
    engine = start("state hybrid", pipeline="Posix", **options)
    files = records_by_group(engine, workspace, PROMPT)
    assert engine.run(PROMPT[:60]) == 48  # there is none in the middle of a step
    for group, hit in enumerate((64, 64, 64)):
        files[group][-1].unlink()
        assert engine.run(PROMPT) == hit
        assert engine.run(PROMPT) == 72


@pytest.mark.parametrize("asynchronous", [False, True])
def test_a_state_whose_block_was_given_away_is_not_saved(start, asynchronous):
    """Accepted drafts pass a block's end, so its state is offered a step late."""
    options = {"prefix_cache_retention_interval": None, "async_scheduling": asynchronous}
    engine = start("pure state", drafter=3, blocks=60, **options)
    for seed in range(6):
        engine.add(prompt_of(seed, 10), max_tokens=60)
    engine.drain()
    assert engine.counts["saved blocks"]


def test_a_state_that_has_taken_the_prompts_last_token_is_not_used(start):
    engine = start("state hybrid")
    engine.run(PROMPT[:49])
    assert engine.run(PROMPT[:48]) == 0


def test_a_pipeline_with_a_drafter_saves_only_the_prompts_states(start):
    options = {"drafter": 1, "drafter_has_kv": False, "prefix_cache_retention_interval": None}
    engine = start("pure state", **options, **STAGES)
    engine.run(PROMPT[:21], max_tokens=40)
    turn = PROMPT[:21] + Script(PROMPT[:21], 40).answer
    assert 0 < engine.run(turn) <= 20


def test_no_state_is_claimed_where_vllm_kept_none(start):
    engine = start("state hybrid")
    engine.run(PROMPT)
    assert engine.run(PROMPT[:50] + prompt_of("other", 30)) == 0


@pytest.mark.parametrize(("model", "times"), [([LATENT] * 2, 1), ([FULL] * 2, 2)])
def test_kv_that_every_rank_holds_is_stored_once(start, model, times, workspace):
    engine = start(model, pipeline="Posix", tensor_parallel_size=2)
    engine.run(PROMPT[:66])
    assert (engine.counts["saved blocks"], len(workspace.records())) == (16 * times, 4 * times)
    assert engine.run(PROMPT[:66]) == 64


def test_latent_kv_is_stored_once_beside_each_ranks_own_state(start):
    engine = start([STATE, LATENT], tensor_parallel_size=2)
    engine.run(PROMPT[:66])
    assert engine.counts["saved blocks"] == 16 + 2


@pytest.mark.parametrize("ranks", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_a_record_that_one_rank_lost_misses_and_is_stored_again(start, workspace, ranks):
    engine = start(pipeline="Posix", **{ranks: 2})
    engine.run(PROMPT[:18])
    for record in workspace.records():
        record.unlink()
        assert engine.run(PROMPT[:18]) == 0
        assert engine.run(PROMPT[:18]) == 16
    assert len(workspace.records()) == 2
    assert not engine.counts["failed loads"]


@pytest.mark.parametrize(
    "other",
    [
        {"tensor_parallel_size": 2},
        {"pipeline_parallel_size": 2},
        {"drafter": 2},
        {"model": [WINDOW, FULL, FULL, WINDOW]},
        {"model": [FULL, WINDOW] * 2},
        {"disable_hybrid_kv_cache_manager": True},
    ],
    ids=str,
)
def test_kv_of_another_shape_misses(start, other):
    start([WINDOW, FULL] * 2).run(PROMPT)
    assert start(**{"model": [WINDOW, FULL] * 2, **other}).run(PROMPT) == 0


def test_caches_budget_is_for_all_ranks_together(start, workspace):
    start(tensor_parallel_size=2, pipeline_parallel_size=2).run(PROMPT)
    (pool,) = workspace.pools.iterdir()
    assert pool.stat().st_size <= 32 << 20


def test_equal_pages_in_another_order_miss(start, monkeypatch):
    start().run(PROMPT)
    monkeypatch.setenv("VLLM_KV_CACHE_LAYOUT", "LBNHC")
    assert start().run(PROMPT) == 0
    assert start().run(PROMPT) == 72


@pytest.mark.parametrize("asynchronous", [False, True])
def test_a_drafters_kv_is_restored_and_stored_once(start, asynchronous):
    options = {"drafter": 2, "enable_prefix_caching": False, "async_scheduling": asynchronous}
    engine = start(**options)
    engine.run(PROMPT[:33], max_tokens=50)
    assert engine.counts["saved blocks"] == 20
    turn = PROMPT[:33] + Script(PROMPT[:33], 50).answer
    assert start(**options).run(turn) == 80
    assert start(**options).run([*turn[:80], turn[80] + 1]) == 64  # its last entry would differ


def test_every_pipeline_stage_saves_beside_a_drafter(start):
    start(drafter=2, **STAGES).run(PROMPT)
    assert start(drafter=2, **STAGES).run(PROMPT) == 72


def test_a_tensor_beside_the_pages_is_restored(start):
    scales = []

    def with_scales(tensors):
        scales.append(torch.zeros(len(next(iter(tensors.values()))), 3))
        return {**tensors, "scales": scales[-1]}

    engine = start(registered=with_scales)
    scales[0][:] = 0.5
    engine.run(PROMPT)
    assert start(registered=with_scales).run(PROMPT) == 72
    assert (scales[1] == 0.5).sum() == 18 * 3


def test_a_chunk_need_not_be_a_multiple_of_a_record(start):
    engine = start([replace(MODELS["chunked-local hybrid"][0], span=12), FULL])
    engine.run(PROMPT[:3], max_tokens=60)
    turn = PROMPT[:3] + Script(PROMPT[:3], 60).answer
    assert [engine.run([*turn[:end], 64, 64]) for end in (16, 32, 48)] == [16, 32, 48]
