"""A restart hit for each kind of KV cache, on the vLLM that `make test-vllm` has installed."""

import re

import pytest
import vllm

from tests.engine.models import make_kind
from tests.engine.offline import running
from tests.engine.support import VLLM_VERSION, assert_answer, prompt_of
from tests.engine.test_kinds import KINDS
from tests.packages import ROOT
from ucm._vllm_versions import TESTED_VERSIONS

PROMPT = prompt_of("versions", 390)
GPU_RUNNER = "vllm.v1.worker.gpu.model_runner"


class Describing:
    """Mixed into vLLM's worker."""

    def describe(self):
        modules = [each.__module__ for each in type(self.model_runner).__mro__]
        return vllm.__version__, modules, self.cache_config.block_size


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
