"""What changes an id and what does not, from vLLM's own configs and requests but with no engine."""

import dataclasses
import json
import shutil
import time
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
import safetensors.torch
import torch
from vllm import SamplingParams
from vllm.engine.arg_utils import EngineArgs
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, MultiModalKwargsItem, PlaceholderRange
from vllm.v1.engine.core import EngineCore
from vllm.v1.request import Request

from tests.engine.support import eventually
from ucm._core import Part
from ucm._ids import split_ids
from ucm._prefix.messages import WorkerInfo
from ucm._settings.config import Options
from ucm.integration.vllm._identity.chains import Chains, RequestChain
from ucm.integration.vllm._identity.namespaces import engine_namespace
from ucm.integration.vllm.ucm_connector import RequestHasher

WORKER_INFO = WorkerInfo([Part(heads=2)], [["a layer"]], ["a format"], {})
TOKENS = list(range(16))


def configure(model, **arguments):
    time.sleep(0.02)  # files from the engine's own instant are in doubt
    arguments = {"dtype": "float32", "enforce_eager": True, **arguments}
    return EngineArgs(model=str(model), **arguments).create_engine_config()


def space(model, options=Options(), info=WORKER_INFO, **arguments):  # noqa: B008
    return engine_namespace(configure(model, **arguments), options, [info]).result().namespace


def test_names_paths_lengths_and_tensor_parallelism_leave_the_namespace(model, tmp_path):
    copy = shutil.copytree(model, tmp_path / "copy")
    half = dataclasses.replace(WORKER_INFO, parts=[Part(heads=1)])
    assert space(model) == space(
        copy, info=half, served_model_name="x", max_model_len=512, tensor_parallel_size=2
    )


def test_whatever_shapes_kv_changes_the_namespace(model, tmp_path):
    copy = shutil.copytree(model, tmp_path / "copy")
    weights = safetensors.torch.load_file(copy / "model.safetensors")
    weights["model.layers.0.self_attn.v_proj.weight"] *= -1
    safetensors.torch.save_file(weights, copy / "model.safetensors")
    spaces = [
        space(model),
        space(copy),
        space(model, dtype="bfloat16"),
        space(model, hf_overrides={"rms_norm_eps": 1e-3}),
        space(model, info=dataclasses.replace(WORKER_INFO, page_formats=["another"])),
        space(model, info=dataclasses.replace(WORKER_INFO, kv_scales={"layer": [0.5, 1.0]})),
        space(model, Options(hash="md5")),
    ]
    assert len(set(spaces)) == len(spaces)


def test_it_counts_which_of_a_folders_weight_files_is_loaded(model, tmp_path):
    def space_with(folder, loaded, spare):
        shutil.copytree(model, folder)
        (folder / "model.safetensors").write_bytes(loaded)
        (folder / "spare.safetensors").write_bytes(spare)
        index = {"weight_map": {"a": "model.safetensors"}}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
        return space(folder)

    one, other = (safetensors.torch.save({"a": torch.tensor([n])}) for n in (1, 2))
    assert (
        space_with(tmp_path / "first", one, other)
        == space_with(tmp_path / "copy", one, other)
        != space_with(tmp_path / "swapped", other, one)
    )


def test_the_models_that_a_config_names_count(model, tmp_path):
    encoder = shutil.copytree(model, tmp_path / "encoder")
    overrides = {"hf_overrides": {"audio_model_id": str(encoder)}}
    before = space(model, **overrides)
    assert space(model, **overrides) == before
    (encoder / "model.safetensors").write_text("{}")
    assert before != space(model, **overrides) == space(model, **overrides)


def test_a_drafters_kv_dtype_and_loader_count(model, ucm_log):
    def space_with(**more):
        drafter = {"method": "draft_model", "model": str(model), "num_speculative_tokens": 2}
        return space(model, speculative_config=drafter | more)

    assert space_with() == space_with() != space_with(kv_cache_dtype="fp8")
    space_with(draft_load_config={"load_format": "dummy"})
    assert "private to this run" in ucm_log.text


def test_unreadable_weights_make_the_cache_private_unless_they_are_named(model, ucm_log):
    assert space(model, load_format="dummy") != space(model, load_format="dummy")
    assert "private to this run" in ucm_log.text
    one, again, other = (
        space(model, Options(weights_id=name), load_format="dummy") for name in "aab"
    )
    assert one == again != other


@pytest.fixture(scope="module")
def config(model):
    return configure(model)


def ids_of(chains, tokens=TOKENS, **extras):
    request = Request("id", tokens, SamplingParams(), None, **extras)
    chain = RequestChain(chains, bytes(16), request)
    eventually(lambda: chain.ids(4) is not None)
    return split_ids(chain.ids(16))


def shared_blocks(left, right):
    return len(set(left) & set(right))


def image(name, pixel):
    place, pixels = PlaceholderRange(offset=9, length=4), MultiModalKwargsItem.dummy()
    pixels["dummy"].data = torch.tensor([pixel])
    return {"mm_features": [MultiModalFeatureSpec(pixels, "image", name, place, name)]}


def test_media_parts_chains_where_it_starts_and_its_name_alone_needs_trust(config):
    def ids_in_a_new_run(options, pixel):
        return ids_of(Chains(config, options, 4), **image("my-pet", pixel))

    cat, dog = (ids_in_a_new_run(Options(), pixel) for pixel in (1, 2))
    text = ids_of(Chains(config, Options(), 4))
    assert (len(cat), shared_blocks(cat, dog), shared_blocks(cat, text)) == (4, 2, 2)
    cat, dog = (ids_in_a_new_run(Options(trust_media_uuids=True), pixel) for pixel in (1, 2))
    assert shared_blocks(cat, dog) == 4


def test_embeddings_and_their_mask_enter_the_ids(config):
    chains = Chains(config, Options(), 4)
    rows = torch.randn(16, 8).bfloat16()
    changed = rows.clone()
    changed[12, 0] += 1
    assert (
        shared_blocks(*(ids_of(chains, None, prompt_embeds=each) for each in (rows, changed))) == 3
    )
    masked = [
        ids_of(
            chains,
            [0] * 16,
            prompt_embeds=rows,
            prompt_is_token_ids=[n == token for n in range(16)],
        )
        for token in (5, 6)
    ]
    assert shared_blocks(*masked) == 1


def write_adapter(folder, weights):
    folder.mkdir(exist_ok=True)
    (folder / "adapter_config.json").write_text("{}")
    (folder / "adapter_model.safetensors").write_bytes(weights)
    return str(folder)


@pytest.fixture(scope="module")
def lora_config(model):
    return configure(model, enable_lora=True)


@pytest.fixture
def with_adapter(lora_config):
    chains = Chains(lora_config, Options(), 4)
    return lambda *adapter: ids_of(chains, lora_request=LoRARequest(*adapter))


def add_adapter(*adapter, meanwhile=lambda: None):
    core = SimpleNamespace(model_executor=SimpleNamespace(add_lora=lambda _: meanwhile()))
    EngineCore.add_lora(core, LoRARequest(*adapter))


def test_adapters_are_known_by_contents_until_their_files_change(with_adapter, tmp_path):
    paths = [
        write_adapter(tmp_path / str(n), weights) for n, weights in enumerate((b"a", b"a", b"b"))
    ]
    one, same, other = (with_adapter(f"name{n}", n + 1, path) for n, path in enumerate(paths))
    assert len(one) == 4
    assert one == same
    assert shared_blocks(one, other) == 0

    write_adapter(tmp_path / "0", b"replaced")
    assert with_adapter("name0", 1, paths[0]) == []
    assert with_adapter("name1", 2, paths[2]) == []
    assert len(with_adapter("fresh", 9, paths[0])) == 4
    assert with_adapter("name0", 9, paths[0]) == []  # vLLM has the old weights' KV by that name


def test_only_the_files_that_vllm_reads_name_an_adapter(with_adapter, tmp_path):
    def ids(number, weights, spare):
        path = write_adapter(tmp_path / str(number), weights)
        Path(path, "adapter_model.bin").write_bytes(spare)
        return with_adapter(path, number, path)

    assert ids(1, b"a", b"b") == ids(2, b"a", b"c") != ids(3, b"b", b"a")


def test_an_adapter_added_in_place_ends_the_chain_of_a_running_request(lora_config, tmp_path):
    old, new = (write_adapter(tmp_path / name, name.encode()) for name in ("old", "new"))
    request = Request("id", TOKENS, SamplingParams(), None, lora_request=LoRARequest("a", 1, old))
    chain = RequestChain(Chains(lora_config, Options(), 4), bytes(16), request)
    eventually(lambda: chain.ids(4))
    add_adapter("a", 1, new)
    assert chain.ids(16) == b""


def test_an_adapter_that_is_read_again_at_every_step_is_not_cached(with_adapter, tmp_path):
    base_model_name, load_inplace = None, True
    assert with_adapter("a", 1, write_adapter(tmp_path, b"a"), base_model_name, load_inplace) == []


def test_an_adapter_that_tensorizer_reads_is_not_cached(lora_config, tmp_path):
    class Tensorized(LoRARequest):
        tensorizer_config_dict: dict | None = None

    request = Tensorized("a", 1, write_adapter(tmp_path, b"a"), tensorizer_config_dict={"a": "b"})
    assert ids_of(Chains(lora_config, Options(), 4), lora_request=request) == []


def test_an_adapter_that_changes_while_it_is_added_is_not_cached(with_adapter, tmp_path):
    path = write_adapter(tmp_path, b"a")
    add_adapter("a", 1, path, meanwhile=lambda: write_adapter(tmp_path, b"b"))
    assert with_adapter("a", 1, path) == []


def test_an_adapter_that_failed_to_be_added_can_be_mended(with_adapter, tmp_path):
    with pytest.raises(FileNotFoundError):
        add_adapter("a", 1, str(tmp_path), meanwhile=(tmp_path / "adapter_config.json").read_text)
    add_adapter("a", 2, write_adapter(tmp_path, b"a"))
    assert len(with_adapter("a", 2, str(tmp_path))) == 4


def test_an_adapter_from_the_hub_is_cached_once_it_has_been_fetched(
    with_adapter, tmp_path, monkeypatch
):
    path = write_adapter(tmp_path, b"a")
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: path)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    assert with_adapter("on use", 1, "someone/adapter") == []
    add_adapter("added", 2, "someone/adapter")
    assert with_adapter("added", 2, "someone/adapter") == with_adapter("local", 3, path) != []


def test_no_adapter_is_cached_if_vllm_adds_them_in_an_unknown_way(
    lora_config, tmp_path, monkeypatch, ucm_log
):
    monkeypatch.setattr(EngineCore, "add_lora", lambda self, several_requests: None)
    request = LoRARequest("a", 1, write_adapter(tmp_path, b"a"))
    assert ids_of(Chains(lora_config, Options(), 4), lora_request=request) == []
    assert "cannot tell when this version of vLLM loads it" in ucm_log.text


def test_a_drafters_lookahead_holds_back_the_last_block(config):
    chains = Chains(config, Options(), 4)
    chains.lookahead = 1
    assert len(ids_of(chains)) == 3
    assert shared_blocks(ids_of(chains), ids_of(chains, [*TOKENS[:8], 99, *TOKENS[9:]])) == 1


def test_the_request_hasher_gives_upstreams_values():
    config = SimpleNamespace(
        model_config=SimpleNamespace(model="m", dtype=torch.bfloat16),
        parallel_config=SimpleNamespace(tensor_parallel_size=2),
    )
    seed = RequestHasher(config, 0)("UCM_HASH_SEED")
    first = RequestHasher(config, 0)((seed, (1, 2, 3, 4)))
    assert first.hex() == "0a8841e227c58fb0431d5d47e155dc95"
    assert RequestHasher(config, 1)(first).hex() == "e46f920b131c96db6d5ffd54a66c2ad5"
