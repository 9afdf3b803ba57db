"""A cluster, over TLS."""

import errno
import json

from harness.backends.valkey import ValkeyCluster
from harness.cli import ucm
from tests.backends import conformance
from tests.backends.support import Prompt, eventually
from tests.backends.test_valkey import configured

BACKEND = ValkeyCluster


class TestConformance(conformance.AnyTier):
    pass


def small_records(store):
    prompt = Prompt(60, [[5000]], 1)
    prompt.save(store)
    return prompt


def found(prompt, store):
    return int((store.lookup(prompt.layout, prompt.blocks).results() >= 0).sum())


def redirections(backend):
    errors = [server.client.info("errorstats") for server in backend.primaries]
    return sum(each.get("errorstat_MOVED", {"count": 0})["count"] for each in errors)


def run(fleet, workspace, *arguments):
    (file := workspace.root / "ucm.json").write_text(json.dumps(fleet.config()))
    return ucm(*arguments, "--json", "--config", file)


def test_each_command_goes_straight_to_the_node_that_has_its_key(fleet, backend):
    before, store = redirections(backend), fleet.open()
    prompt = small_records(store)
    assert (prompt.hits(store), prompt.served_by(store)) == (60, {"Valkey"})
    assert all(server.names() for server in backend.primaries)
    assert redirections(backend) == before


def test_a_record_hits_while_its_slot_moves_and_afterwards(fleet, backend):
    store = fleet.open()
    prompt = small_records(store)
    with backend.moving(backend.names()[0]):
        assert (prompt.hits(store), prompt.served_by(store)) == (60, {"Valkey"})
    assert (prompt.hits(store), prompt.served_by(store)) == (60, {"Valkey"})
    before = redirections(backend)
    assert (prompt.hits(store), redirections(backend)) == (60, before)


def test_the_commands_cover_every_node_and_say_when_a_slot_is_moving(fleet, backend, workspace):
    small_records(fleet.open())
    assert run(fleet, workspace, "verify").tiers["Valkey"]["records"] == 60
    with backend.moving(backend.names()[0]):
        outcome = run(fleet, workspace, "purge", "--all", "--yes")
    assert (outcome.code, "moving slots" in outcome.out) == (3, True)
    small_records(fleet.open())
    assert (run(fleet, workspace, "purge", "--all", "--yes").code, backend.names()) == (0, [])


def test_doctor_names_any_node_that_never_evicts(fleet, backend, workspace):
    for node in backend.primaries:
        with configured(node, maxmemory=0):
            checks = run(fleet, workspace, "doctor").json["checks"]
        (check,) = (each for each in checks if each["name"] == "Valkey")
        assert (check["status"], check["fix"][:17]) == ("problem", "give it maxmemory")
        assert f":{node.port} has no maxmemory" in check["finding"]


def test_a_node_that_hangs_costs_only_its_own_records(fleet, backend):
    store = fleet.open(timeout_ms=3000)
    prompt, node = small_records(store), backend.primaries[1]
    theirs = len(node.names())
    with node.paused():
        assert found(prompt, store) == 60 - theirs
    eventually(lambda: found(prompt, store) == 60)


def test_a_replica_takes_over_from_the_very_node_that_the_address_names(fleet, backend, workspace):
    dying, store = backend.primaries[0], fleet.open()
    replica, prompt = backend.add_replica(dying), small_records(store)
    theirs = len(dying.names())
    eventually(lambda: replica.client.dbsize() == theirs)
    dying.close()
    try:
        assert found(prompt, store) == 60 - theirs
        results = prompt.load(store)
        assert set(results[results < 0]) <= {-errno.ECONNREFUSED, -errno.ENOENT}
        assert (results < 0).sum() == theirs
    finally:
        backend.promote(replica, dying)
    eventually(lambda: found(prompt, store) == 60, 20)
    assert prompt.served_by(store) == small_records(store).served_by(store) == {"Valkey"}
