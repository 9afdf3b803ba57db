"""Configs as upstream's manual has them."""

import pytest

from ucm._core import Store
from ucm._metrics.listing import read_listing
from ucm._settings.config import read_config


def config(store=(), **top):
    entry = {"ucm_connector_name": "UcmPipelineStore", "ucm_connector_config": dict(store)}
    return read_config({"ucm_connectors": [entry], **top})


def tiers_of(read, workspace):
    here = workspace.store_config(cache_buffer_capacity_gb="2MiB")
    store = Store(
        [*read.store, *((key, str(here[key])) for key in here.keys() - {"store_pipeline"})]
    )
    store.close()
    return "|".join(store.tiers)


def test_keys_that_mean_nothing_here_are_listed_and_reach_no_tier():
    store = {
        "store_health": {"enabled": True, "failure_threshold": 2, "passive_window_s": 30},
        "use_gdr": False,
        "gpu_kv_buffer_addrs": [1, 2],
        "posix_gc_precise_mode": True,
        "share_buffer_capacity_gb": 64,
        "yuanrong_port": 18483,
    }
    top = {"wa_dump_block_wise": True, "use_request_async_load": False}
    read = config(store, **top, use_lite=False, enable_record_traces=False)
    assert read.store == [("store_pipeline", "Cache|Posix")]
    assert (read.unneeded, read.warnings) == (sorted(store | top), [])


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"store_health": {"enable": True}}, "'enable' in store_health: .* is 'enabled'"),
        ({"store_health": True}, "store_health is True: give keys and values"),
        ({"posix_gc_precise": True}, "nearest known one is 'posix_gc_precise_mode'"),
        ({"store_pipeline": "YuanRong|Posix", "yuanrong_prot": 1}, "is 'yuanrong_port'"),
        ({"use_lite": "maybe"}, "use_lite is 'maybe': give true or false"),
        ({"persist_token_threshold": -1}, "persist_token_threshold is -1"),
    ],
)
def test_a_mistake_in_one_of_upstreams_keys_is_refused(given, words):
    with pytest.raises(ValueError, match=words):
        read_config(given)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("Cache|Compress|Posix", "Cache|Posix"),
        ("cache | fake", "Cache|Empty"),
        ("Fake", "Empty"),
        ("YuanRong|Posix", "Cache|Posix"),
    ],
)
def test_a_pipeline_that_runs_another_way_says_so(theirs, ours, workspace):
    read = config({"store_pipeline": theirs, "data_type": 0, "yuanrong_host": "a"})
    assert tiers_of(read, workspace) == ours
    assert read.unneeded == ["data_type", "yuanrong_host"]
    (warning,) = read.warnings
    assert f"runs as {ours}: " in warning


@pytest.mark.parametrize("name", ["YuanRong", "Dram", "ASU", "Delegator"])
def test_a_pipeline_that_ucm_lacks_is_refused_before_its_keys(name):
    given = {"store_pipeline": name, "node_ids": [1]}
    for read in (config, read_config):
        with pytest.raises(ValueError, match=rf"store_pipeline is {name}, .* give Cache\|Mooncake"):
            read(given)


def test_a_tier_of_ones_own_may_have_a_name_and_keys_of_upstreams():
    given = {"store_pipeline": "YuanRong|Posix", "tier_directory": "/lib", "yuanrong_host": "a"}
    read = config(given)
    assert (dict(read.store), read.unneeded, read.warnings) == (given, [], [])


@pytest.mark.parametrize(
    ("key", "tiers", "traces"),
    [
        ("use_lite", "Empty", True),
        ("use_inference_duration_monitor", "Empty", False),
        ("enable_record_traces", "Cache|Posix", True),
    ],
)
def test_a_diagnostic_mode_keeps_kv_and_traces_as_upstreams_does(key, tiers, traces, workspace):
    read = config({"store_pipeline": "Cache|Posix"}, **{key: True})
    assert (tiers_of(read, workspace), read.options.enable_record_traces) == (tiers, traces)
    assert [each.partition(":")[0] for each in read.warnings] == [f"{key} is on"] * (
        tiers == "Empty"
    )


@pytest.mark.parametrize(("value", "tiers"), [(True, "Posix"), ("false", "Cache|Posix")])
def test_loads_can_be_made_to_read_the_lower_tier(value, tiers, workspace):
    assert tiers_of(config({"cache_load_backend_only": value}), workspace) == tiers


def test_metrics_listed_inline_outrank_their_file():
    listed = {"vllm_connector_prefix": "kv:", "counter": [{"name": "my_events"}]}
    options = config(metrics_config=listed, metrics_config_path="/absent.yaml").options
    listing = read_listing(options.metrics_config_path)
    assert listing.prefix == "kv:"
    assert "my_events" in listing.metrics
