"""A prefiller and a decoder that each have UCM beside vLLM's NixlConnector, in opposite orders."""

import json

from harness.server import free_port, has_gpu, ucm_flags
from tests.engine.offline import running
from tests.engine.support import assert_answer, assert_same, prompt_of, settings_of
from tests.engine.test_features import ask_with

PROMPT, STORED = prompt_of("nixl", 270), 256


def beside_nixl(model, workspace, role, *, ucm_first):
    settings = settings_of(workspace, cache_buffer_capacity_gb="64MiB")
    nixl = {"kv_connector": "NixlConnector", "kv_role": role}
    nixl["kv_buffer_device"] = "cuda" if has_gpu() else "cpu"
    connectors = [nixl, json.loads(ucm_flags(settings)[1])]
    return running(
        model,
        apart=True,
        disable_log_stats=False,
        kv_transfer_config={
            "kv_connector": "MultiConnector",
            "kv_role": "kv_both",
            "kv_connector_extra_config": {"connectors": connectors[:: -1 if ucm_first else 1]},
        },
        environment={
            "UCX_NET_DEVICES": "lo",
            "UCX_TLS": "tcp,self,cuda" if has_gpu() else "tcp,self",
            "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
            "VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port()),
        },
    )


def tokens_from_connectors(llm):
    name = "vllm:external_prefix_cache_hits"
    return sum(metric.value for metric in llm.get_metrics() if metric.name == name)


def test_ucm_hits_on_both_and_nixl_hands_off(model, workspace):
    with (
        beside_nixl(model, workspace, "kv_producer", ucm_first=False) as prefiller,
        beside_nixl(model, workspace, "kv_consumer", ucm_first=True) as decoder,
    ):
        cold = prefiller.complete(PROMPT)
        first, params = prefiller.run(ask_with, PROMPT, {"do_remote_decode": True}, 1)
        assert first.cached_tokens == STORED
        assert "ucm_hand_off" not in params

        answer, _ = decoder.run(ask_with, PROMPT, params, 4)
        assert_same(answer, cold)
        assert decoder.run(tokens_from_connectors) > STORED
        assert "loaded blocks in" not in decoder.log()

        decoder.reset_prefix_cache()
        assert_answer(decoder.complete(PROMPT), cold, STORED)
