"""What the `ucm` command must do on every remote tier that it can list."""

from contextlib import closing
from dataclasses import replace

from harness.workspace import temporary_workspace
from tests.backends.support import Prompt
from tests.python.test_follower import until
from ucm._core import Store
from ucm._ids import tenant_tag
from ucm._inspection.follower import Follower
from ucm._settings.config import read_config

LLAMA, QWEN = b"\x11" * 16, b"\x22" * 16


def saved(store, namespace, records, block_bytes=5000, salt=None):
    prompt = Prompt(records, [[block_bytes], [77]], 1)
    prompt.blocks = replace(prompt.blocks, namespace=namespace, tenant=tenant_tag(salt))
    prompt.save(store)
    return prompt


def hits(store, prompt):
    return int((store.lookup(prompt.layout, prompt.blocks).results() >= 0).sum())


def assert_doctor_says_read_only(outcome, tier):
    (check,) = (each for each in outcome.json["checks"] if each["name"] == tier)
    assert (outcome.code, check["status"]) == (0, "warning")
    assert "is read-only: it serves hits" in check["finding"]


class AnyRemoteTier:
    def test_another_host_follows_a_tenants_erasure(self, fleet, backend, run, tmp_path):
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
                assert hits(store, kept) == 2
                assert run("stat", "--json").tiers[backend.tier]["records"] == 2
