import itertools
import json
import os
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from ucm._core import Store
from ucm._settings.config import Options, read_config
from ucm._settings.store import without_cache
from ucm.utils import Config

ROOT = Path(__file__).parents[2]
CLEAN = """\
ucm_connectors:
  - ucm_connector_name: "UcmNfsStore"
    ucm_connector_config:
      storage_backends: "/mnt/test"
      use_direct: false

load_only_first_rank: false
"""
FLAT = re.sub(r"(?m)^ +", "", CLEAN)
SETTINGS = [
    ("store_pipeline", "Cache|NFS"),
    ("storage_backends", "/mnt/test"),
    ("io_direct", "False"),
]


@pytest.fixture
def from_file(tmp_path):
    def from_file(content):
        file = tmp_path / "ucm.yaml"
        file.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_config({"UCM_CONFIG_FILE": str(file)})

    return from_file


def inline(**store):
    return {
        "ucm_connectors": [
            {"ucm_connector_name": "UcmPipelineStore", "ucm_connector_config": store}
        ]
    }


def test_no_settings_mean_cache_and_posix():
    config = read_config(None)
    assert config.store == [("store_pipeline", "Cache|Posix")]
    assert config.options == Options()


AS_JSON = yaml.safe_load(CLEAN)
SAVED_FORMS = {
    "clean": CLEAN,
    "windows": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "big-endian utf-16": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "old mac": CLEAN.replace("\n", "\r"),
    "json": json.dumps(AS_JSON),
    "json with tabs": json.dumps(AS_JSON, indent="\t"),
    "windows json": json.dumps(AS_JSON, indent="\t").replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16 json": json.dumps(AS_JSON, indent="\t").encode("utf-16"),
    "padded values": CLEAN.replace(': "', ': " ').replace('"\n', ' "\n'),
    "without indentation": FLAT,
    "one key at the top": CLEAN.replace("      use_direct", "use_direct"),
    "one key in the entry": CLEAN.replace("      use_direct", "    use_direct"),
    "one key twice": CLEAN + "storage_backends: /mnt/test\n",
    "a list of one path": CLEAN.replace('"/mnt/test"', "\n        - /mnt/test"),
}


@pytest.mark.parametrize("content", SAVED_FORMS.values(), ids=SAVED_FORMS)
def test_upstreams_example_is_read_as_it_is_saved(from_file, content):
    config = from_file(content)
    assert (config.store, config.unneeded, config.warnings) == (
        SETTINGS,
        ["load_only_first_rank"],
        [],
    )


def test_the_stores_keys_may_stand_at_the_top_level(from_file):
    store = {"store_pipeline": "Cache|Flat", "flat_path": "/kv", "timeout_ms": 5, "block_size": 16}
    nested = read_config(inline(**store))
    for flat in (read_config(store), from_file(yaml.safe_dump(store))):
        assert dict(flat.store) == dict(nested.store)
        assert (flat.unneeded, flat.warnings) == (["block_size"], [])
    assert dict(nested.store)["flat_path"] == "/kv"


def test_reading_leaves_the_callers_config_as_it_was():
    given = inline(io_direct=True) | {"timeout_ms": 5}
    assert read_config(given).given == given == inline(io_direct=True) | {"timeout_ms": 5}


@pytest.mark.parametrize(
    "content",
    [
        FLAT.replace("use_direct", "use_direkt"),
        FLAT.replace("use_direct: false", "store_health:\nenabled: true"),
        FLAT + "ucm_serving:\ncache_ttl_seconds: 5",
        FLAT.replace("load_only", "- ucm_connector_name: Other\nload_only"),
        FLAT.replace("use_direct: false", "cpu_affinity_cores:\nfirst: 0"),
        (FLAT + "ucm_sparse_config:\nESA:\nlocal_window_sz: 2").encode("utf-16"),
        FLAT.replace("\n", " "),
        CLEAN.replace("      use_direct", "     use_direct"),
        CLEAN.replace("    ucm_connector_config", "  ucm_connector_config"),
        CLEAN.replace("  ", "\t"),
        CLEAN.replace("  ", "\N{NO-BREAK SPACE}" * 2),
    ],
    ids=itertools.count(),
)
def test_a_file_that_cannot_be_read_for_its_indentation_is_told_so(from_file, content):
    with pytest.raises(ValueError, match="its indentation"):
        from_file(content)


def test_a_mistake_in_a_sound_file_is_not_blamed_on_indentation(from_file):
    for content in (CLEAN.replace("use_direct", "use_direkt"), "chunk_tokenz: 1\nhash: md5"):
        with pytest.raises(ValueError, match="unknown key") as refusal:
            from_file(content)
        assert "its indentation" not in str(refusal.value)


def test_values_as_people_type_them_open_the_same_store(from_file, workspace, monkeypatch):
    monkeypatch.setenv("HOME", str(workspace.root))

    def opened(pipeline, directory, size, flag, chunk, hash_name):
        config = from_file(
            f"ucm_connectors:\n- ucm_connector_config:\n    store_pipeline: {pipeline}\n"
            f"    storage_backends: {directory}\n    cache_buffer_capacity_gb: {size}\n"
            f"    cache_directory: {workspace.pools}\n    share_with_group: {flag}\n"
            f"static_weights: {flag}\nchunk_tokens: {chunk}\nhash: {hash_name}\n"
        )
        store = Store(config.store)
        pools = [(pool.name, pool.stat().st_size) for pool in workspace.pools.iterdir()]
        store.close()
        return config.options, store.tiers, pools  # a pool's name is a digest of the tiers below

    clean = opened("Cache|NFS", workspace.disk, 0.0078125, "true", 64, "md5")
    assert clean[:2] == (
        Options(static_weights=True, chunk_tokens=64, hash="md5"),
        ["Cache", "NFS"],
    )
    assert clean[2][0][0].split("-")[3] == f"g{os.getegid()}"
    assert opened("cache|nfs", "~/kv", "8MiB", '"true"', '"64"', "MD5") == clean
    assert opened("Cache | NFS", "[~/kv/]", '"8 mib"', '" Yes "', "64.0", '"md5 "') == clean


def test_inline_json_and_the_flat_form_equal_the_file(from_file):
    given = from_file(CLEAN).given
    assert read_config(given).store == from_file(json.dumps(given)).store == SETTINGS
    assert read_config(given["ucm_connectors"][0]).store == SETTINGS
    assert Config(SimpleNamespace(kv_connector_extra_config=given)).get_config() == given


def test_the_file_is_the_whole_config_and_may_come_from_the_environment(tmp_path, monkeypatch):
    (file := tmp_path / "ucm.yaml").write_text("chunk_tokens: 256")
    config = read_config({"UCM_CONFIG_FILE": str(file), "hash": "md5"})
    assert config.options == Options(chunk_tokens=256)
    assert "ignoring the inline hash" in config.warnings[0]
    monkeypatch.setenv("UCM_CONFIG_FILE", str(file))
    assert read_config({}).options.chunk_tokens == 256
    assert read_config({"hash": "md5"}).options.chunk_tokens == 128


def test_directories_come_as_a_list_or_joined_by_colons(monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    expected = [("storage_backends", "/home/me/kv"), ("storage_backends", "/b")]
    assert read_config(inline(storage_backends="~/kv:/b")).store[1:] == expected
    assert read_config(inline(storage_backends=["~/kv", "/b"])).store[1:] == expected
    assert read_config(inline(storage_backends=["/a:b"])).store[1:] == [
        ("storage_backends", "/a:b")
    ]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("ucm_connectors: [\n", "line 2 is not valid YAML"),
        (b"\xff\x00\x81", "UTF-8"),
        ("weights_id: café".encode("cp1252"), "is not UTF-8 text .*: save it as UTF-8"),
        ('{"weights_id": "café"}'.encode("cp1252"), "is not UTF-8 text .*: save it as UTF-8"),
        (CLEAN.encode("utf-16-le"), "is not UTF-8 text .*: save it as UTF-8"),
        ("just words", "keys and values"),
        ("a: &a [1]\nb: *a", "alias"),
        ("a: " + "[" * 5000 + "]" * 5000, "nests too deeply"),
        ("#" * 2_000_000, "1 MiB"),
        ("ucm_conectors: []", "'ucm_conectors' .* nearest known one is 'ucm_connectors'"),
        (CLEAN.replace("use_direct", "use_direkt"), "nearest known one is 'use_direct'"),
        (CLEAN + "storage_backends: /kv", "storage_backends is given both .* keep one"),
        (CLEAN + "ucm_connector_name: UcmPipelineStore", "ucm_connector_name is given both"),
        ("storage_backend: /kv", "nearest known one is 'storage_backends'"),
        ("flat_path: /kv", "unknown key 'flat_path'"),
        (CLEAN.replace("use_direct", "use_lite"), "use_lite belongs at the top level"),
        (CLEAN.replace("use_direct", "static_weights"), "top level"),
        (CLEAN.replace("UcmNfsStore", "UcmTapeStore"), "UcmPipelineStore or UcmNfsStore"),
        (CLEAN.replace('"/mnt/test"', "{a: 1}"), "storage_backends cannot be"),
        (CLEAN.replace("/mnt/test", "/mnt/a, /mnt/b"), "several as a list"),
        (CLEAN.replace("/mnt/test", "$HOME/kv"), "write the path out"),
        (CLEAN.replace("/mnt/test", "~no-such-user/kv"), "write the path out"),
        ("[" * 5000 + "]" * 5000, "nests too deeply"),
        ("ucm_connectors: [{}, {}]", "one entry"),
        ("chunk_tokens: lots", "chunk_tokens is 'lots'"),
        ("hit_ratio: 50", "hit_ratio is 50"),
    ],
    ids=lambda value: repr(value[:24]),
)
def test_a_broken_file_is_refused_with_its_cause(from_file, content, words):
    with pytest.raises(ValueError, match=words):
        from_file(content)


def test_a_missing_file_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"absent\.yaml \(No such file"):
        read_config({"UCM_CONFIG_FILE": str(tmp_path / "absent.yaml")})


def test_an_unwritable_directory_is_refused():
    with pytest.raises(RuntimeError, match=r"cannot write to /proc/kv .* set storage_backends"):
        Store(without_cache(read_config(inline(storage_backends="/proc/kv")).store))


SPELLINGS = ["1.1", "1.10", "8", "010", "0x8", "1_10", "1:50", "1.0e+3", "2026-01-02", "2026-13-45"]


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_name_in_a_file_is_kept_as_it_is_written(from_file, name):
    config = from_file(
        f"weights_id: {name}\nchunk_tokens: 64\nucm_connector_config:\n  unique_id: {name}\n"
        f"  cache_directory: {name}\nucm_serving:\n  cache_path: {name}\n"
    )
    store = dict(config.store)
    assert config.options == Options(weights_id=name, chunk_tokens=64)
    assert store["unique_id"] == store["cache_directory"] == str(config.serving.cache_path) == name


def test_a_whole_number_in_a_json_file_is_its_own_spelling(from_file):
    assert from_file('{"weights_id": 8}').options.weights_id == "8"
    with pytest.raises(ValueError, match="put it in quotes"):
        from_file('{"weights_id": 1.10}')


@pytest.mark.parametrize("key", ["weights_id", "unique_id", "storage_backends"])
def test_a_name_that_is_no_longer_text_is_refused(from_file, key):
    for value in (8, 1.10, False):
        with pytest.raises(ValueError, match=f"{key} was read as {value}, .* put it in quotes"):
            read_config({key: value})
    with pytest.raises(ValueError, match="put it in quotes"):
        from_file(f"{key}: no")


@pytest.mark.parametrize("variable", ["${REV}", "$REV", "$(REV)", "{{ rev }}", "{{ .Values.rev }}"])
def test_a_name_with_an_unexpanded_variable_is_refused(from_file, variable):
    for text in (
        "weights_id: %s",
        "weights_id: 'v-%s'",
        "ucm_connector_config:\n  unique_id: %s",
        "storage_backends: ['/a', '/b/%s']",
        "s3_url: s3://bucket/%s",
        "ucm_serving:\n  cache_path: /answers/%s",
    ):
        with pytest.raises(ValueError, match=r"UCM expands no.*write the value out"):
            from_file(text % variable)


def test_a_store_of_ones_own_may_expand_variables_itself():
    entry = {"ucm_connector_name": "Own", "ucm_connector_module_path": "own"}
    settings = dict(read_config(entry | {"storage_backends": "/kv/$POD"}).store)
    assert settings["bridge_tier"].config == {"storage_backends": "/kv/$POD"}


def test_an_empty_key_file_setting_does_not_turn_encryption_off():
    with pytest.raises(ValueError, match="encryption_key_file is empty"):
        read_config({"encryption_key_file": None})


def test_a_users_own_store_gets_encrypted_and_compressed_records_too():
    module = {"ucm_connector_name": "Own", "ucm_connector_module_path": "own"}
    given = {"encryption_key_file": "/keys", "max_age": "1d", "compression": "none"}
    assert given.items() <= dict(read_config(module | given).store).items()
    assert "compression" not in dict(read_config(module | {"compression": "zstd"}).store)
