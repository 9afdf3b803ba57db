import errno
import socket
import threading
import time
from contextlib import closing, contextmanager

import pytest

from harness.backends.valkey import PREFIX, Server, Valkey
from tests.backends import conformance
from tests.backends.support import Prompt, eventually
from ucm._errors import StoreError

BACKEND = Valkey


class TestConformance(
    conformance.AnyTier,
    conformance.UnderADisk,
    conformance.WithAServer,
    conformance.AcrossANetwork,
):
    pass


@contextmanager
def configured(server, **changes):
    changes = {name.replace("_", "-"): value for name, value in changes.items()}
    before = server.client.config_get(*changes)
    try:
        for name, value in changes.items():
            server.client.config_set(name, value)
        yield
    finally:
        for name, value in before.items():
            server.client.config_set(name, value)


class Relay:
    """Leads each new connection to `port`. It counts round trips, and can cut an answer short."""

    def __init__(self, port):
        self.port, self.round_trips, self.bytes_left = port, 0, float("inf")
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.own_port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        while True:
            try:
                client, _ = self._listener.accept()
            except OSError:
                return
            threading.Thread(target=self._serve, args=[client], daemon=True).start()

    def _serve(self, client):
        """A question has ended once its client has been silent for a while."""
        client.settimeout(0.02)
        with client, socket.create_connection(("127.0.0.1", self.port), 0.02) as server:
            while (question := self._all_from(client)) is not None:
                self.round_trips += bool(question) and b"TOUCH" not in question
                server.sendall(question)
                answer = self._all_from(server) or b""
                client.sendall(answer[: min(self.bytes_left, len(answer))])
                if len(answer) > self.bytes_left:
                    return

    @staticmethod
    def _all_from(source):
        data = b""
        try:
            while more := source.recv(1 << 20):
                data += more
        except TimeoutError:
            return data
        except ConnectionError:
            pass
        return None

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()


@pytest.fixture
def relay(backend):
    with closing(Relay(backend.port)) as made:
        yield made


def test_a_value_is_the_record_as_on_a_disk(fleet, backend, workspace):
    Prompt(8).save(fleet.open("Posix|", storage_backends=str(workspace.disk)))
    assert {name: backend.get(name) for name in backend.names()} == {
        file.name: file.read_bytes() for file in workspace.records()
    }


def test_a_thousand_ids_are_looked_up_in_two_round_trips_at_most(fleet, backend, relay):
    prompt = Prompt(1000, [[8]], 1)
    prompt.save(fleet.open())
    reader = fleet.open(**backend.settings_via(relay.own_port))
    relay.round_trips = 0
    assert prompt.hits(reader) == 1000
    assert 1 <= relay.round_trips <= 2


def test_a_connection_that_is_cut_within_a_record_gives_a_miss(fleet, backend, relay):
    prompt = Prompt(4)
    prompt.save(fleet.open())
    reader = fleet.open(**backend.settings_via(relay.own_port))
    relay.bytes_left = 200_000
    assert (prompt.load(reader) == -errno.ECONNRESET).all()
    relay.bytes_left = float("inf")
    assert prompt.served_by(reader) == {"Valkey"}


def test_connections_that_the_server_has_closed_cost_no_miss(fleet, backend):
    prompt, store = Prompt(16), fleet.open()
    for work in (prompt.save, prompt.served_by):
        backend.server.run("CLIENT", "KILL", "TYPE", "normal")
        work(store)
    backend.server.run("CLIENT", "KILL", "TYPE", "normal")
    assert prompt.hits(store) == 16


def test_prefixes_and_databases_keep_stores_apart(fleet, backend):
    prompt, url = Prompt(4), backend.settings()["valkey_url"]
    prompt.save(fleet.open("Cache|", unique_id="one"))
    assert prompt.served_by(fleet.open("Cache|", unique_id="one")) == {"Cache"}
    for place in ({"valkey_prefix": "team:a"}, {"valkey_url": f"{url}/3"}):
        other = fleet.open("Cache|", unique_id="one", **place)
        assert prompt.hits(other) == 0
        prompt.save(other)
        assert prompt.served_by(fleet.open(**place)) == {"Valkey"}
    assert len(backend.names()) == 1


def test_a_key_of_another_type_is_a_miss_and_is_mended(fleet, backend):
    prompt, store = Prompt(4), fleet.open()
    prompt.save(store)
    (name,) = backend.names()
    backend.delete(name)
    backend.server.run("RPUSH", PREFIX + name, "theirs")
    assert (prompt.load(store) < 0).all()
    prompt.save(store)
    assert prompt.served_by(fleet.open()) == {"Valkey"}


def test_a_full_server_evicts_records_and_keeps_keys_that_do_not_expire(fleet, backend):
    backend.server.client.set("theirs", "kept")
    with configured(backend.server, maxmemory="12mb"):
        store, prompts = fleet.open(), [Prompt(4) for _ in range(48)]
        for prompt in prompts:
            prompt.save(store)
        assert 0 < sum((prompt.load(store) >= 0).all() for prompt in prompts) < 48
    assert backend.server.client.get("theirs") == b"kept"


def test_a_server_that_others_have_filled_costs_only_the_save(fleet, backend):
    store, prompt = fleet.open("Cache|"), Prompt(4)
    backend.server.client.set("theirs", bytes(16 << 20))
    with configured(backend.server, maxmemory="12mb"):
        prompt.dump(store).finish()
        assert store.flush().wait(30)
        assert (prompt.served_by(store), prompt.hits(fleet.open())) == ({"Cache"}, 0)
    conformance.assert_service_resumes(fleet, store)


@pytest.mark.parametrize(
    ("change", "safe_mib"),
    [({"maxmemory": 0}, 1024), ({"maxmemory": "128mb", "maxmemory_policy": "noeviction"}, 64)],
)
def test_a_server_that_never_evicts_is_used_but_not_filled(fleet, backend, change, safe_mib):
    earlier, client = Prompt(4), backend.server.client
    with configured(backend.server, **change):
        store = fleet.open()
        earlier.save(store)
        for name in range(safe_mib // 64):
            client.setrange(f"theirs {name}", (64 << 20) - 1024, "x")
        with pytest.raises(StoreError, match="no room"):
            Prompt(4).save(store)
        assert (len(backend.names()), earlier.served_by(store)) == (1, {"Valkey"})
        client.delete(*client.keys("theirs *"))
    conformance.assert_service_resumes(fleet, store)


def test_a_hit_in_cache_counts_as_a_use_and_brings_an_evicted_record_back(fleet, backend):
    prompt, store = Prompt(8), fleet.open("Cache|")
    prompt.save(store)
    evicted, idle = names = backend.names()
    backend.delete(evicted)
    client = backend.server.client
    client.restore(PREFIX + idle, 0, client.dump(PREFIX + idle), replace=True, idletime=1000)
    eventually(lambda: prompt.hits(store) == 8 and backend.names() == names, 20)
    assert client.object("idletime", PREFIX + idle) < 100


def test_a_record_expires_max_age_after_its_creation_even_if_stored_again(fleet, backend):
    Prompt(4).save(fleet.open())
    assert backend.server.client.ttl(PREFIX + backend.names()[0]) > 29 * 86400
    backend.clear()
    prompt, store = Prompt(4), fleet.open("Cache|", max_age="1h")
    prompt.save(store)
    (name,) = backend.names()
    expiry = backend.server.client.pexpiretime(PREFIX + name) / 1000
    assert expiry == pytest.approx(time.time() + 3600, abs=30)
    time.sleep(1)
    backend.delete(name)
    eventually(lambda: prompt.hits(store) == 4 and backend.names(), 20)
    assert backend.server.client.pexpiretime(PREFIX + name) / 1000 < expiry + 0.9


def test_after_a_failover_saves_go_to_where_the_address_then_leads(fleet, backend, relay, tmp_path):
    store = fleet.open(**backend.settings_via(relay.own_port))
    Prompt(4, [[8]]).save(store)
    with closing(Server(tmp_path, backend.password)) as successor:
        backend.server.run("REPLICAOF", "127.0.0.1", successor.port)
        relay.port = successor.port
        try:
            eventually(lambda: Prompt(4, [[8]]).dump(store).results().min() >= 0, 20)
        finally:
            backend.server.run("REPLICAOF", "NO", "ONE")
        assert len(successor.names()) == 1
