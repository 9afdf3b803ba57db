"""A dense model on SGLang's real server: three starts on one store."""

import json
import shutil
import sys

import pytest

from harness import damage
from harness.cli import ucm
from harness.models import make_model
from harness.workspace import temporary_workspace
from tests.engine.models import make_adapter, rewrite_weights
from tests.sglang.support import PAGE, UCM_SERVE, assert_answer, eventually, prompt_of, serving

PAGES = 1000 // PAGE
HIT = PAGES * PAGE
MODULES = ("q_proj", "v_proj")  # SGLang ignores an adapter of the values alone
KEPT = prompt_of("kept over restarts")


@pytest.fixture(scope="module")
def store():
    with temporary_workspace() as workspace:
        make_model(workspace.root / "model")
        (workspace.root / "adapter").mkdir()
        make_adapter(workspace.root / "adapter", 1, MODULES)
        (workspace.root / "ucm.json").write_text(json.dumps(workspace.settings()))
        yield workspace


def command(store):
    adapters = ["--lora-paths", f"tuned={store.root / 'adapter'}", "--lora-backend", "torch_native"]
    return [*UCM_SERVE, store.root / "model", "--config", store.root / "ucm.json", *adapters]


def save(server, store, prompt, **more):
    """The answer without a hit, and the records that it made."""
    before = set(store.records())
    cold = server.ask_anew(prompt, **more)
    assert cold.loaded == 0
    eventually(lambda: len(set(store.records()) - before) == PAGES)
    return cold, set(store.records()) - before


@pytest.fixture(scope="module")
def first_run(store):
    with serving(command(store), store) as server:
        base, _ = save(server, store, KEPT)
        tuned, _ = save(server, store, KEPT, lora_path="tuned")
        assert tuned.logprobs != pytest.approx(base.logprobs, abs=0.05)
        cold, records = save(server, store, prompt_of("damaged"))
        assert_answer(server.ask_anew(KEPT), base, HIT)
        eventually(lambda: server.metric("hit_tokens", 'tier="Cache"') == HIT)
        assert server.metric("missed_tokens", 'reason="new"') == 3 * HIT
    in_order = sorted(records, key=lambda record: -record.stat().st_mtime_ns)
    return {"base": base, "tuned": tuned, "damaged": (cold, in_order)}


@pytest.fixture(scope="class")
def server(store, first_run):
    with serving(command(store), store) as server:
        yield server


class TestAfterARestart:
    def test_a_prompt_hits_the_disk(self, server, first_run):
        assert_answer(server.ask_anew(KEPT), first_run["base"], HIT)
        eventually(lambda: server.metric("hit_tokens", 'tier="Posix"') == HIT)

    def test_a_damaged_record_is_computed_and_stored_again(self, server, first_run):
        cold, records = first_run["damaged"]
        damage.flip(records[8])
        assert_answer(server.ask_anew(prompt_of("damaged")), cold, 8 * PAGE)
        assert_answer(server.ask_anew(prompt_of("damaged")), cold, HIT)
        eventually(lambda: server.metric("damaged_records") == 1)

    def test_an_adapter_is_known_by_its_contents(self, server, store, first_run):
        assert_answer(server.ask_anew(KEPT, lora_path="tuned"), first_run["tuned"], HIT)
        copy = shutil.copytree(store.root / "adapter", store.root / "copy")
        server.post("/load_lora_adapter", {"lora_name": "copy", "lora_path": str(copy)})
        assert_answer(server.ask_anew(KEPT, lora_path="copy"), first_run["tuned"], HIT)
        server.post("/unload_lora_adapter", {"lora_name": "copy"})
        make_adapter(copy, 2, MODULES)
        server.post("/load_lora_adapter", {"lora_name": "copy", "lora_path": str(copy)})
        save(server, store, KEPT, lora_path="copy")

    def test_an_erased_tenant_is_gone_and_another_is_not(self, server, store):
        prompt = prompt_of("tenants")
        _, erased = save(server, store, prompt, cache_salt="acme")
        cold, _ = save(server, store, prompt, cache_salt="globex")
        assert_answer(server.ask_anew(prompt, cache_salt="acme"), cold, HIT)
        assert (
            ucm("purge", "--config", store.root / "ucm.json", "--cache-salt", "acme", "--yes").code
            == 0
        )
        assert erased.isdisjoint(store.records())
        assert_answer(server.ask_anew(prompt, cache_salt="globex"), cold, HIT)
        assert_answer(server.ask_anew(prompt, cache_salt="acme"), cold, 0)

    def test_stat_names_the_model(self, server, store):
        assert (
            str(store.root / "model")
            in ucm("stat", "--config", store.root / "ucm.json", "--json").out
        )

    def test_nothing_is_cached_once_the_weights_are_replaced(self, server, store):
        other = rewrite_weights(make_model(store.root / "other"), doubled_values)
        assert server.post("/update_weights_from_disk", {"model_path": str(other)})["success"]
        assert server.ask_anew(KEPT).loaded == 0
        server.flush()
        before = server.metric("saved_bytes", 'tier="Cache"')
        server.ask(prompt_of("after the update"))
        server.flush()
        eventually(lambda: server.metric("missed_tokens", 'reason="unusable"') == 2 * HIT)
        assert server.metric("saved_bytes", 'tier="Cache"') == before
        assert server.metric("cache_impaired", 'reason="unusable"') == 1


def doubled_values(weights):
    return {name: each * (1 + ("v_proj" in name)) for name, each in weights.items()}


def test_other_weights_under_the_same_name_miss_with_upstreams_flags(store, first_run):
    rewrite_weights(store.root / "model", doubled_values)
    backend = {
        "backend_name": "unifiedcache",
        "module_path": "ucm.integration.sglang.unifiedcache_store",
        "class_name": "UnifiedCacheStore",
        "kv_connector_extra_config": store.settings()["ucm_connectors"][0],
    }
    launch = [sys.executable, "-m", "sglang.launch_server", "--model-path", store.root / "model"]
    flags = [
        "--page-size",
        PAGE,
        "--enable-hierarchical-cache",
        "--hicache-storage-backend",
        "dynamic",
    ]
    flags += ["--hicache-storage-backend-extra-config", json.dumps(backend)]
    with serving([*launch, *flags], store) as server:
        cold, _ = save(server, store, KEPT)
        assert cold.logprobs != pytest.approx(first_run["base"].logprobs, abs=0.05)
        assert_answer(server.ask_anew(KEPT), cold, HIT)
        eventually(lambda: "were stored with weights #" in server.log())
