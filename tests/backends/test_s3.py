import contextlib
import errno
import itertools
import threading

import pytest

from harness.backends.s3 import S3
from tests.backends import conformance
from tests.backends.s3_relay import RESET, Answer, Relay, error
from tests.backends.support import Prompt

BACKEND = S3

MIB = 1 << 20
THREE_RANGES = [[13 * MIB], [77]]


class TestConformance(
    conformance.AnyTier,
    conformance.UnderADisk,
    conformance.WithAServer,
    conformance.AcrossANetwork,
):
    pass


@pytest.fixture
def relay(backend):
    with contextlib.closing(Relay(backend.port)) as made:
        yield made


@pytest.fixture
def store(fleet, backend, relay):
    """One that goes through the relay."""
    opened = fleet.open(**backend.settings_via(relay.port))
    relay.requests.clear()
    return opened


def stored(fleet, *shape):
    prompt = Prompt(*shape)
    prompt.save(fleet.open())
    return prompt


def test_records_are_named_as_on_a_disk(fleet, backend, workspace):
    Prompt(8).save(fleet.open("Posix|", storage_backends=str(workspace.disk)))
    assert {name: backend.get(name) for name in backend.names()} == {
        f"{file.parent.name}/{file.name}": file.read_bytes() for file in workspace.records()
    }


@pytest.mark.parametrize("tier", ["DS3FS", "Ds3fs"])
def test_ds3fs_with_an_s3_address_is_s3(fleet, backend, tier):
    url = backend.settings()["s3_url"]
    reader = fleet.open(store_pipeline=f"Cache|{tier}", s3_url=None, storage_backends=url)
    assert stored(fleet, 4).served_by(reader) == {"S3"}


def test_connections_are_kept(store, relay):
    for prompt in [Prompt(4) for _ in range(5)]:
        prompt.save(store)
        assert (prompt.hits(store), prompt.served_by(store)) == (4, {"S3"})
    assert len(relay.requests) >= 20
    assert len(relay.connections) == 1


def test_a_long_lookup_asks_for_many_records_at_once_on_kept_connections(fleet, store, relay):
    prompt, crowd = stored(fleet, 200, [[8]], 1), threading.Event()
    assert prompt.hits(store) == 200
    last_names = {request.path for request in relay.requests[-64:]}
    waiting = []

    def hold_until_crowded(request):
        if request.path in last_names:
            waiting.append(request)
            if len(waiting) >= 32:
                crowd.set()
            crowd.wait(20)

    relay.answer = hold_until_crowded
    assert prompt.hits(store) == 200
    assert len({request.connection for request in waiting[:32]}) == 32
    assert len(relay.connections) <= 128 + 8


def test_a_large_record_is_read_in_ranges_at_once_that_may_land_in_any_order(fleet, store, relay):
    prompt, together = stored(fleet, 1, THREE_RANGES), threading.Barrier(3, timeout=20)

    def head_last(request):
        together.wait()
        if request.first_byte == 0:
            threading.Event().wait(0.2)

    relay.answer = head_last
    assert prompt.served_by(store) == {"S3"}
    assert len({request.first_byte for request in relay.requests}) == len(relay.requests) == 3


def test_a_large_record_that_is_cut_short_is_damage(fleet, backend, store):
    prompt = stored(fleet, 1, THREE_RANGES)
    (name,) = backend.names()
    backend.put(name, backend.get(name)[: 5 * MIB])
    assert prompt.load(store).tolist() == [-errno.EBADMSG]
    assert backend.names() == []


def test_what_is_there_is_not_uploaded_again(fleet, store, relay):
    stored(fleet, 8).save(store)
    assert [request.method for request in relay.requests] == ["HEAD", "HEAD"]


def test_a_record_that_another_host_stores_first_is_kept(fleet, backend, store, relay):
    prompt = stored(fleet, 4)
    (name,) = backend.names()
    first = backend.get(name)
    relay.answer = lambda request: Answer(404) if request.method == "HEAD" else None
    prompt.source[:] = 7
    prompt.save(store)
    assert (len(relay.seen("PUT")), backend.get(name)) == (1, first)


@pytest.mark.parametrize("status", [501, 400])
def test_a_server_without_conditional_writes_is_asked_for_one_once(fleet, backend, relay, status):
    def refuse_conditions(request):
        return error(status, "NotImplemented") if "If-None-Match" in request.headers else None

    relay.answer, prompt = refuse_conditions, Prompt(8)
    prompt.save(fleet.open(**backend.settings_via(relay.port)))
    assert prompt.served_by(fleet.open()) == {"S3"}
    assert sum("If-None-Match" in request.headers for request in relay.requests) == 1


PASSING_FAULTS = {
    "500": error(500, "InternalError"),
    "503": error(503, "SlowDown"),
    "429": Answer(429),
    "409": error(409, "ConditionalRequestConflict"),
    "reset": RESET,
}


@pytest.mark.parametrize("fault", PASSING_FAULTS)
def test_every_kind_of_request_outlasts_a_passing_fault(backend, store, relay, fault):
    answers = itertools.cycle([PASSING_FAULTS[fault]] * 2 + [None])
    relay.answer, prompt = lambda request: next(answers), Prompt(4)
    prompt.save(store)
    assert (prompt.hits(store), prompt.served_by(store)) == (4, {"S3"})
    store.remove(prompt.layout, prompt.blocks).finish()
    assert backend.names() == []
    assert all(len(relay.seen(method)) >= 3 for method in ("HEAD", "PUT", "GET", "DELETE"))


def test_a_lasting_fault_is_given_up_after_a_few_tries_and_is_not_damage(fleet, store, relay):
    prompt = stored(fleet, 4)
    relay.answer = lambda request: error(503, "SlowDown")
    assert (prompt.load(store) == -errno.EIO).all()
    assert [request.method for request in relay.requests] == ["GET"] * 6


def test_a_connection_that_falls_silent_is_replaced(fleet, backend, relay):
    prompt, done = stored(fleet, 4), threading.Event()
    store = fleet.open(**backend.settings_via(relay.port), timeout_ms=7500)
    relay.requests.clear()
    relay.answer = lambda request: len(relay.requests) == 1 and done.wait(60) and RESET
    assert prompt.served_by(store) == {"S3"}
    done.set()


def cut_after(count):
    def cut(request):
        answer = request.forward()
        answer.cut_at = count
        return answer

    return cut


def test_a_read_that_is_cut_again_and_again_resumes_where_it_stopped(fleet, store, relay):
    prompt, relay.answer = stored(fleet, 4), cut_after(50_001)
    assert prompt.served_by(store) == {"S3"}
    assert [request.first_byte for request in relay.requests] == [*range(0, 440_000, 50_001)]


def test_a_compressed_record_is_one_request(fleet, store, relay):
    assert stored(fleet, 4).served_by(store) == {"S3"}
    assert [request.first_byte for request in relay.requests] == [0]


def test_an_object_that_is_replaced_during_a_read_is_a_miss_and_is_kept(
    fleet, backend, store, relay
):
    prompt, theirs = Prompt(4), Prompt(4)
    theirs.blocks = prompt.blocks
    theirs.save(fleet.open())
    (name,) = backend.names()
    replacement = backend.get(name)
    backend.delete(name)
    prompt.save(fleet.open())
    relay.answer = lambda request: (
        backend.put(name, replacement) if request.first_byte else cut_after(50_000)(request)
    )
    assert (prompt.load(store) == -errno.ENOENT).all()
    assert (store.stats().damaged_records, backend.names()) == (0, [name])


def test_a_server_that_ignores_ranges_does_not_pass_for_damage(fleet, backend, store, relay):
    small, large = stored(fleet, 4), stored(fleet, 1, THREE_RANGES)
    relay.answer = lambda request: request.headers.__delitem__("Range")
    assert small.served_by(store) == {"S3"}
    assert large.load(store).tolist() == [-errno.EPROTO]
    assert len(backend.names()) == 2
