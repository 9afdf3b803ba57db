"""The `ucm` command on a bucket."""

import json
import os

from harness.backends.s3 import BUCKET, S3
from tests.backends.cli_conformance import LLAMA, QWEN, AnyRemoteTier, hits, saved

BACKEND = S3


class TestConformance(AnyRemoteTier):
    pass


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
