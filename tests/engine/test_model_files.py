"""Which files name a model, wherever they come from and whenever they came. No engine starts."""

import asyncio
import hashlib
import importlib.util
import json
import logging
import re
import shutil
import sys
import threading
import time
from datetime import UTC, datetime
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
import safetensors.torch
import torch
import transformers
import vllm
from vllm.config import LoadConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

from harness.hub import serving_hub
from tests.engine.support import eventually
from ucm._core import Part
from ucm._prefix.messages import WorkerInfo
from ucm._settings.config import Options
from ucm._settings.serving import ServingSettings
from ucm._weights import file_digests
from ucm._weights.file_digests import UnknownContentError, digest_files
from ucm._weights.model_files import draft_files, model_files
from ucm.integration.vllm._identity import model_digest
from ucm.integration.vllm._identity.namespaces import engine_namespace
from ucm.integration.vllm._identity.sources import source_of
from ucm.integration.vllm._serving.served_model import ServedModel

WORKER_INFO = WorkerInfo([Part(heads=2)], [["a layer"]], ["a format"], {})
LATER = 2**62
INDEX = "model.safetensors.index.json"


def tensors(**values):
    return safetensors.torch.save({name: torch.tensor([n]) for name, n in values.items()})


def index_of(*names):
    return json.dumps({"weight_map": {str(n): name for n, name in enumerate(names)}})


SINGLE = {"model.safetensors": tensors(a=1)}
SHARDS = {
    "model-1.safetensors": tensors(a=1),
    "model-2.safetensors": tensors(b=2),
    INDEX: index_of("model-1.safetensors", "model-2.safetensors"),
}


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def model_of(name, hf_config=(), **fields):
    defaults = {"model_weights": "", "revision": None, "trust_remote_code": False}
    config = SimpleNamespace(**dict(hf_config))
    return SimpleNamespace(**defaults | fields, model=str(name), hf_config=config)


def ranks(tp=1, pp=1):
    return SimpleNamespace(tensor_parallel_size=tp, pipeline_parallel_size=pp)


def digest(name, since=LATER, loading=(), parallel=None, **fields):
    files = model_files(source_of(model_of(name, **fields), LoadConfig(**dict(loading)), parallel))
    return digest_files(files, since)


def names(folder, loading=(), parallel=None, **fields):
    files = model_files(
        source_of(model_of(folder, **fields), LoadConfig(**dict(loading)), parallel)
    )
    return {str(file.relative_to(folder)) for file in files}


def now():
    """File times are coarser than the clock."""
    time.sleep(0.02)
    instant = time.time_ns()
    time.sleep(0.02)
    return instant


SPARES = {
    "pytorch_model.bin": "1",
    "pytorch_model.bin.index.json": "2",
    "training_args.bin": "3",
    "original/consolidated.00.pth": "4",
    "._model.safetensors": "5",
    "model.pt": "6",
    "optimizer.pt": "7",
    "convert.py": "8",
    "quantize_config.json": "9",
    "processor_config.json": "{}",
}
MISTRAL = {"consolidated.safetensors": tensors(c=3)}


@pytest.mark.parametrize(
    ("files", "load_format"),
    [
        (SINGLE, "auto"),
        (SHARDS | {"spare.safetensors": tensors(a=9)}, "auto"),
        (SHARDS | MISTRAL, "auto"),
        (SHARDS | MISTRAL, "mistral"),
        (SHARDS | MISTRAL, "hf"),
        (SHARDS | MISTRAL, "safetensors"),
        (SINGLE | MISTRAL, "fastsafetensors"),
        (SINGLE, "pt"),
        ({"scheduler.bin": "0"}, "auto"),
    ],
)
def test_the_weights_are_those_that_vllms_loader_chooses(tmp_path, files, load_format):
    write(tmp_path, SPARES | files)
    loader = DefaultModelLoader(LoadConfig(load_format=load_format))
    chosen = loader._prepare_weights(str(tmp_path), None, None, True, None)[1]
    expected = {Path(file).name for file in chosen}
    if "model-1.safetensors" in expected:
        expected.add(INDEX)
    assert names(tmp_path, {"load_format": load_format}, trust_remote_code=True) == expected


def test_shards_in_a_subfolder_count(tmp_path):
    files = {"tensors/a.safetensors": tensors(a=1), INDEX: index_of("tensors/a.safetensors")}
    assert names(write(tmp_path, SPARES | files)) == set(files)


def test_only_the_loaders_that_read_model_weights_are_named_by_it(tmp_path):
    model, other = write(tmp_path / "model", SINGLE), write(tmp_path / "other", SHARDS)
    assert digest(model, model_weights=str(other)) == digest(model)
    streamer = {"load_format": "runai_streamer"}
    assert digest(model, loading=streamer, model_weights=str(other)) == digest(other)
    write(other, {"spare.safetensors": tensors(c=3)})
    assert "spare.safetensors" in names(other, streamer)


@pytest.mark.parametrize(
    ("one", "other", "contents", "arguments"),
    [
        ("a.safetensors", "b.safetensors", (tensors(a=1), tensors(a=2)), {}),
        ("a.bin", "b.bin", "12", {}),
        ("np/a", "np/b", "12", {"loading": {"load_format": "npcache"}}),
        ("m-1-of-2.gguf", "m-2-of-2.gguf", "12", {"loading": {"load_format": "gguf"}}),
        (
            "model-rank-0-part-0.safetensors",
            "model-rank-1-part-0.safetensors",
            "12",
            {"loading": {"load_format": "sharded_state"}, "parallel": ranks(tp=2)},
        ),
        (
            "transformer/a.safetensors",
            "vision_encoder/a.safetensors",
            "12",
            {"hf_config": {"architectures": ["Cosmos3ForConditionalGeneration"]}},
        ),
    ],
)
def test_files_cannot_trade_places_where_that_changes_the_model(
    tmp_path, one, other, contents, arguments
):
    def digest_of(folder, *order):
        folder = write(tmp_path / folder, dict(zip(order, contents, strict=True)))
        return digest(folder / one if one.endswith(".gguf") else folder, **arguments)

    assert digest_of("a", one, other) == digest_of("b", one, other) != digest_of("c", other, one)


def test_the_models_that_a_config_names_cannot_trade_places(tmp_path):
    one, other = (write(tmp_path / str(n), {"model.safetensors": tensors(a=n)}) for n in (1, 2))

    def digest_with(audio, text):
        return digest(one, hf_config={"audio_model_id": str(audio), "text_model_id": str(text)})

    assert digest_with(one, other) != digest_with(other, one)


def test_every_ranks_file_must_be_on_this_host(tmp_path):
    files = {"model-pp-0-tp-0-part-0.safetensors": "1", "model-00.tensors": "2"}
    write(tmp_path, files)
    tensorizer = {"tensorizer_config": {"tensorizer_uri": f"{tmp_path}/model-%02d.tensors"}}
    setups = [
        ({"load_format": "sharded_state"}, ranks(pp=2)),
        ({"load_format": "tensorizer", "model_loader_extra_config": tensorizer}, ranks(tp=2)),
    ]
    for setup in setups:
        with pytest.raises(UnknownContentError, match="on this host"):
            names(tmp_path, *setup)
    more = {"model-pp-1-tp-0-part-0.safetensors": "3", "model-01.tensors": "4"}
    write(tmp_path, more)
    assert [names(tmp_path, *setup) for setup in setups] == list(
        map(set, zip(files, more, strict=True))
    )


def test_every_model_that_chooses_its_own_weight_files_is_known():
    """A new one belongs in the tables of _checkpoints.py, unless its files shape no KV."""
    served = {"alpamayo2_edge", "cosmos3", "cosmos3_edge", "dfly", "dspark", "flint", "kimi_audio"}
    served |= {"omnievie", "ultravox"}
    heads_only = {"clef_flash", "clef_omni", "d3", "roberta"}
    root, found = Path(vllm.__file__).parent, set()
    for file in (*root.glob("models/**/*.py"), *root.glob("model_executor/models/**/*.py")):
        if re.search(rb"allow_patterns_overrides|secondary_weights", file.read_bytes()):
            found.add(file.parents[0].name if file.stem == "model" else file.stem)
    assert "ultravox" in found
    assert found <= served | heads_only


def test_a_drafters_mask_counts(tmp_path):
    write(tmp_path, SINGLE | {"mask_embedding.pt": "1"})
    assert tmp_path / "mask_embedding.pt" in draft_files(
        source_of(model_of(tmp_path), LoadConfig())
    )


def test_a_quantisation_config_counts_if_vllm_reads_it(tmp_path):
    write(tmp_path, SINGLE | {"hf_quant_config.json": "1", "quant_log.json": "2", "ao.json": "3"})
    section = {"quantization_config": {"bits": 4}}

    def configs(method, hf_config=()):
        return names(tmp_path, quantization=method, hf_config=hf_config) - set(SINGLE)

    assert configs(None) == configs("modelopt", section) == set()
    assert configs("modelopt") == configs("modelopt_mixed", section) == {"hf_quant_config.json"}
    assert configs("torchao", {"quantization_config_file": f"{tmp_path}/ao.json"}) == {"ao.json"}


CODE = {
    "configuration_x.py": "from .common import *",
    "modeling_x.py": "from .layers import *",
    "layers.py": "from .modeling_x import *\nfrom .kernels import *",
    "kernels.py": "",
    "common.py": "",
    "processing_x.py": "",
    "tokenization_x.py": "",
    "convert.py": "",
    "preprocessor_config.json": json.dumps({"auto_map": {"AutoProcessor": "processing_x.X"}}),
}
AUTO_MAP = {
    "AutoConfig": "configuration_x.X",
    "AutoModelForCausalLM": "modeling_x.X",
    "AutoTokenizer": ["tokenization_x.X", None],
}


def test_remote_code_counts_as_far_as_it_is_imported(tmp_path):
    write(tmp_path, SINGLE | CODE)

    def code(architecture, runs_as=None, trust_remote_code=True, **fields):
        return names(
            tmp_path,
            hf_config={"auto_map": AUTO_MAP},
            trust_remote_code=trust_remote_code,
            architecture=architecture,
            _model_info=SimpleNamespace(architecture=runs_as or architecture),
            **fields,
        ) - set(SINGLE)

    config = {"configuration_x.py", "common.py"}
    assert code("LlamaForCausalLM", trust_remote_code=False) == set()
    assert code("LlamaForCausalLM") == config
    assert code("LlamaForCausalLM", runs_as="TransformersForCausalLM") == config
    assert code("TransformersForCausalLM") - config == {"modeling_x.py", "layers.py", "kernels.py"}
    media = code("Llava", multimodal_config=SimpleNamespace())
    assert media - config == {"processing_x.py", "preprocessor_config.json"}
    assert code("Llava", multimodal_config=SimpleNamespace(language_model_only=True)) == config


def test_vllm_imports_the_remote_code_that_counts(model, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path))
    monkeypatch.syspath_prepend(tmp_path)
    folder = shutil.copytree(model, tmp_path / "remote")
    changes = {"model_type": "x", "auto_map": AUTO_MAP}
    config = json.loads((folder / "config.json").read_text()) | changes
    classes = "import transformers\nclass X(transformers.LlamaConfig):\n    model_type = 'x'"
    write(folder, CODE | {"common.py": classes, "config.json": json.dumps(config)})
    config = EngineArgs(model=str(folder), trust_remote_code=True).create_model_config()
    imported = {file.name for file in tmp_path.glob("transformers_modules/**/*.py")}
    counted = {file.name for file in model_files(source_of(config, LoadConfig()))}
    assert counted - set(SINGLE) == imported - {"__init__.py"} != set()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Downloads files by their patterns, and gives the snapshot."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_XET_CACHE", str(tmp_path / "xet"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_XET", False)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    # Xet's own transport keeps threads, and later tests fork.
    published = {}

    def xet_get(*, incomplete_path, displayed_filename, **_):
        incomplete_path.write_bytes(published[displayed_filename])

    monkeypatch.setattr(huggingface_hub.file_download, "xet_get", xet_get)

    def download(files, *patterns, name="org/model", **options):
        published.update(files)
        with serving_hub(name, write(tmp_path / "published" / name, files)) as url:
            options |= {"endpoint": url, "allow_patterns": list(patterns) or None, "token": False}
            return Path(huggingface_hub.snapshot_download(name, **options))

    return download


@pytest.mark.parametrize("layout", ["shared blobs", "own blobs", "no links", "no listing"])
def test_a_download_at_start_is_named_like_a_copy_until_it_is_edited(
    hub, tmp_path, monkeypatch, layout
):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_XET", layout == "own blobs")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_SYMLINKS", layout == "no links")
    expected, started = digest(write(tmp_path / "copy", SHARDS | SPARES)), now()
    snapshot = hub(SHARDS | {"pytorch_model.bin": "spare"}, *SHARDS)
    if layout == "no listing":
        shutil.rmtree(snapshot.parents[1] / "trees")
    is_shared = (snapshot / "model-1.safetensors").resolve().is_relative_to(tmp_path / "hub/blobs")
    assert is_shared == (layout in ("shared blobs", "no listing"))
    assert digest("org/model", started) == expected
    now()
    (snapshot / "model-1.safetensors").chmod(0o644)
    write(snapshot, {"model-1.safetensors": tensors(a=7)})
    with pytest.raises(UnknownContentError, match="changed after the engine started"):
        digest("org/model", started)
    assert digest("org/model", now()) != expected


def test_a_link_to_another_sound_blob_is_no_download(hub):
    started = now()
    snapshot = hub(SHARDS)
    (link := snapshot / "model-1.safetensors").unlink()
    link.symlink_to((snapshot / "model-2.safetensors").readlink())
    with pytest.raises(UnknownContentError, match="does not confirm"):
        digest("org/model", started)


def test_an_edited_blob_that_is_restored_after_the_start_is_no_download(hub):
    snapshot = hub(SHARDS)
    write(snapshot, {INDEX: index_of("model-1.safetensors")})
    started = now()
    write(snapshot, {INDEX: SHARDS[INDEX]})
    with pytest.raises(UnknownContentError, match="changed after the engine started"):
        digest("org/model", started)


def test_a_branch_that_moves_after_the_start_is_unknown_unless_vllm_resolved_it(hub):
    snapshot = hub(SINGLE)
    expected = digest("org/model")
    write(snapshot.with_name("d0" * 20), SHARDS)
    started = now()
    write(snapshot.parents[1], {"refs/main": "d0" * 20})
    resolved = huggingface_hub.ResolvedRevision(snapshot.name)
    assert digest("org/model", started, revision=resolved) == expected
    with pytest.raises(UnknownContentError, match="main changed"):
        digest("org/model", started)


def test_configs_and_code_count_though_the_weights_have_their_own_download_dir(hub, tmp_path):
    files, weights = SINGLE | CODE, str(tmp_path / "weights")
    auto_map = {"AutoConfig": "org/code--configuration_x.X"}
    fields = {
        "hf_config": {"auto_map": auto_map},
        "trust_remote_code": True,
        "multimodal_config": SimpleNamespace(),
    }
    started = now()
    hub(files, "*.json", "processing_x.py")
    hub(files, "*.safetensors", cache_dir=weights)
    code = hub(CODE, name="org/code")
    copy = write(tmp_path / "copy", files)
    before = digest(copy, **fields)
    assert digest("org/model", started, {"download_dir": weights}, **fields) == before
    write(code, {"common.py": "changed"})
    assert digest(copy, **fields) != before


@pytest.mark.parametrize("version", ["1.30", "1.40"])
def test_modelscope_confirms_a_download_at_start(tmp_path, monkeypatch, version):
    commit = SimpleNamespace(files=SINGLE, at=time.time() - 60)

    def listing():
        return [(name, hashlib.sha256(data).hexdigest()) for name, data in commit.files.items()]

    def get_model_files(model_id, revision, recursive):
        return [{"Path": a, "Sha256": b, "CommittedDate": commit.at} for a, b in listing()]

    def list_repo_files(repo_id, repo_type, *, revision):
        at = datetime.fromtimestamp(commit.at, UTC)
        return [SimpleNamespace(path=a, sha256=b, last_modified=at) for a, b in listing()]

    def snapshot_download(model_id, revision, cache_dir, local_files_only):
        assert local_files_only
        return f"{cache_dir or tmp_path}/{model_id}"

    call = get_model_files if version == "1.30" else list_repo_files
    for name, module in {
        "api": SimpleNamespace(HubApi=lambda: SimpleNamespace(**{call.__name__: call})),
        "snapshot_download": SimpleNamespace(snapshot_download=snapshot_download),
    }.items():
        monkeypatch.setitem(sys.modules, f"modelscope.hub.{name}", module)
    monkeypatch.setenv("VLLM_USE_MODELSCOPE", "1")
    started = now()
    folder = write(tmp_path / "org/model", SINGLE)
    assert digest("org/model", started, {"download_dir": "/elsewhere"}) == digest(folder)
    newer = {"model.safetensors": tensors(a=2)}
    write(folder, newer)
    for files, at in ((SINGLE, time.time() - 60), (newer, time.time())):
        commit.files, commit.at = files, at
        with pytest.raises(UnknownContentError, match="does not confirm"):
            digest("org/model", started)


def engine_of(folder, instance_id=str(LATER)):
    model = model_of(folder, hf_text_config=None, multimodal_config=None, dtype=torch.float32)
    model.hf_config = transformers.PretrainedConfig()
    model.hf_config.to_dict = lambda: {"model_type": "llama", "_name_or_path": str(folder)}
    unset = ("cache", "attention", "parallel", "speculative", "weight_transfer")
    return SimpleNamespace(
        model_config=model,
        load_config=LoadConfig(),
        instance_id=instance_id,
        **{f"{name}_config": None for name in unset},
    )


def space(config, options=Options()):  # noqa: B008
    return engine_namespace(config, options, [WORKER_INFO])


@pytest.mark.parametrize(
    ("files", "released"),
    [(SINGLE, "1940da6d01819ff6f3f6680763899c8b"), (SHARDS, "43021becd9fd21e264a218bdfc7a267c")],
)
def test_an_ordinary_models_namespace_is_the_one_in_existing_stores(
    hub, tmp_path, monkeypatch, files, released
):
    """The values are those of commit 9e3a821."""
    monkeypatch.setattr(vllm, "__version__", "0.32.0")
    hub(files)
    for name in (write(tmp_path / "copy", files), "org/model"):
        assert space(engine_of(name)).result(0).namespace.hex() == released


def test_a_data_parallel_engine_notices_a_change_too(tmp_path, ucm_log):
    config = engine_of(tmp_path, f"{now()}_dp1")
    write(tmp_path, SINGLE)
    assert space(config).result(0) != space(config).result(0)
    assert "changed after the engine started" in ucm_log.text


def test_no_error_reaches_the_engine(tmp_path, ucm_log):
    config = engine_of(write(tmp_path, SINGLE | {"processor_config.json": "{"}))
    config.model_config.multimodal_config = config.model_config.trust_remote_code = True
    model_digest.start_hashing(config, Options())
    assert len(space(config).result(0).namespace) == 16
    assert "private to this run" in ucm_log.text


@pytest.fixture
def large(monkeypatch, ucm_log):
    """Any file counts as large, and its hash ends once `go` is set."""
    ucm_log.set_level(logging.INFO, "ucm")
    hashing, real_hash = SimpleNamespace(go=threading.Event(), files=[]), file_digests._hash

    def held_hash(file):
        hashing.files.append(file)
        assert hashing.go.wait(60)
        return real_hash(file)

    monkeypatch.setattr(file_digests, "_hash", held_hash)
    monkeypatch.setattr(model_digest, "_LITTLE_BYTES", 0)
    monkeypatch.setattr(model_digest, "_WAIT_FOR_MORE", 0)
    yield hashing
    hashing.go.set()


def test_a_large_hash_starts_early_and_goes_on_in_the_background(tmp_path, large, ucm_log):
    config = engine_of(write(tmp_path, SINGLE))
    model_digest.start_hashing(config, Options())
    eventually(lambda: large.files)
    pending = space(config)
    assert not pending.done()
    assert "in the background" in ucm_log.text
    large.go.set()
    assert pending.result(60) == space(config).result(0)
    assert len(large.files) == ucm_log.text.count("Hashing the weights ended") == 1


def test_a_change_counts_though_vllm_renames_the_engine_during_the_hash(tmp_path, large, ucm_log):
    write(tmp_path, SHARDS)
    config = engine_of(tmp_path, str(now()))
    pending = space(config)
    eventually(lambda: large.files)
    write(tmp_path, {"model-1.safetensors": tensors(a=7)})
    config.instance_id = str(now())
    large.go.set()
    pending.result(60)
    assert "private to this run" in ucm_log.text


def served(folder, tokenizer=None):
    now()
    config = EngineArgs(model=str(folder), enforce_eager=True).create_engine_config()
    engine = SimpleNamespace(vllm_config=config, renderer=SimpleNamespace(tokenizer=tokenizer))
    engine.engine_core = SimpleNamespace(_call_utility_async=None)
    return ServedModel(engine, ServingSettings())


def test_answers_bypass_the_cache_until_a_large_hash_ends(model, tmp_path, large):
    served_model = served(shutil.copytree(model, tmp_path / "copy"))
    assert asyncio.run(served_model.identity()) is None
    large.go.set()
    eventually(lambda: asyncio.run(served_model.identity()))


def test_a_tokenizers_remote_code_is_in_the_key_of_answers(model, tmp_path, monkeypatch):
    source = "class X:\n    get_vocab = dict\n    if False:\n        from .rules import rule"
    write(tmp_path, {"x.py": source, "rules.py": "rule = 1"})
    spec = importlib.util.spec_from_file_location("transformers_modules.x", tmp_path / "x.py")
    monkeypatch.setitem(sys.modules, spec.name, module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)

    def identity():
        return asyncio.run(served(model, module.X()).identity())

    before = identity()
    assert identity() == before
    write(tmp_path, {"rules.py": "rule = 2"})
    assert identity() != before
