"""A restart hit for each kind of KV cache, on the vLLM that `make test-vllm` has installed."""

import re

import pytest
import vllm

from tests.engine.models import make_kind, make_vision_model
from tests.engine.offline import running
from tests.engine.support import VLLM_VERSION, assert_answer, assert_differs, prompt_of
from tests.engine.test_kinds import KINDS
from tests.engine.test_requests import BEFORE_IMAGE, WITH_IMAGE, named, with_image
from tests.packages import ROOT
from ucm._vllm_versions import TESTED_VERSIONS

PROMPT = prompt_of("versions", 390)
GPU_RUNNER = "vllm.v1.worker.gpu.model_runner"


class Describing:
    """Mixed into vLLM's worker."""

    def describe(self):
        modules = [each.__module__ for each in type(self.model_runner).__mro__]
        return vllm.__version__, modules, self.cache_config.block_size

    def train(self):
        self.get_model().model.layers[1].input_layernorm.weight.data.neg_()


def train(llm):
    llm.collective_rpc("train")


def describe(llm):
    return llm.collective_rpc("describe")[0]


@pytest.mark.parametrize("kind", ["full attention", *KINDS])
def test_a_prompt_hits_on_disk_after_a_restart(kind, model, workspace, tmp_path):
    arguments = {"worker_extension_cls": f"{__name__}.Describing"}
    if kind in KINDS:
        model, arguments = make_kind(tmp_path, kind), arguments | KINDS[kind].arguments
        if KINDS[kind].has_states:  # on some CPUs, 0.31's kernels for them have no float32
            arguments["dtype"] = "bfloat16"
    with running(model, workspace, **arguments) as engine:
        cold = engine.complete(PROMPT)
        assert cold.cached_tokens == 0
    with running(model, workspace, **arguments) as engine:
        version, runner_modules, block_tokens = engine.run(describe)
        assert_answer(engine.complete(PROMPT), cold, len(PROMPT) // block_tokens * block_tokens)
        assert re.search(r"loaded blocks in .*Posix [1-9]", engine.log())
        assert "by the native path" in engine.log()
    assert version.partition("+")[0] == VLLM_VERSION
    # A CPU build has no Triton, and falls back on the older runner.
    assert GPU_RUNNER in runner_modules or vllm.platforms.vllm_version_matches_substr("cpu")


def test_ci_and_the_image_have_the_ends_of_the_supported_range():
    oldest, newest = (f"{TESTED_VERSIONS[end]}." for end in (0, -1))
    pinned = {file.stem.rstrip("0123456789") for file in ROOT.glob("requirements/vllm/*.txt")}
    assert pinned == {oldest, newest}
    assert f"vllm-openai:v{newest}" in (ROOT / "deploy/Dockerfile").read_text()


def test_an_image_hits_by_its_contents_after_a_restart(workspace, tmp_path):
    model = make_vision_model(tmp_path)
    with running(model, workspace) as engine:
        cold = engine.complete(with_image("red"))
        engine.complete(named("red", "photo"))
    with running(model, workspace) as engine:
        assert_answer(engine.complete(with_image("red")), cold, WITH_IMAGE)
        assert engine.complete(named("blue", "photo")).cached_tokens == BEFORE_IMAGE


def test_new_weights_are_noticed_and_other_calls_keep_the_cache(model, workspace):
    arguments = {"worker_extension_cls": f"{__name__}.Describing", "apart": True}
    with running(model, workspace, **arguments) as engine:
        engine.complete(PROMPT)
        engine.run(describe)
        old = engine.complete(PROMPT)
        assert old.cached_tokens == 384
        engine.run(train)
        answer = engine.complete(PROMPT)
        assert answer.cached_tokens == 0
        assert_differs(answer, old)
