"""Each kind of KV cache that vLLM's CPU build runs, across a restart."""

from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import pytest
import torch

from harness.damage import flip
from harness.workspace import temporary_workspace
from tests.engine.models import LATENT_ARGUMENTS, make_kind
from tests.engine.offline import EngineError, generate, running
from tests.engine.support import assert_answer, assert_differs, assert_same, eventually, prompt_of


@dataclass
class Kind:
    groups: int
    block_tokens: int = 32
    has_states: bool = False
    arguments: dict = field(default_factory=dict)

    def whole_blocks(self, tokens):
        return tokens - tokens % self.block_tokens


# In steps this short, vLLM reuses blocks that left the window while the prompt is still computed.
CHUNKED = {"max_num_batched_tokens": 200}
KINDS = {
    "latent": Kind(1, 16, arguments=LATENT_ARGUMENTS),
    "window": Kind(1, arguments=CHUNKED),
    "window hybrid": Kind(2, arguments={**CHUNKED, "apart": True}),
    "chunked local": Kind(
        4,
        arguments={
            **CHUNKED,
            "environment": {"VLLM_ALLOW_CHUNKED_LOCAL_ATTN_WITH_HYBRID_KV_CACHE": "1"},
        },
    ),
    # Left to itself, vLLM keeps float32 states on some CPUs, and their blocks are then longer.
    "gated delta": Kind(
        4, 160, True, {"dtype": "bfloat16", "mamba_ssm_cache_dtype": "bfloat16", "apart": True}
    ),
    # vLLM's CPU kernel for Mamba fails in a step that is longer than a block.
    "mamba hybrid": Kind(2, 96, True, {"max_num_batched_tokens": 96}),
    "mamba": Kind(1, 32, True, {"max_num_batched_tokens": 32, "enable_prefix_caching": True}),
}

LONG = prompt_of("long", 700)
PROMPTS = {
    "long": LONG,
    "extended": LONG + prompt_of("more", 200),
    "forked": LONG[:400] + prompt_of("another ending", 50),
    "forked again": LONG[:400] + prompt_of("a third ending", 50),
    "whole blocks": prompt_of("whole", 480),
    "damaged": prompt_of("damaged", 340),
}
CHAT, REPLY_TOKENS = prompt_of("chat", 330), 60


def answers_with_a_group_spoilt(llm, prompt):
    """For each group, the answer if its blocks are zeroed once the prompt is computed."""
    scheduler = llm.llm_engine.engine_core.engine_core.scheduler
    layers = llm.llm_engine.vllm_config.compilation_config.static_forward_context
    step = llm.llm_engine.step

    def answer(number, group):
        def step_and_spoil():
            outputs = step()
            for request in scheduler.running:
                if request.num_output_tokens == 1:
                    blocks = scheduler.kv_cache_manager.get_block_ids(request.request_id)[number]
                    for name in group.layer_names:
                        cache = layers[name].kv_cache
                        for tensor in [cache] if torch.is_tensor(cache) else cache:
                            tensor[blocks] = 0
            return outputs

        assert llm.reset_prefix_cache()
        with mock.patch.object(llm.llm_engine, "step", step_and_spoil), torch.inference_mode():
            return generate(llm, prompt)

    return [answer(*each) for each in enumerate(scheduler.kv_cache_config.kv_cache_groups)]


@dataclass
class Case:
    kind: Kind
    model: Path
    cold: dict
    spoilt: list
    next_turn: list


@pytest.fixture(scope="module", params=KINDS)
def case(request, tmp_path_factory):
    kind = KINDS[request.param]
    model = make_kind(tmp_path_factory.mktemp("model"), request.param)
    with running(model, **{**kind.arguments, "apart": False}) as plain:
        turn = CHAT + plain.complete(CHAT, REPLY_TOKENS).tokens + prompt_of("question", 40)
        cold = {name: plain.complete(prompt) for name, prompt in (PROMPTS | {"turn": turn}).items()}
        return Case(kind, model, cold, plain.run(answers_with_a_group_spoilt, LONG), turn)


@pytest.fixture(scope="module")
def store(case):
    with temporary_workspace() as workspace:
        with running(case.model, workspace, **case.kind.arguments) as engine:
            for name in ("long", "whole blocks"):
                assert_answer(engine.complete(PROMPTS[name]), case.cold[name], 0)
            engine.complete(CHAT, REPLY_TOKENS)
        yield workspace


@pytest.fixture(scope="module")
def engine(case, store):
    """It has no Cache, so that every load reads the files."""
    settings = store.settings(store_pipeline="Posix")
    with running(case.model, store, settings=settings, **case.kind.arguments) as engine:
        yield engine


def test_spoilt_kv_in_any_group_would_show_in_the_answer(case):
    assert len(case.spoilt) == case.kind.groups
    for answer in case.spoilt:
        assert_differs(answer, case.cold["long"])


def test_a_prompt_and_its_extension_hit_after_a_restart(case, engine):
    assert_answer(engine.complete(LONG), case.cold["long"], case.kind.whole_blocks(700))
    assert_answer(
        engine.complete(PROMPTS["extended"]), case.cold["extended"], case.kind.whole_blocks(700)
    )


def test_a_shared_prefix_hits_once_a_request_has_forked_there(case, engine):
    engine.complete(LONG)
    cached = 0 if case.kind.has_states else 384
    assert_answer(engine.complete(PROMPTS["forked"]), case.cold["forked"], cached)
    again = engine.complete(PROMPTS["forked again"])
    assert_answer(again, case.cold["forked again"], case.kind.whole_blocks(400))


def test_a_prompt_of_whole_blocks_leaves_something_to_compute(case, engine):
    cached = 480 - (case.kind.block_tokens if case.kind.has_states else 1)
    assert_answer(engine.complete(PROMPTS["whole blocks"]), case.cold["whole blocks"], cached)


def test_the_next_turn_of_a_chat_hits(case, engine):
    # Before 0.35, vLLM keeps no state for an answer's blocks.
    reach = len(CHAT) + (0 if case.kind.has_states else REPLY_TOKENS - 1)
    assert_answer(engine.complete(case.next_turn), case.cold["turn"], case.kind.whole_blocks(reach))


def test_each_record_that_is_deleted_or_damaged_costs_a_recompute_and_is_stored_again(
    case, engine, store
):
    prompt, cold = PROMPTS["damaged"], case.cold["damaged"]
    stored = case.kind.whole_blocks(len(prompt))
    others = set(store.records())
    engine.complete(prompt)
    eventually(lambda: engine.complete(prompt).cached_tokens == stored)
    needed = set()
    for record in set(store.records()) - others:
        sound = record.read_bytes()
        for fault in (Path.unlink, flip):
            fault(record)
            answer = engine.complete(prompt)
            assert_same(answer, cold)
            if answer.cached_tokens < stored:
                needed.add((record, fault))
                eventually(lambda: engine.complete(prompt).cached_tokens == stored)
            record.write_bytes(sound)
    assert len(needed) >= 2 * case.kind.groups


def test_states_are_refused_when_vllm_keeps_none(workspace, tmp_path):
    model = make_kind(tmp_path, "gated delta")
    with (
        pytest.raises(
            EngineError, match=r"UCM cannot start: .*gated-delta.*--enable-prefix-caching"
        ),
        running(model, workspace, dtype="bfloat16", enable_prefix_caching=False),
    ):
        pass


def test_states_that_are_arranged_differently_miss(workspace, tmp_path):
    model, arguments = make_kind(tmp_path, "mamba"), KINDS["mamba"].arguments
    answers = []
    for layout in ("SD", "DS"):
        environment = {"VLLM_SSM_CONV_STATE_LAYOUT": layout}
        with running(model, workspace, environment=environment, **arguments) as engine:
            answers.append(engine.complete(CHAT))
    assert_answer(answers[1], answers[0], 0)


def test_states_hit_with_the_block_size_that_vllm_chooses(workspace, tmp_path):
    model = make_kind(tmp_path, "gated delta")
    arguments = {**KINDS["gated delta"].arguments, "block_size": None}
    with running(model, workspace, **arguments) as engine:
        cold = engine.complete(LONG)
        assert_answer(engine.complete(LONG), cold, 512)
