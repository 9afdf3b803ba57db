"""Models with groups that vLLM keeps out of its own prefix cache, by their real cache specs."""

import pytest

from tests.scheduler.models import HAS_DETACHED_CHECKPOINTS
from tests.scheduler.newest_models import MODELS, PackedEngine
from tests.scheduler.script import prompt_of
from tests.scheduler.test_own_cache import compare
from tests.scheduler.test_random_workloads import assert_eventful, work

pytestmark = [
    pytest.mark.skipif(not HAS_DETACHED_CHECKPOINTS, reason="the layer classes are those of 0.36"),
    pytest.mark.parametrize("model", MODELS),
]
PROMPT = prompt_of("newest", 80)


@pytest.fixture
def engine_class():
    return PackedEngine


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_restart_hits_whole_blocks_and_vllm_rebuilds_the_rest(start, model, ranks):
    engine = start(model, tensor_parallel_size=ranks)
    assert engine.ucm._geometry.unstored
    assert engine.run(PROMPT) == 0
    engine = start(model, tensor_parallel_size=ranks)
    replayed = 8 * (model == "DeepSeek-V4.1")
    assert engine.run(PROMPT, max_tokens=20) == 64 - replayed
    engine.load_failures = 1
    assert engine.run(PROMPT, max_tokens=20) == 0


def test_they_hit_as_far_as_vllm_would(model):
    compare(model, "plain", 0, PackedEngine)


def test_the_invariants_hold_for_them(model):
    assert_eventful(work(model, 0, engine_class=PackedEngine, async_scheduling=True))
