"""Blend's and ReRoPE's settings as people write them."""

import json

import pytest

from ucm._settings.config import read_config


def chosen(method):
    return read_config({"ucm_sparse_config": method})


def blend(**options):
    return chosen({"Blend": options}).blend.settings


def test_blend_has_a_default_ratio_and_takes_upstreams_keys():
    assert (blend(separator=" # ").mark, blend(separator=" # ").recomputed_share) == (" # ", 0.15)
    assert blend(separator=7, ratio=0).mark == [7]
    upstreams = blend(chunk_end_token_id=0, compute_meta={"layer": {"ratio": 0.2}})
    assert (upstreams.mark, upstreams.recomputed_share, upstreams.check_layer) == (
        [0],
        0.2,
        "layer",
    )
    assert blend(separator="1", ratio=0.3, compute_meta={"layer": None}).recomputed_share == 0.3


def test_blend_goes_before_a_decoding_method_in_either_order(tmp_path):
    (tmp_path / "ucm.yaml").write_text(
        'ucm_sparse_config:\n  ESA:\n  blend:\n    separator: "\\n###\\n"\n    ratio:\n'
    )
    config = read_config({"UCM_CONFIG_FILE": str(tmp_path / "ucm.yaml")})
    assert (config.sparse.name, config.blend.settings.mark) == ("ESA", "\n###\n")


MISTAKES = [
    ("Blend", "give either the separator"),
    ({"Blend": {"separator": "#", "chunk_end_token_id": 1}}, "give either the separator"),
    ({"Blend": {"separator": ""}}, "separator is '': give text or a list of token ids"),
    ({"Blend": {"separator": [1, "2"]}}, "give text or a list of token ids"),
    ({"Blend": {"separator": [-1]}}, "give text or a list of token ids"),
    ({"Blend": {"separator": True}}, "separator is True"),
    ({"Blend": {"separator": "#" * 257}}, "from 1 to 256 long"),
    ({"Blend": {"separator": "\ud800"}}, "separator is"),
    ({"Blend": {"seperator": "#"}}, "seperator.*separator"),
    ({"Blend": {"separator": "#", "ratio": 15}}, "ratio is 15"),
    ({"Blend": {"separator": "#", "ratio": 0.1, "compute_meta": {"a": {"ratio": 1}}}}, "differs"),
    ({"Blend": {"separator": "#", "compute_meta": {"a": {}, "b": {}}}}, "at most 1 item"),
    ({"Blend": {"separator": "#", "compute_meta": {"a": {"rate": 1}}}}, "compute_meta"),
    ({"Blend": {"separator": "#"}, "ReRoPE": {}}, "give one method, or Blend and one for"),
    ({"Blend": {"separator": "#"}, "ESA": {}, "GSA": {}}, "give one method"),
    ({"ReRoPE": {"window": 0}}, "window is 0"),
    ({"ReRoPE": {"training_length": "32k"}}, "training_length is '32k'"),
    ({"ReRoPE": {"logn": True}}, "logn.*log_n"),
]


@pytest.mark.parametrize(("given", "cause"), MISTAKES, ids=range(len(MISTAKES)))
def test_a_mistake_is_named(given, cause, tmp_path):
    with pytest.raises(ValueError, match=cause):
        chosen(given)
    (tmp_path / "ucm.json").write_text(json.dumps({"ucm_sparse_config": given}))
    with pytest.raises(ValueError, match=cause):
        read_config({"UCM_CONFIG_FILE": str(tmp_path / "ucm.json")})


def test_upstreams_variables_switch_rerope_on_and_the_config_outranks_them(monkeypatch):
    monkeypatch.setenv("REROPE_WINDOW", " 1024")
    monkeypatch.setenv("TRAINING_LENGTH", "4096")
    monkeypatch.setenv("VLLM_USE_REROPE", "false")
    assert chosen(None).sparse is None
    monkeypatch.setenv("VLLM_USE_REROPE", "True")
    from_variables = {"window": 1024, "training_length": 4096, "log_n": True}
    assert read_config(None).sparse.settings.model_dump() == from_variables
    given = {"window": 7, "log_n": False}
    assert chosen({"ReRoPE": given}).sparse.settings.model_dump() == from_variables | given
    with pytest.raises(ValueError, match="VLLM_USE_REROPE counts as ReRoPE"):
        chosen("Sketch")


@pytest.mark.parametrize(
    ("variable", "value"),
    [("VLLM_USE_REROPE", "ture"), ("REROPE_WINDOW", "32k"), ("TRAINING_LENGTH", "9" * 5000)],
    ids=range(3),
)
def test_a_mistake_in_a_variable_is_named(monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    with pytest.raises(ValueError, match=f"{variable} is '{value[:4]}"):
        chosen("ReRoPE")
