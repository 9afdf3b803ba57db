"""The `ucm` command on Valkey."""

import os

from harness.backends.valkey import PREFIX, Valkey
from tests.backends.cli_conformance import LLAMA, QWEN, AnyRemoteTier, hits, saved

BACKEND = Valkey


class TestConformance(AnyRemoteTier):
    pass


def test_records_are_listed_and_purged_by_model_and_age_and_nothing_else_is(fleet, backend, run):
    store, client = fleet.open("Cache|"), backend.server.client
    llama, qwen = saved(store, LLAMA, 3), saved(store, QWEN, 2)
    name = backend.names()[0]
    foreign = [name, f"{PREFIX}{name}.txt", f"{PREFIX}{'x' * 32}", f"{PREFIX}more:v1:{name}"]
    client.mset(dict.fromkeys(foreign, "not ours"))
    tiers = run("stat", "--json").tiers
    assert tiers.keys() == {"Cache", "Valkey"}
    for tier in tiers.values():
        found = [(each["namespace"], each["records"]) for each in tier["models"]]
        assert (found, tier["damaged"]) == ([(LLAMA.hex(), 3), (QWEN.hex(), 2)], 0)
    for flags, left in (
        (["--older-than", "1h"], (3, 2)),
        (["--model", LLAMA.hex()], (0, 2)),
        (["--older-than", "0s"], (0, 0)),
    ):
        assert run("purge", *flags, "--yes").code == 0
        assert (hits(store, llama), hits(store, qwen)) == left
    assert sorted(key.decode() for key in client.keys("*")) == sorted(foreign)


def test_verify_reads_a_value_to_its_end_and_counts_as_no_use(fleet, backend, run):
    saved(fleet.open("Cache|"), LLAMA, 2, 9 << 20)
    (name, sound), client = backend.names(), backend.server.client
    content = bytearray(backend.get(name))
    content[-8192] ^= 1
    backend.put(name, bytes(content))
    client.restore(PREFIX + sound, 0, client.dump(PREFIX + sound), replace=True, idletime=1000)
    outcome = run("verify", "--remove", "--json")
    assert (outcome.code, outcome.tiers["Valkey"]["damaged_records"]) == (1, [PREFIX + name])
    assert backend.names() == [sound]
    assert client.object("idletime", PREFIX + sound) >= 1000


def test_a_listing_goes_past_its_first_page(backend, run):
    backend.server.client.mset({PREFIX + os.urandom(16).hex(): "" for _ in range(2500)})
    assert run("purge", "--all", "--yes", "--json").tiers["Valkey"]["damaged"] == 2500
    assert backend.names() == []


def test_doctor_and_bench_leave_no_key(backend, run):
    doctor = run("doctor", max_age="1h")
    assert doctor.code == run("bench", "--size", "1MiB", "--rounds", 1).code == 0
    assert "max_age" not in doctor.out
    assert backend.server.client.keys() == []


def test_a_purge_says_that_a_server_is_down(backend, run):
    backend.kill()
    try:
        outcomes = [run("purge", *flags, "--yes") for flags in (["--all"], ["--cache-salt", "a"])]
    finally:
        backend.restart()
    assert [(each.code, "Valkey: NOT purged" in each.out) for each in outcomes] == [(3, True)] * 2
