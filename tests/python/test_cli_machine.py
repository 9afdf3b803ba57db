"""`ucm` itself, `doctor` and `bench`, and what `serve` and `warm` refuse before they need vLLM."""

import json
import os
import pty
import re
import subprocess
import sys
import tomllib
from contextlib import closing, suppress
from importlib import metadata

import numpy as np
import pytest

from harness.cli import UCM, ucm, write_config
from harness.server import free_port
from tests.packages import ROOT
from ucm._cli.documents import read_documents
from ucm._cli.kv_size import bytes_per_token
from ucm._cli.terminal import CommandError
from ucm._core import Blocks, Layout, Memory, Store
from ucm._shared_memory import room_for_a_pool


def checks_of(outcome):
    return {check["name"]: check for check in outcome.json["checks"]}


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "ucm", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "vllm", "numpy", "pydantic", "ucm._native"}
    assert "replay" in result.stdout


def test_the_version_is_the_packages():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert ucm("--version").out == f"ucm {metadata.version('ucm-kv')}\n" == f"ucm {declared}\n"


def test_progress_shows_only_on_a_terminal_and_leaves_the_json_whole(workspace):
    arguments = ["bench", "--size", "1MiB", "--json", "--config", write_config(workspace)]
    assert ucm(*arguments).err == ""
    screen, terminal = pty.openpty()
    environment = {**os.environ, "TERM": "xterm"}
    with subprocess.Popen([UCM, *arguments], stdout=-1, stderr=terminal, env=environment) as child:
        os.close(terminal)
        shown = b""
        with suppress(OSError), open(screen, "rb", 0) as file:
            while piece := file.read(4096):
                shown += piece
        assert len(json.load(child.stdout)["tiers"]) == 2
    assert b"Measuring Posix" in shown


def test_doctor_passes_a_sound_machine_and_makes_nothing(workspace):
    outcome = ucm("doctor", "--json", "--config", write_config(workspace))
    checks = checks_of(outcome)
    assert outcome.code == 0
    assert checks["vLLM"]["finding"] == metadata.version("vllm")
    assert "UCM does not use it" in checks["io_uring"]["finding"]
    assert {"Device", "Shared memory", "Cache", "Posix", "Direct I/O, Posix"} <= checks.keys()
    assert [path.name for path in workspace.root.iterdir()] == ["ucm.json"]
    assert not [*workspace.pools.iterdir()]


def test_doctor_counts_a_pool_that_is_still_growing_as_room_for_itself(workspace):
    budget = room_for_a_pool(str(workspace.pools)) * 3 // 4
    with (workspace.pools / "ucm-pool-growing").open("wb") as pool:
        pool.truncate(budget)
    config = write_config(workspace, cache_buffer_capacity_gb=f"{budget}B")
    assert checks_of(ucm("doctor", "--json", "--config", config))["Shared memory"]["status"] == "ok"


@pytest.mark.parametrize(
    ("store", "name", "status", "fix"),
    [
        ({"storage_backends": "/dev/null/kv"}, "Posix", "problem", "set storage_backends"),
        ({"cache_directory": "/dev/null/shm"}, "Shared memory", "problem", "set cache_directory"),
        ({"cache_buffer_capacity_gb": "900TB"}, "Shared memory", "warning", "--shm-size"),
        ({"posix_capacity_gb": "900PB"}, "Posix", "warning", "lower posix_capacity_gb"),
        ({"store_pipeline": "Cache|Posx"}, "Posx", "problem", "check this tier's settings"),
        ({"posix_capacity": 1}, "Config", "problem", "correct it"),
        ({"max_age": None}, "Config", "problem", "correct it"),
        ({"tenant_quota": None}, "Config", "problem", "correct it"),
    ],
)
def test_doctor_names_each_fix(workspace, store, name, status, fix):
    outcome = ucm("doctor", "--json", "--config", write_config(workspace, **store))
    check = checks_of(outcome)[name]
    assert (check["status"], outcome.code) == (status, int(status == "problem"))
    assert fix in check["fix"]


@pytest.mark.parametrize(("version", "status"), [("0.9.2", "problem"), ("0.99.0", "warning")])
def test_doctor_judges_vllm_by_its_metadata(workspace, tmp_path, monkeypatch, version, status):
    (info := tmp_path / f"vllm-{version}.dist-info").mkdir()
    (info / "METADATA").write_text(f"Name: vllm\nVersion: {version}\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("VLLM_PLUGINS", "other")
    checks = checks_of(ucm("doctor", "--json", "--config", write_config(workspace)))
    assert (checks["vLLM"]["status"], checks["Plug-in"]["status"]) == (status, "problem")


def test_doctor_checks_the_operators_key(workspace):
    (config := workspace.root / "ucm.yaml").write_text(f"operator_key_file: {workspace.root}/none")
    outcome = ucm("doctor", "--json", "--config", config)
    assert outcome.code == 1
    assert "cannot read the operator's key" in checks_of(outcome)["Config"]["finding"]


def test_doctor_checks_the_extras_that_the_config_needs(workspace, monkeypatch):
    file = write_config(workspace)

    def extras(**features):
        given = json.loads(file.read_text()) | {"ucm_serving": {"features": features}}
        file.write_text(json.dumps(given))
        checks = checks_of(ucm("doctor", "--json", "--config", file))
        return {name: check["fix"] for name, check in checks.items() if name.startswith("Extra")}

    assert extras(enable_similarity_search=True) == {"Extra, semantic": None}
    for module in ("onnxruntime", "mooncake"):
        monkeypatch.setitem(sys.modules, module, None)
    assert extras() == {}
    assert "'ucm-kv[semantic]'" in extras(enable_drafts=True)["Extra, semantic"]
    address = f"127.0.0.1:{free_port()}"
    write_config(workspace, store_pipeline="Mooncake", master_server_address=address)
    assert "'ucm-kv[mooncake]'" in extras()["Extra, mooncake"]


def test_bench_moves_more_than_a_store_holds_and_evicts_nothing(workspace):
    small = {"cache_buffer_capacity_gb": "2MiB", "posix_capacity_gb": "2MiB"}
    page, layout, blocks = np.ones(4096, np.uint8), Layout([[4096]]), Blocks(os.urandom(16))
    with closing(Store(workspace.store_config(**small).items())) as store:
        store.dump(layout, blocks, Memory(np.uint64([page.ctypes.data]))).finish()
        store.flush().finish()
        before = sorted(workspace.disk.rglob("*")), [*workspace.pools.iterdir()]
        flags = ["--config", write_config(workspace, **small), "--size", "8MiB", "--rounds", 1]
        for token_bytes, prefill, beats in ((1, 1, True), (1 << 20, 10**9, False)):
            more = ["--bytes-per-token", token_bytes, "--prefill", prefill]
            tiers = ucm("bench", *flags, *more, "--json").tiers
            assert [*tiers] == ["Cache", "Posix"]
            for tier in tiers.values():
                assert tier["beats_recomputing"] is beats
                speed = tier["load_gb_per_second"] * 1e9 / token_bytes / prefill
                assert tier["speed_up"] == pytest.approx(speed)
        assert (sorted(workspace.disk.rglob("*")), [*workspace.pools.iterdir()]) == before
        assert store.lookup(layout, blocks).results().tolist() == [0]


def test_bench_removes_its_records_from_a_tier_that_has_no_scratch_folder(workspace):
    entry = {
        "ucm_connector_name": "FolderStore",
        "ucm_connector_module_path": "examples.folder_store",
        "ucm_connector_config": {
            "folder": str(workspace.disk),
            "cache_directory": str(workspace.pools),
        },
    }
    (file := workspace.root / "own.json").write_text(json.dumps({"ucm_connectors": [entry]}))
    outcome = ucm("bench", "--config", file, "--size", "1MiB", "--rounds", 1)
    assert outcome.code == 0
    assert "FolderStore" in outcome.out
    assert not [*workspace.disk.iterdir()]


_LLAMA = {"num_hidden_layers": 32, "num_attention_heads": 32, "hidden_size": 4096}


@pytest.mark.parametrize(
    ("config", "size"),
    [
        (_LLAMA, 512 << 10),
        ({"text_config": {**_LLAMA, "num_key_value_heads": 8}}, 128 << 10),
        ({"num_hidden_layers": 61, "kv_lora_rank": 512, "qk_rope_head_dim": 64}, 70_272),
        ({**_LLAMA, "head_dim": 64, "layer_types": ["linear_attention", "full_attention"]}, 8192),
    ],
)
def test_a_tokens_size_comes_from_the_models_config(tmp_path, config, size):
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert bytes_per_token(str(tmp_path), None) == size


@pytest.fixture
def executed(monkeypatch):
    calls = []
    monkeypatch.setattr(os, "execv", lambda _, arguments: calls.append(arguments[1:]))
    monkeypatch.delenv("UCM_CONFIG_FILE", raising=False)
    return calls


def test_serve_passes_all_but_its_config_on_unchanged(workspace, executed):
    ours, theirs = write_config(workspace), workspace.root / "vllm.yaml"
    theirs.write_text("max-model-len: 512\n")
    flags = ["m", "-tp", "2", "--help=all", "--config", str(theirs), "--kv-cache-dtype=fp8", "-h"]
    assert ucm("serve", *flags, f"--config={ours}").code == 0
    ((*passed, last),) = executed
    assert passed == ["serve", *flags, "--kv-transfer-config"]
    assert json.loads(last)["kv_connector_extra_config"] == {"UCM_CONFIG_FILE": str(ours)}


@pytest.mark.parametrize(
    ("flags", "content", "message"),
    [
        (["--kv-transfer-config", "{}"], "", "remove --kv-transfer-config"),
        (["--kv_transfer_config.kv_role=kv_both"], "", "remove --kv-transfer-config"),
        (["--kv-offloading-size", "4"], "", "remove --kv-offloading-size"),
        (["--config", "file"], "kv-transfer-config: {}", "remove --kv-transfer-config from file"),
        (["--config", "file"], "ucm_conectors: []", "nearest known one is 'ucm_connectors'"),
        (["--config", "file"], "ucm_connector_config: {timeout_ms: x}", "timeout_ms is 'x'"),
        (["--config", "absent"], "", "cannot read"),
        (["--config"], "", "needs a file"),
        (["--engine", "tgi"], "", "give vllm or sglang"),
        (["--engine=sglang"], "", "SGLang is not installed"),
        (["--engine=sglang", "--hicache-storage-backend=file"], "", "remove --hicache-storage-b"),
        (["--engine=sglang", "--config=file"], "ucm_serving: {}", "only with vLLM"),
    ],
)
def test_serve_refuses_before_vllm_starts(tmp_path, monkeypatch, executed, flags, content, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").write_text(content)
    outcome = ucm("serve", "model", *flags)
    assert (outcome.code, executed) == (2, [])
    assert message in outcome.err


@pytest.fixture
def sglang_of(tmp_path, monkeypatch):
    def install(version):
        (info := tmp_path / f"sglang-{version}.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: sglang\nVersion: {version}\n")
        monkeypatch.syspath_prepend(tmp_path)

    return install


@pytest.mark.parametrize(
    ("flags", "added"), [([], 1), (["--page-size=32"], 0), (["--config", "sglang.yaml"], 0)]
)
def test_serve_gives_sglang_a_page_size_only_if_it_has_none(
    tmp_path, monkeypatch, executed, sglang_of, flags, added
):
    sglang_of("1.0.1")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sglang.yaml").write_text("page-size: 32\n")
    assert ucm("serve", "model", "--engine", "sglang", *flags).code == 0
    assert executed[0][2 : 4 + len(flags)] == ["serve", "model", *flags]
    assert executed[0].count("--page-size") == added


@pytest.mark.parametrize(
    ("version", "status"), [("0.5.23", "problem"), ("1.0.9", "ok"), ("1.1.0", "warning")]
)
def test_doctor_judges_sglang_by_its_metadata(workspace, monkeypatch, sglang_of, version, status):
    sglang_of(version)
    monkeypatch.setenv("SGLANG_PLUGINS", "other")
    monkeypatch.setattr("ucm._cli.checks._vllm_version", lambda: None)
    checks = checks_of(ucm("doctor", "--config", write_config(workspace), "--json"))
    assert (checks["SGLang"]["status"], checks["Plug-in, SGLang"]["status"]) == (status, "problem")
    assert "vLLM" not in checks


def test_documents_are_read_as_people_save_them(tmp_path):
    text = "café\r\nau lait\n"
    for encoding in ("utf-8", "utf-8-sig"):
        (tmp_path / encoding).write_bytes(text.encode(encoding))
    for name, content in {
        ".hidden": b"x",
        "empty": b"\n",
        "a.pdf": b"%PDF-1",
        "png": b"\xff\0",
    }.items():
        (tmp_path / name).write_bytes(content)
    assert [each.text for each in read_documents([tmp_path], "utf-8")] == [text] * 2


@pytest.mark.parametrize(
    ("encoding", "mark"),
    [
        ("cp1252", ""),
        ("utf-16", ""),
        ("utf-32", ""),
        ("utf-16-le", ""),
        ("utf-16-be", ""),
        ("utf-16-be", "\ufeff"),
    ],
)
def test_a_document_that_is_not_utf8_needs_its_encoding(tmp_path, encoding, mark):
    text, file = "café\r\nau lait\n", tmp_path / "document"
    file.write_bytes((mark + text).encode(encoding))
    with pytest.raises(CommandError, match=r"document.* give its --encoding"):
        read_documents([file], "utf-8")
    assert read_documents([file], encoding)[0].text == text


def test_a_utf16_file_in_a_folder_is_skipped_with_the_flag_that_reads_it(tmp_path, capsys):
    for encoding in ("utf-8", "utf-16"):
        (tmp_path / encoding).write_text(encoding, encoding)
    assert [each.text for each in read_documents([tmp_path], "utf-8")] == ["utf-8"]
    assert re.search(r"Skipped: .*utf-16 .* give its --encoding", capsys.readouterr().err)


@pytest.mark.parametrize(
    ("flags", "stdin", "code", "message"),
    [
        ([], b"one\ncaf\xe9", 2, "stdin, line 2, is not utf-8: give its --encoding"),
        ([], "text".encode("utf-16-le"), 2, "give its --encoding, such as utf-16"),
        (["--encoding", "utf-16"], b"text", 2, "is not utf-16: give its --encoding"),
        (["--encoding", "utf-16"], "text".encode("utf-16-be"), 2, "give its --encoding"),
        (["--encoding", "cp1252"], "café".encode("utf-8-sig"), 2, "without --encoding"),
        ([], b"", 2, "stdin is empty"),
        (["/absent"], b"", 2, "cannot read /absent"),
        (["--encoding", "zip"], b"text", 2, "such as cp1252"),
        (["--pin", "-5"], b"text", 2, "--pin is '-5'"),
        (["--url", "http://me:secret@127.0.0.1:x"], b"text", 2, "a key goes in --api-key"),
        (["--api-key", "sec\nret"], b"text", 2, "copy it again"),
        (["--api-key", "secret"], b"text", 3, "start it, or correct --url"),
    ],
)
def test_warm_names_what_is_wrong(flags, stdin, code, message):
    outcome = ucm("warm", "--url", f"127.0.0.1:{free_port()}", *flags, stdin=stdin)
    assert outcome.code == code
    assert message in outcome.err
    assert "secret" not in outcome.err
