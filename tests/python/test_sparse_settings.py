"""`ucm_sparse_config` as people write it, and the blocks that each preset then keeps."""

import itertools
import json

import pytest

from ucm._settings.config import read_config
from ucm._settings.sparse.presets import NEVER, PRESETS

BLOCK = 128
WINDOWS = {"init_window_sz": 1, "local_window_sz": 2}
DEFAULTS = {
    "Sketch": {"sparse_ratio": 0.25, "bits": 2, "summary": "sketch", "retrieval_stride": 1},
    "ESA": {
        **WINDOWS,
        "min_blocks": 4,
        "sparse_ratio": 0.3,
        "retrieval_stride": 5,
        "summary": "mean",
    },
    "GSA": {**WINDOWS, "min_tokens": 8400, "retrieval_stride": 3, "summary": "mean"},
    "GSAOnDevice": {
        "vllm_hash_attention_topk": 2048,
        "min_tokens": 2048,
        "local_window_sz": 4,
        "retrieval_stride": 1,
        "summary": "hash",
    },
    "KVStarMultiStep": {
        **WINDOWS,
        "sparse_ratio": 0.25,
        "retrieval_stride": 8,
        "votes": 8,
        "blk_repre_dim_prune_ratio": 0.25,
        "blk_repre_inner_token_merge": 2,
        "summary": "pruned",
    },
}


def preset(name, **options):
    return read_config({"ucm_sparse_config": {name: options}}).sparse.settings


@pytest.fixture
def from_file(tmp_path):
    def from_file(text):
        (tmp_path / "ucm.yaml").write_text(text)
        return read_config({"UCM_CONFIG_FILE": str(tmp_path / "ucm.yaml")}).sparse

    return from_file


@pytest.mark.parametrize("name", PRESETS)
def test_the_defaults_are_upstreams(name):
    settings = preset(name)
    assert {key: getattr(settings, key) for key in DEFAULTS[name]} == DEFAULTS[name]
    assert not settings.offload


@pytest.mark.parametrize(
    ("name", "prompt", "tokens", "budget"),
    [
        ("Sketch", 2000, 2047, None),
        ("Sketch", 2000, 2048, (1, 14, 1)),
        ("Sketch", 8192, 8193, (1, 63, 14)),
        ("ESA", 511, 5000, None),
        ("ESA", 513, 514, (1, 3, 1)),  # upstream keeps none
        ("ESA", 13 * BLOCK, 5000, (1, 11, 3)),
        ("ESA", 13 * BLOCK + 1, 5000, (1, 12, 3)),
        ("GSA", 8000, 8399, None),
        ("GSA", 8400, 8401, (1, 64, 32 - 3)),
        ("GSA", 8400, 130 * BLOCK, (1, 128, 39 - 3)),
        ("GSA", 8400, 1000 * BLOCK, (1, 998, 48 - 3)),
        ("GSAOnDevice", 2000, 2048, None),
        ("GSAOnDevice", 2000, 2049, (1, 13, 16 - 5)),
        ("KVStarMultiStep", 2 * BLOCK, 5000, None),
        ("KVStarMultiStep", 12 * BLOCK - 1, 5000, (1, 9, 2)),
        ("KVStarMultiStep", 12 * BLOCK, 5000, (1, 10, 3)),
    ],
)
def test_a_budget_follows_its_presets_formula(name, prompt, tokens, budget):
    assert preset(name).budget(prompt, tokens, BLOCK) == budget


@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("name", PRESETS)
def test_a_budget_spares_exact_tokens_and_the_block_being_written(name, offload):
    seen = 0
    for ratio, first, last in itertools.product([0.01, 0.5, 1], [0, 1], [1, 3]):
        windows = {"init_window_sz": first, "local_window_sz": last}
        settings = preset(name, sparse_ratio=ratio, min_tokens=90, offload=offload, **windows)
        for prompt in (1, 16, 89, 159, 160, 161):
            exact = settings.exact_tokens(prompt, 16)
            budgets = {n: settings.budget(prompt, n, 16) for n in range(1, prompt + 100)}
            assert exact >= prompt
            assert ratio < 1 or exact == NEVER
            if offload:  # it could never be dense again, nor choose among other blocks
                assert len({budgets[n] for n in budgets if n > prompt}) == 1
            for tokens, budget in budgets.items():
                if budget:
                    seen += 1
                    assert tokens > exact
                    assert 0 < budget.keep < budget.end - budget.first
                    assert budget.end * 16 < tokens
    assert seen


def test_any_preset_takes_anothers_summary():
    for name, owner in itertools.product(PRESETS, repeat=2):
        assert preset(name, summary=owner).summary == DEFAULTS[owner]["summary"]


def test_gsa_on_device_has_layers_for_any_model():
    sources = [preset("GSAOnDevice").source_layer(layer) for layer in range(6)]
    assert sources == [None, None, 2, 2, 4, 4]
    layers = {
        "vllm_hash_attention_rollback_layers": [2],
        "vllm_hash_attention_skip_layers": [True] * 5,
    }
    sources = [preset("GSAOnDevice", **layers).source_layer(layer) for layer in range(6)]
    assert sources == [0, 0, None, 3, 3, 5]


@pytest.mark.parametrize(
    "text",
    [
        "ucm_sparse_config: ESA",
        "ucm_sparse_config:\n  ESA:\n",
        "ucm_sparse_config:\n  esa: {}\n",
        "ucm_sparse_config:\n  ESA:\n    sparse_ratio: '0.3'\n    min_blocks:\n    offload: no\n",
    ],
)
def test_a_preset_is_read_however_it_is_written(from_file, text):
    assert from_file(text).settings.model_dump() == preset("ESA").model_dump()


def test_upstreams_other_keys_are_taken(from_file):
    chosen = from_file("ucm_sparse_config: {GSAOnDevice: {seq_len_threshhold: 9, hash_bits: 128}}")
    assert (chosen.settings.min_tokens, chosen.unneeded_keys) == (9, {"hash_bits"})


@pytest.mark.parametrize("nothing", [None, {}, ""])
def test_an_empty_setting_is_no_method(nothing):
    assert read_config({"ucm_sparse_config": nothing}).sparse is None


MISTAKES = [
    ({"ESA": {}, "GSA": {}}, "give one method"),
    ({"ESA": None, "sparse_ratio": 0.3}, "indented under its name"),
    ([{"ESA": {}}], "give one method"),
    (True, "give one method"),
    ({"sparse_ratio": 0.3}, "sparse_ratio must hold keys and values"),
    ({"ESA": [1]}, "ESA must hold keys and values"),
    ({"ESA": {"sparse_ration": 0.3}}, "sparse_ration.*sparse_ratio"),
    ({"Sketch": {"min_blocks": 4}}, "min_blocks"),
    ({"Sketch": {"sparse_ratio": 25}}, "sparse_ratio is 25: .*less than or equal to 1"),
    ({"Sketch": {"sparse_ratio": "25%"}}, "sparse_ratio is '25%'"),
    ({"Sketch": {"sparse_ratio": 0}}, "sparse_ratio is 0"),
    ({"Sketch": {"bits": 3}}, "bits is 3: it must be 2 or 4"),
    ({"Sketch": {"min_tokens": "8k"}}, "min_tokens is '8k'"),
    ({"Sketch": {"min_tokens": -1}}, "min_tokens is -1"),
    ({"Sketch": {"offload": "cpu"}}, "offload is 'cpu'"),
    ({"Sketch": {"summary": "quest"}}, "summary is 'quest'.*'sketch', 'mean'"),
    ({"ESA": {"retrieval_stride": 0}}, "retrieval_stride is 0"),
    ({"ESA": {"local_window_sz": 0}}, "local_window_sz is 0"),
    ({"ESA": {"init_window_sz": 1.5}}, "init_window_sz is 1.5"),
    ({"GSAOnDevice": {"sparse_ratio": 0.5, "vllm_hash_attention_topk": 512}}, "not both"),
    ({"GSAOnDevice": {"vllm_hash_attention_rollback_layers": "0-6"}}, "rollback_layers is '0-6'"),
    (
        {"GSAOnDevice": {"offload": True, "vllm_hash_attention_rollback_layers": [0]}},
        "every layer selects",
    ),
    ({"GSAOnDevice": {"offload": True, "gpu_concurrency_threshold": 4}}, "cannot be dense"),
]


@pytest.mark.parametrize(("given", "cause"), MISTAKES, ids=[cause for _, cause in MISTAKES])
def test_a_mistake_is_named_inline_and_in_a_file(given, cause, from_file):
    with pytest.raises(ValueError, match=cause):
        read_config({"ucm_sparse_config": given})
    with pytest.raises(ValueError, match=cause):
        from_file(f"ucm_sparse_config: {json.dumps(given)}")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("ucm_sparse_config:\nESA:\nsparse_ratio: 0.3\n", "lost its indentation"),
        ("ucm_sparse_config:\n  ESA:\n  sparse_ratio: 0.3\n", "indented under its name"),
        ("ucm_sparse_config:\n  ESA:\n    sparse_ratio:0.3\n", "ESA must hold keys and values"),
        ("ucm_sparse_config:\n  ESA:\n    sparse_ratio: .nan\n", "sparse_ratio is nan"),
        ("ucm_sparse_config:\n  ESA:\n    1: 2\n", "ucm_sparse_config's ESA"),
        ("ucm_sparse_config:\n  ESA:\n    min_blocks: 1" + "0" * 400, "min_blocks is 10"),
        ("ucm_sparse_config:\n  ESA:\n    local_window_sz: 1" + "0" * 400, "local_window_sz is 10"),
        ("sparse_config:\n  ESA:\n", "ucm_sparse_config"),
    ],
    ids=range(8),
)
def test_a_mistake_in_yaml_is_named(from_file, text, cause):
    with pytest.raises(ValueError, match=cause):
        from_file(text)
