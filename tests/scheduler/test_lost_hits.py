"""A start, and `ucm stat`, name what has changed since the store's records were saved."""

import json
import re
import threading

import pytest
import vllm

from harness.cli import ucm, write_config
from tests.scheduler.models import Layer
from tests.scheduler.script import prompt_of
from tests.scheduler.test_hit_stats import outcome
from ucm._inspection import lost_hits
from ucm._metrics import registry
from ucm._metrics.catalogue import Kind
from ucm._sizes import size_text
from ucm.integration.vllm._connector.connector_stats import IDLE_CALL

PROMPT = prompt_of("lost", 75)
SAYS = "some KV of this model cannot hit: "


def said(log):
    for thread in threading.enumerate():
        if thread.name == "ucm-note":
            thread.join()
    lines = [each.removeprefix(SAYS) for each in log.messages if each.startswith(SAYS)]
    log.clear()
    return lines


def impairments():
    handles = {
        reason: registry.series(Kind.GAUGE, "cache_impaired", reason)
        for reason in ("private", "unusable", "hashing_weights")
    }
    return {name for name, each in handles.items() if registry.read(each, takes=False).values[0]}


def stat(workspace):
    return ucm("stat", "--json", "--config", write_config(workspace))


@pytest.mark.parametrize(
    ("change", "contrast"),
    [
        ({"model": [Layer(block=8)] * 4}, "block size 4; {} has 8"),
        ({"settings": {"chunk_tokens": 32}}, "chunk_tokens 16; {} has 32"),
        ({"settings": {"hash": "md5"}}, "hash sha256; {} has md5"),
        ({"store": {"compression": "int8"}}, "compression none or lossless; {} has int8"),
        ({"pipeline_parallel_size": 2}, "pipeline-parallel stages from layers 0; {} has 0, 2"),
        ({"hf_overrides": {"rms_norm_eps": 0.5}}, "config.rms_norm_eps 1e-06; {} has 0.5"),
        ({"settings": {"weights_id": "b"}}, "weights # (by weights_id); {} has # (by weights_id)"),
    ],
    ids=lambda each: each[:5] if isinstance(each, str) else "",
)
def test_a_change_that_loses_hits_is_named_with_its_size(
    start, workspace, ucm_log, change, contrast
):
    start().run(PROMPT)
    assert said(ucm_log) == []
    engine = start(**change)
    size = size_text(stat(workspace).tiers["Posix"]["bytes"])
    is_within = "chunk" in contrast or "pipeline" in contrast or "block" in contrast
    (line,) = said(ucm_log)
    assert re.sub(r"#\w{8}", "#", line).removeprefix("up to " * is_within) == (
        f"{size} were stored with {contrast.format('this server')}"
    )
    (shown,) = stat(workspace).json["differences"]
    assert shown.endswith(line.replace("this server", "the latest server"))
    assert engine.run(PROMPT) <= 16


def test_an_upgrade_of_vllm_is_named(start, ucm_log, monkeypatch):
    start().run(PROMPT)
    now = ".".join(vllm.__version__.split(".")[:2])
    for module in ("namespaces", "description"):
        monkeypatch.setattr(f"ucm.integration.vllm._identity.{module}.minor_version", lambda: "9.9")
    assert start().run(PROMPT) == 0
    assert [each.partition(" with ")[2] for each in said(ucm_log)] == [
        f"vLLM {now}; this server has 9.9"
    ]


@pytest.mark.parametrize(
    ("before", "after", "complaint"),
    [
        ("", "a", r"with encryption off; this server has key \w{12}$"),
        ("a", "b", r"with encryption key (\w{12}); this server has key (?!\1)\w{12}$"),
        ("ab", "b", r"with encryption key \w{12} or (key \w{12}); this server has \1$"),
        ("a", "ba", None),
        ("ba", "b", None),
    ],
)
def test_a_key_that_misses_is_named_by_its_id(start, workspace, ucm_log, before, after, complaint):
    def hits_with(keys):
        (file := workspace.root / f"keys-{keys}").write_text("\n".join(key * 64 for key in keys))
        return start(store={"encryption_key_file": str(file)} if keys else {}).run(PROMPT)

    hits_with(before)
    assert hits_with(after) == (0 if complaint else 72)
    assert [bool(re.search(complaint, each)) for each in said(ucm_log)] == [True] * bool(complaint)
    assert "a" * 12 not in next(workspace.disk.glob("*/*.model")).read_text()


@pytest.mark.parametrize("change", [{}, {"max_num_seqs": 4}, {"store": {"compression": "none"}}])
def test_a_change_that_keeps_its_hits_is_not_named(start, workspace, ucm_log, change):
    start().run(PROMPT)
    assert start(**change).run(PROMPT) == 72
    assert said(ucm_log) == stat(workspace).json["differences"] == []


@pytest.mark.parametrize(("model", "hits"), [("state hybrid", 0), ("latent", 72)])
def test_tensor_parallelism_is_named_only_where_it_loses_hits(start, ucm_log, model, hits):
    start(model).run(PROMPT)
    assert start(model, tensor_parallel_size=2).run(PROMPT) == hits
    assert ["tensor-parallel" in each for each in said(ucm_log)] == ([] if hits else [True])


def test_a_note_has_no_text_that_could_be_secret(start, workspace, ucm_log):
    secret = {"hf_overrides": {"access": "hunter2", "urls": ["s3://u:hunter2@h"]}}
    start(**secret, settings={"weights_id": "hunter2"})
    said(ucm_log)
    (note,) = workspace.disk.glob("*/*.model")
    assert "config.access" in note.read_text()
    assert "hunter2" not in note.read_text()


def test_a_note_of_an_older_release_still_opens(start, workspace, ucm_log):
    start().run(PROMPT)
    said(ucm_log)
    (note,) = workspace.disk.glob("*/*.model")
    names = json.loads(note.read_text())["names"]
    note.write_text(json.dumps({"names": names, "dtype": "float16", "time": 1700000000}))
    assert stat(workspace).tiers["Posix"]["models"][0]["names"] == names
    start(settings={"hash": "md5"})
    assert said(ucm_log)[0].endswith("stored by an older UCM, which kept no note of its settings")


def test_a_start_waits_for_no_scan_and_samples_a_large_store(start, ucm_log, monkeypatch):
    start().run(PROMPT)
    go, sizes = threading.Event(), lost_hits._sizes
    monkeypatch.setattr(lost_hits, "_sizes", lambda *given: go.wait(60) and sizes(*given))
    monkeypatch.setattr(lost_hits, "_SAMPLE_RECORDS", 1)
    engine = start(settings={"hash": "md5"})
    assert SAYS not in ucm_log.text
    go.set()
    assert said(ucm_log)[0].startswith("about ")
    assert engine.run(PROMPT) == 0


def test_a_private_cache_has_its_own_miss_reason_and_gauge(start, ucm_log):
    start().run(PROMPT)
    assert impairments() == set()
    engine = start(settings={"weights_id": None}, load_format="dummy")
    assert impairments() == {"private"}
    assert outcome(engine, PROMPT) == {"private": 72, "tail": 3}
    assert outcome(engine, PROMPT) == {"Cache": 72, "tail": 3}
    assert said(ucm_log)[0].endswith("this server has unknown, and private to one run")


def test_a_cache_is_unusable_while_vllm_holds_kv_of_replaced_weights(start):
    engine = start()
    engine.run(PROMPT)
    engine.update_weights()
    missed = registry.series(Kind.COUNTER, "missed_tokens", "unusable")
    name = engine.add(prompt_of("after", 20))
    engine.scheduler.connector.get_kv_connector_stats = lambda: None
    engine.workers[0].connector.get_kv_connector_stats = lambda: None
    engine.step_until(lambda: name not in engine.live)
    assert (impairments(), registry.read(missed, takes=True).values) == ({"unusable"}, [20])
    engine.drain()
    assert engine.core.reset_prefix_cache()
    assert impairments() == {"private"}


def test_an_engine_gives_its_metrics_without_a_step_only_while_it_is_idle(start):
    engine = start()
    take = getattr(engine.core, IDLE_CALL)
    engine.add(PROMPT)
    registry.update("blended_tokens", 5)
    assert take() == {}
    engine.drain()
    registry.update("blended_tokens", 7)
    assert ["blended_tokens", Kind.COUNTER, "", [7]] in take()["scheduler-0"]
