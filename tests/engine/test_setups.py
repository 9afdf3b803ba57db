"""Other ways to start vLLM with UCM, each across a real restart; and ways that must not start."""

import glob
import json
import os
import subprocess
import sys

import pytest

from harness.server import Lookup, StartError, has_gpu, quick_flags, ucm_flags
from tests.engine.support import (
    EAGER,
    assert_same,
    complete,
    eventually,
    prompt_of,
    serving,
    wait_for_records,
)

# Upstream's deployment guide, as it reaches users: with its indentation lost.
GUIDE_YAML = """\
ucm_connectors:
- ucm_connector_name: "UcmNfsStore"
ucm_connector_config:
storage_backends: "{directory}"
use_direct: false
load_only_first_rank: false
"""
GUIDE_FLAGS = [
    *("--max-model-len", "2000", "--tensor-parallel-size", "2"),
    *("--gpu_memory_utilization", "0.3" if has_gpu() else "0.87", "--block_size", "128"),
    *("--trust-remote-code", "--enforce-eager", "--no-enable-prefix-caching"),
]
EXACT = ["--dtype", "float32"]
PROMPT = prompt_of("setups", 400)


def test_upstreams_guide_runs_at_tensor_parallel_2(model, cold, workspace):
    config = workspace.root / "ucm_config_example.yaml"
    config.write_text(GUIDE_YAML.format(directory=workspace.disk))
    flags = [*GUIDE_FLAGS, *EXACT, *ucm_flags({"UCM_CONFIG_FILE": str(config)})]
    other = prompt_of("half gone", 200)
    with serving(model, flags, workspace) as server:
        complete(server, other)
        wait_for_records(workspace, 2)
        one_ranks_record = workspace.records()[0]
        assert_same(complete(server, PROMPT), cold(PROMPT))
        assert server.last_lookup() == Lookup(3, 0, 0)
        wait_for_records(workspace, 8)

    one_ranks_record.unlink()
    with serving(model, flags, workspace, forks=True) as server:
        for tier in ("NFS", "Cache"):
            assert_same(complete(server, PROMPT), cold(PROMPT))
            assert server.last_lookup() == Lookup(3, 0, 3)
            assert server.last_load() == {tier: 3}
        assert_same(complete(server, other), cold(other))
        assert server.last_lookup() == Lookup(1, 0, 0)
        eventually(one_ranks_record.exists)


def test_no_settings_with_a_compiled_model_and_an_odd_block_size(model, cold, workspace):
    flags = [flag for flag in quick_flags() if flag != "--enforce-eager"]
    flags += ["--block-size", "96", *ucm_flags()]
    places = {"XDG_CACHE_HOME": str(workspace.root)}
    with serving(model, flags, workspace, **places) as server:
        assert_same(complete(server, PROMPT), cold(PROMPT))
        eventually(lambda: len(glob.glob("ucm/ucm-v1/*/" + "?" * 32, root_dir=workspace.root)) == 4)
        assert "enforce_eager=False" in server.log()
    with serving(model, flags, workspace, forks=True, **places) as server:
        assert_same(complete(server, PROMPT), cold(PROMPT))
        assert server.last_load() == {"Posix": 4}


OFFLINE_PROGRAM = """
import json, sys
from vllm import LLM, SamplingParams
model, connector, prompt = map(json.loads, sys.argv[1:])
ngram = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 3}
llm = LLM(model, kv_transfer_config=connector, dtype="float32", enforce_eager=True, block_size=32,
          distributed_executor_backend="uni", gpu_memory_utilization=0.2, speculative_config=ngram)
turns = []
for max_tokens in (1, 60, 4):
    sampling = SamplingParams(max_tokens=max_tokens, temperature=0, ignore_eos=True)
    (output,) = llm.generate({"prompt_token_ids": prompt}, sampling)
    prompt = prompt + list(output.outputs[0].token_ids)
    turns.append([output.num_cached_tokens, llm.reset_prefix_cache()])
print("RESULT", json.dumps([turns, prompt]))
"""


def test_an_engine_in_the_callers_process_holds_no_blocks_between_calls(model, cold, workspace):
    connector = json.loads(ucm_flags(workspace.settings(cache_buffer_capacity_gb="64MiB"))[1])
    arguments = map(json.dumps, (str(model), connector, PROMPT))
    environment = {**os.environ, **EAGER, "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    output = subprocess.check_output(
        [sys.executable, "-c", OFFLINE_PROGRAM, *arguments], env=environment, text=True
    )
    turns, tokens = json.loads(output.partition("RESULT")[2].splitlines()[0])
    assert turns == [[0, True], [384, True], [448, True]]
    assert tokens == PROMPT + cold(PROMPT, max_tokens=65).tokens
    assert not list(workspace.pools.iterdir())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"UCM_CONFIG_FILE": "/no/such.yaml"}, "cannot read UCM_CONFIG_FILE /no/such.yaml"),
        ({"ucm_connector_config": {"storage_backends": "/proc/kv"}}, "cannot write to /proc/kv"),
    ],
    ids=["missing file", "unwritable directory"],
)
def test_bad_settings_stop_start_up_with_one_message(model, workspace, settings, message):
    connector = json.loads(ucm_flags(settings)[1])
    connector["kv_connector_module_path"] = "ucm.integration.vllm.ucm_connector"
    flags = [*quick_flags(), "--kv-transfer-config", json.dumps(connector)]
    with pytest.raises(StartError), serving(model, flags, workspace):
        pass
    log = (workspace.root / "vllm.log").read_text()
    assert log.count("UCM cannot start") == 1
    assert f"UCM cannot start: {message}" in log
