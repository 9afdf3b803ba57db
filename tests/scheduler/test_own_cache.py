"""After a restart, a prefix that requests shared hits as far as in a vLLM that never stopped and
has room for everything. UCM_TEST_SEEDS sets the number of seeds."""

import itertools
import os
import random
from typing import NamedTuple

import pytest

from harness.workspace import temporary_workspace
from tests.scheduler import extras
from tests.scheduler.engine import NO_EXTRAS, Engine, Extras
from tests.scheduler.models import MODELS
from tests.scheduler.script import Script, prompt_of

SEEDS = range(int(os.environ.get("UCM_TEST_SEEDS", 1)))
FAMILIES = 5
# Every request is under the threshold, so only vLLM's own cache is at work.
VLLM_ALONE = {"settings": {"persist_token_threshold": 10**6}, "blocks": 4000}
SETUPS = {
    "asynchronous": {"async_scheduling": True},
    "drafter": {"drafter": 2},
    "n-gram drafter": {"drafter": 3, "drafter_has_kv": False},
    "pipeline": {"pipeline_parallel_size": 2},
    "context parallel": {"tensor_parallel_size": 4, "decode_context_parallel_size": 2},
}
KINDS = {
    "plain": lambda *_: NO_EXTRAS,
    "salted": lambda _, seed, __: extras.salt(seed % 2),
    "adapter": lambda root, seed, _: extras.adapter(root, seed % 2),
    "image": lambda _, seed, __: extras.image(seed, 2, 5),
    "image with a UUID": lambda _, seed, __: extras.image(seed, 2, 5, f"photo-{seed}"),
    "embeddings": lambda _, __, prompt: extras.embeddings(prompt),
}
_unique_tokens = itertools.count(1000)


class Ask(NamedTuple):
    prompt: list
    max_tokens: int
    extras: Extras
    sampling: dict


def family(chance, root, kind):
    """Requests with a common start: some for before the restart, and some for after it."""
    seed = chance.randrange(1000)

    def ask(stem, tail, max_tokens=1, **sampling):
        prompt = stem + [next(_unique_tokens) for _ in range(tail)]
        return Ask(prompt, max_tokens, KINDS[kind](root, seed, prompt), sampling)

    first = ask([], chance.randrange(12, 80), chance.choice([1, 9, 30]))
    whole = first.prompt
    if kind != "embeddings":  # a later prompt has none for an answer's tokens
        whole = whole + Script(first.prompt, first.max_tokens, first.extras.marks).answer
    stems = [whole[: chance.randrange(8, len(whole))] for _ in range(2)]
    before = [first]
    for stem in stems:
        scores_its_prompt = {"prompt_logprobs": 1} if chance.random() < 0.2 else {}
        before.append(ask(stem, chance.choice([0, 1, 5, 25]), 3, **scores_its_prompt))
    after = [ask(stem, chance.choice([1, 20])) for stem in (*stems, first.prompt, whole)]
    return before, [*after, *(each._replace(sampling={}) for each in before)]


def hits(engine, asks, *, together=False, forgets=False):
    names = []
    for ask in asks:
        if forgets and not (together and names):
            assert engine.core.reset_prefix_cache()
        names.append(engine.add(ask.prompt, ask.max_tokens, extras=ask.extras, **ask.sampling))
        if not together:
            engine.drain()
    engine.drain()
    return [engine.first_computed[name] for name in names]


def compare(model, kind, seed, engine_class=Engine, **setup):
    chance = random.Random(f"{model}{kind}{seed}{setup}")
    setup |= {"enable_lora": kind == "adapter", "enable_prompt_embeds": kind == "embeddings"}
    has_states = any(layer.kind == "state" for layer in engine_class.models[model])
    with temporary_workspace() as workspace:
        families = [family(chance, workspace.root, kind) for _ in range(FAMILIES)]
        together = [chance.random() < 0.3 for _ in families]

        def live(*, before, after, forgets, **options):
            engine = engine_class(workspace, model, **setup, **options)
            try:
                for (asks, _), at_once in zip(families, together, strict=True) if before else ():
                    hits(engine, asks, together=at_once, forgets=forgets())
                asks = [ask for _, later in families for ask in later] if after else []
                return hits(engine, asks, forgets=forgets())
            finally:
                engine.stop()

        theirs = live(before=True, after=True, forgets=bool, **VLLM_ALONE)
        own_cache = {"enable_prefix_caching": has_states or chance.random() < 0.7}
        live(before=True, after=False, forgets=lambda: chance.random() < 0.5, **own_cache)
        ours = live(before=False, after=True, forgets=lambda: True, pipeline="Posix")
    assert sum(theirs) > 0
    if has_states and "decode_context_parallel_size" in setup:
        theirs = [
            hit - hit % (2 * engine_class.block) for hit in theirs
        ]  # vLLM matches parts of blocks there
    pairs = enumerate(zip(ours, theirs, strict=True))
    assert {number: (hit, own) for number, (hit, own) in pairs if hit < own} == {}


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("model", MODELS)
def test_each_kind_of_model_hits_as_far_as_vllm_would(model, seed):
    compare(model, "plain", seed)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", list(KINDS)[1:])
@pytest.mark.parametrize("model", ["full", "state hybrid"])
def test_each_kind_of_request_hits_as_far_as_vllm_would(model, kind, seed):
    compare(model, kind, seed)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.parametrize("model", ["latent", "checkpointed state hybrid"])
def test_each_setup_hits_as_far_as_vllm_would(model, setup, seed):
    compare(model, "plain", seed, **SETUPS[setup])


@pytest.mark.parametrize("setup", ["plain", "asynchronous"])
@pytest.mark.parametrize("model", ["full", "window hybrid"])
def test_a_streaming_session_hits_and_is_hit(start, model, setup):
    """Each turn takes back the last token of the answer before it."""
    first, second = prompt_of("first turn", 39), prompt_of("second turn", 20)
    start(model).run(first)
    engine = start(model, **SETUPS.get(setup, {}))
    name = engine.add(first, 9, extras=Extras({"resumable": True}, {}))
    engine.step_until(lambda: name not in engine.live)
    assert engine.first_computed[name] == 36
    engine.continue_session(name, second, 3)
    engine.step_until(lambda: name not in engine.live)
    session = engine.scripts[name].prompt
    engine.core.abort_requests([name])
    engine.drain()
    assert start(model).run([*session, 1000]) == 64
