"""`use_layerwise`. A layer lands only when it is waited for, so a read that is too early shows."""

import pytest
from vllm.config import CUDAGraphMode

from tests.scheduler.script import prompt_of
from tests.scheduler.wrappers import ASCEND

PROMPT = prompt_of("layerwise", 75)
LONGER = PROMPT + prompt_of("more", 40)
LAYERS = [f"model.layers.{number}.attn" for number in range(4)]
READS = [("read", name) for name in LAYERS]
LANDINGS = [("landed", number) for number in range(4)]
SCHEDULING = pytest.mark.parametrize(
    "scheduling",
    [{}, {"async_scheduling": True, "tensor_parallel_size": 2}, {"pipeline_parallel_size": 2}],
    ids=["plain", "asynchronous", "pipeline"],
)


@pytest.fixture
def warm(start):
    """Starts an engine that calls the hooks, and has PROMPT in Cache. With no disk to ask, every
    lookup ends within its step."""

    def start_warm(settings=None, pipeline="Cache", **options):
        engine = start(
            settings={"use_layerwise": True} if settings is None else settings,
            pipeline=pipeline,
            **options,
        )
        engine.graph_mode = CUDAGraphMode.NONE
        engine.run(PROMPT)
        engine.events.clear()
        return engine

    return start_warm


@pytest.mark.parametrize(
    "options",
    [
        {},
        {
            "settings": {},
            "connector": "UCMLayerWiseConnector",
            "module": "ucm.integration.vllm.ucm_connector",
        },
        {"multi": [None]},
    ],
)
def test_a_layer_computes_before_the_next_has_landed(warm, options):
    engine = warm(**options)
    assert engine.run(PROMPT) == 72
    assert list(engine.events) == [
        each for pair in zip(LANDINGS, READS, strict=True) for each in pair
    ]


@pytest.mark.parametrize("mode", [CUDAGraphMode.FULL, CUDAGraphMode.PIECEWISE])
def test_all_layers_land_before_a_graph_that_holds_attention(warm, mode):
    engine = warm()
    engine.graph_mode, engine.unhooked = mode, set(LAYERS)
    assert engine.run(PROMPT) == 72
    assert not engine.counts["loaded layers"]
    assert not engine.counts["failed loads"]


def test_a_layer_that_never_calls_its_hook_lands_before_the_pass(warm):
    engine = warm()
    engine.unhooked = {LAYERS[2]}
    engine.run(prompt_of("another", 20))
    engine.events.clear()
    assert engine.run(PROMPT) == 72
    assert list(engine.events)[:3] == [LANDINGS[2], LANDINGS[0], READS[0]]


def test_a_pass_that_skips_a_hook_after_all_is_computed_again(warm, ucm_log):
    engine = warm()
    engine.unhooked, engine.may_read_early = {LAYERS[2]}, True
    engine.run(LONGER, max_tokens=3)
    assert "skipped a layer's hook" in ucm_log.text
    engine.may_read_early = False
    assert engine.run(LONGER) == 112


def test_the_record_whose_last_token_is_computed_again_lands_before_the_pass(warm):
    engine = warm()
    assert engine.run(PROMPT[:72]) == 71
    assert engine.counts["loaded layers"] == 4


@SCHEDULING
@pytest.mark.parametrize("max_tokens", [1, 6])
def test_a_failed_layer_is_recomputed_and_spoils_no_cache(warm, scheduling, max_tokens):
    engine = warm(max_num_batched_tokens=128, **scheduling)
    assert engine.core.reset_prefix_cache()
    engine.failing_layer = 1
    engine.add(LONGER, max_tokens)
    engine.add([*LONGER, 1], max_tokens)  # in the same step, it must not share those blocks
    engine.step()
    engine.add([*LONGER, 2], max_tokens)
    engine.drain()
    assert engine.counts["failed loads"] >= 2
    engine.failing_layer = None
    assert engine.run(LONGER) == 112


@SCHEDULING
@pytest.mark.usefixtures("prompt_lookups")
def test_a_request_that_is_aborted_on_a_failed_layer_leaves_nothing_behind(warm, scheduling):
    engine = warm(**scheduling)
    assert engine.core.reset_prefix_cache()
    engine.failing_layer = 1
    name = engine.add(LONGER, max_tokens=9)
    engine.step()
    engine.abort(name)
    engine.failing_layer = None
    engine.add(LONGER)
    engine.drain()
    assert engine.counts["failed loads"]


@SCHEDULING
def test_what_was_computed_on_a_good_load_reaches_both_caches(warm, scheduling):
    engine = warm(**scheduling)
    assert engine.run(LONGER) == 72
    loaded = engine.counts["loaded blocks"]
    again = engine.add(LONGER)
    engine.drain()
    assert (engine.first_computed[again], engine.counts["loaded blocks"]) == (112, loaded)
    assert engine.run(LONGER) == 112


def test_no_pass_waits_for_a_disk(warm, start):
    warm(pipeline="Cache|Posix")
    engine = start(settings={"use_layerwise": True})
    engine.graph_mode = CUDAGraphMode.NONE
    engine.run([1])
    assert engine.run(PROMPT) == 72
    assert not engine.counts["loaded layers"]
    assert engine.run(PROMPT) == 72
    assert engine.counts["loaded layers"] == 4


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"model": "window"}, "windows"),
        ({"pipeline": "Posix"}, "no Cache"),
        ({"settings": {"use_layerwise": True, "transfer_path": "torch"}}, "torch path"),
        (ASCEND, "wrapper"),
    ],
)
def test_where_layers_cannot_load_alone_blocks_do_and_the_log_says_why(
    warm, ucm_log, options, cause
):
    engine = warm(**options)
    assert engine.run(PROMPT) == 72
    assert not engine.counts["loaded layers"]
    assert cause in ucm_log.text.partition("use_layerwise has no effect")[2].splitlines()[0]


@pytest.mark.parametrize("model", ["window hybrid", "state hybrid", "ring hybrid"])
def test_a_model_with_several_groups_warns_and_loads_whole_blocks(start, model, ucm_log):
    engine = start(model, settings={"use_layerwise": True})
    assert "use_layerwise has no effect" in ucm_log.text
    assert [engine.run(PROMPT), engine.run(PROMPT)] == [0, 72]
    assert not engine.counts["loaded layers"]
