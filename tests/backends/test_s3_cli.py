"""The `ucm` command on a bucket."""

import json
import os
from contextlib import closing
from dataclasses import replace

import pytest

from harness.backends.s3 import BUCKET, S3
from harness.cli import ucm
from harness.workspace import temporary_workspace
from tests.backends.support import Prompt
from tests.python.test_follower import until
from ucm._core import Store
from ucm._ids import tenant_tag
from ucm._inspection.follower import Follower
from ucm._settings.config import read_config

BACKEND = S3
LLAMA, QWEN = b"\x11" * 16, b"\x22" * 16


@pytest.fixture
def run(fleet, workspace):
    """With the settings of the first store that the fleet opens."""
    first = fleet.config("Cache|")

    def with_config(*arguments, **more):
        file = workspace.root / "ucm.json"
        file.write_text(json.dumps({"ucm_connector_config": first | more}))
        return ucm(*arguments, "--config", file)

    return with_config


def saved(store, namespace, records, block_bytes=5000, salt=None):
    prompt = Prompt(records, [[block_bytes], [77]], 1)
    prompt.blocks = replace(prompt.blocks, namespace=namespace, tenant=tenant_tag(salt))
    prompt.save(store)
    return prompt


def hits(store, prompt):
    return int((store.lookup(prompt.layout, prompt.blocks).results() >= 0).sum())


def test_a_bucket_is_listed_and_purged_by_model_and_age(fleet, backend, run):
    place = {"s3_url": f"s3://{BUCKET}/a b/é&c+d"}
    store = fleet.open("Cache|", **place)
    llama, qwen = saved(store, LLAMA, 3), saved(store, QWEN, 2)
    record = min(backend.keys("a b/"))
    folder, name = record.rsplit("/", 1)
    foreign = [f"{record}.txt", f"{folder}/more/{name[:3]}/{name}"]
    for key in foreign:
        backend.boto.put_object(Bucket=BUCKET, Key=key, Body=b"not ours")
    for tier in run("stat", "--json", **place).tiers.values():
        found = [(each["namespace"], each["records"]) for each in tier["models"]]
        assert (found, tier["damaged"]) == ([(LLAMA.hex(), 3), (QWEN.hex(), 2)], 0)
    for flags, left in (
        (["--older-than", "1h"], (3, 2)),
        (["--model", LLAMA.hex()], (0, 2)),
        (["--older-than", "0s"], (0, 0)),
    ):
        assert run("purge", *flags, "--yes", **place).code == 0
        assert (hits(store, llama), hits(store, qwen)) == left
    assert [key for key in backend.keys("a b/") if not key.endswith("probe")] == sorted(foreign)


def test_verify_reads_an_object_to_its_end(fleet, backend, run):
    saved(fleet.open("Cache|"), LLAMA, 2, 9 << 20)
    name, sound = backend.names()
    content = bytearray(backend.get(name))
    content[-8192] ^= 1
    backend.put(name, bytes(content))
    outcome = run("verify", "--remove", "--json")
    assert outcome.code == 1
    assert outcome.tiers["S3"]["damaged_records"] == [f"s3://{BUCKET}/fleet/ucm-v1/{name}"]
    assert backend.names() == [sound]


def test_a_listing_goes_past_its_first_page(backend, run):
    for _ in range(1001):
        backend.put(f"abc/abc{os.urandom(15).hex()[:29]}", b"")
    assert run("purge", "--all", "--yes", "--json").tiers["S3"]["damaged"] == 1001
    assert backend.names() == []


def test_doctor_and_bench_leave_no_record_and_wrong_keys_are_named(backend, run, monkeypatch):
    assert run("doctor").code == run("bench", "--size", "1MiB", "--rounds", 1).code == 0
    assert backend.names() == []
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    outcome = run("purge", "--all", "--yes")
    assert outcome.code == 3
    assert "S3: NOT purged" in outcome.out
    assert run("doctor").code == 1


def test_another_host_follows_a_tenants_erasure_through_the_bucket(fleet, backend, run, tmp_path):
    with temporary_workspace() as place:
        config = fleet.config("Cache|") | {"cache_directory": str(place.pools)}
        settings = read_config({"ucm_connector_config": config}).store
        with (
            closing(Follower(settings, tmp_path / "answers")) as follower,
            closing(Store(settings)) as store,
        ):
            follower.start()
            erased, kept = (saved(store, LLAMA, 2, salt=salt) for salt in ("acme", "other"))
            assert run("purge", "--cache-salt", "acme", "--yes").code == 0
            until(lambda: hits(store, erased) == 0)
            assert (hits(store, kept), run("stat", "--json").tiers["S3"]["records"]) == (2, 2)


def test_doctor_names_a_lifecycle_rule_that_covers_the_records(fleet, backend, run):
    place = {"s3_url": f"s3://{BUCKET}/c d/é/"}
    saved(fleet.open("Cache|", **place), LLAMA, 1)
    assert "lifecycle" not in run("doctor", **place).out
    checks = run("doctor", "--json", max_age="36h", **place).json["checks"]
    (fix,) = (each["fix"] for each in checks if each["name"] == "max_age, S3")
    rule = json.loads(fix.partition(": ")[2])
    backend.boto.put_bucket_lifecycle_configuration(
        Bucket=BUCKET, LifecycleConfiguration={"Rules": [rule]}
    )
    backend.boto.delete_bucket_lifecycle(Bucket=BUCKET)
    covered = {key.startswith(rule["Filter"]["Prefix"]) for key in backend.keys("c d/")}
    assert (rule["Expiration"], covered) == ({"Days": 2}, {True})
