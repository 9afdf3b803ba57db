"""Other kinds of model, and two ranks, on SGLang's real server."""

import json

from harness.models import make_model
from tests.engine.models import make_kind
from tests.sglang.support import PAGE, UCM_SERVE, assert_answer, eventually, prompt_of, serving

PAGES = 1000 // PAGE


def serve(workspace, model, *flags):
    config = workspace.root / "ucm.json"
    config.write_text(json.dumps(workspace.settings()))
    return serving([*UCM_SERVE, model, "--config", config, *flags], workspace)


def test_a_window_hybrid_hits_in_two_ranks_that_only_stage_pages(workspace):
    model = make_model(
        workspace.root / "model",
        model_type="mellum",
        head_dim=64,
        sliding_window=128,
        layer_types=["sliding_attention", "full_attention"] * 2,
        mlp_layer_types=["dense"] * 4,
    )
    with serve(
        workspace, model, "--tp-size", 2, "--hicache-host-memory-mode", "buffer_only"
    ) as server:
        cold = server.ask(prompt_of(1))
        assert_answer(server.ask_anew(prompt_of(1)), cold, PAGES * PAGE)
        eventually(lambda: len(workspace.records()) >= 2 * (PAGES + 128 // PAGE))


def test_latent_kv_is_stored_once_for_two_ranks(workspace):
    yarn = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 1024}
    model = make_kind(workspace.root / "model", "latent", rope_scaling=yarn, moe_layer_freq=1)
    with serve(workspace, model, "--tp-size", 2) as server:
        cold = server.ask(prompt_of(1))
        assert_answer(server.ask_anew(prompt_of(1)), cold, PAGES * PAGE)
        eventually(lambda: len(workspace.records()) == PAGES)
