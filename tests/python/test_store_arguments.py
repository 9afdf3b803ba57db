"""Whatever is passed to the V0 and V1 stores gives a result or an error that names its cause."""

import gc
import inspect
import weakref

import numpy as np
import pytest
import torch

from ucm.store.factory import UcmConnectorFactory
from ucm.store.factory_v1 import UcmConnectorFactoryV1

PAGE = torch.zeros(256)
ID = bytes(16)


ODD_ITEMS = [
    *(None, -1, 1 << 62, 1 << 70, 1.5, object(), b"short", {}, np.zeros(256, np.float32)),
    *(torch.zeros(3), torch.zeros(512)[::2], torch.zeros(256, device="meta")),
    torch.ones(16, 16).to_sparse(),
]
SOUND_CALLS = {
    "V1": {
        "lookup": ([ID],),
        "lookup_on_prefix": ([ID],),
        "lookup_on_reverse": ([ID],),
        "prefetch": ([ID],),
        "dump": ([ID], [0], [[PAGE]]),
        "load": ([ID], [0], [[PAGE]]),
        "dump_data": ([ID], [0], [[PAGE.data_ptr()]]),
        "load_data": ([ID], [0], [[PAGE.data_ptr()]]),
    },
    "V0": {
        "create": (["id"],),
        "lookup": (["id"],),
        "prefetch": (["id"],),
        "commit": (["id"],),
        "dump": (["id"], [0], [PAGE]),
        "load": (["id"], [0], [PAGE]),
        "dump_data": (["id"], [0], [PAGE.data_ptr()], [1024]),
        "fetch_data": (["id"], [0], [PAGE.data_ptr()], [1024]),
    },
}


def open_store(interface, **config):
    if interface == "V0":
        sizes = {"role": "worker", "device": -1, "kv_block_size": 2048, "io_size": 1024}
        return UcmConnectorFactory.create_connector("UcmNfsStore", sizes | config)
    sizes = {"device": "host", "block_size": 2048, "shard_size": 1024}
    return UcmConnectorFactoryV1.create_connector("UcmPipelineStore", sizes | config)


@pytest.fixture(params=SOUND_CALLS)
def interface(request):
    return request.param


@pytest.fixture
def store(interface, workspace):
    made = open_store(interface, **workspace.store_config(cache_buffer_capacity_gb="2MiB"))
    yield made
    made.close()


def spoilings(sound):
    """Each odd thing, alone and in lists; then the argument with a level too few or too many."""
    for odd in ODD_ITEMS:
        yield from (odd, [odd], [[odd]])
    yield from ([sound], "text")
    if not isinstance(sound[0], int):
        yield sound[0]


def test_every_argument_of_every_method_is_checked(interface, store):
    for name, sound in SOUND_CALLS[interface].items():
        getattr(store, name)(*sound)
        for place in range(len(sound)):
            odd_ones = [*spoilings(sound[place]), *([[], sound[place] * 2] if sound[1:] else [])]
            for odd in odd_ones:
                if len(sound) == 1 and isinstance(odd, dict):
                    continue  # no ids at all
                with pytest.raises(ValueError, match=r"\w+ \w+") as refusal:
                    getattr(store, name)(*sound[:place], odd, *sound[place + 1 :])
                assert isinstance(refusal.value, RuntimeError), (name, place, odd)


def test_the_sweep_covers_every_method_that_takes_ids(interface, store):
    methods = inspect.getmembers(store, inspect.ismethod)
    assert set(SOUND_CALLS[interface]) == {
        name
        for name, method in methods
        if name[0] != "_" and "block_ids" in inspect.signature(method).parameters
    }


def test_what_is_not_a_task_of_this_store_is_refused(interface, store):
    other = open_store(interface, store_pipeline="Empty")
    for odd in (*ODD_ITEMS, other.dump(*SOUND_CALLS[interface]["dump"])):
        if interface == "V0":
            assert (store.wait(odd), store.check(odd)) == (-1, (-1, False))
            continue
        for method in (store.wait, store.check):
            with pytest.raises(ValueError, match="not this store's"):
                method(odd)
    other.close()


def test_an_odd_config_or_size_is_refused(interface):
    sizes = ("kv_block_size", "io_size") if interface == "V0" else ("block_size", "tensor_size")
    for odd in (-1, 1 << 70, 1.5, object(), b"short", {"a": 1}, [1024]):
        for key in (*sizes, "timeout_ms", "store_pipeline"):
            with pytest.raises(ValueError, match=r"\w+ \w+") as refusal:
                open_store(interface, **{"store_pipeline": "Empty", key: odd})
            assert isinstance(refusal.value, RuntimeError), (key, odd)
    factory = UcmConnectorFactory if interface == "V0" else UcmConnectorFactoryV1
    for name, config in (("UcmNfsStore", None), ("UcmNfsStore", []), (None, {}), ([], {})):
        with pytest.raises(ValueError, match=r"map of settings|no connector is named"):
            factory.create_connector(name, config)


def test_an_event_is_one_whole_number():
    store = open_store("V1", store_pipeline="Empty")
    for odd in (-1, 1 << 70, 1.5, "event", [1, 2]):
        with pytest.raises(ValueError, match="prerequisite_handle"):
            store.dump_data(*SOUND_CALLS["V1"]["dump_data"], odd)
    store.close()


def test_a_tensor_whose_storage_was_freed_is_refused(interface, store):
    ids, indexes, _ = SOUND_CALLS[interface]["load"]
    tensors = [torch.zeros(256)]
    tensors[0].untyped_storage().resize_(16)
    with pytest.raises(ValueError, match="storage was freed"):
        store.load(ids, indexes, tensors if interface == "V0" else [tensors])


def test_ids_may_come_from_a_generator(interface, store):
    (ids,) = SOUND_CALLS[interface]["lookup"]
    assert store.lookup(block_id for block_id in ids) == [False]


def test_a_task_keeps_its_tensors_though_the_caller_empties_its_list(interface, store):
    row = [torch.ones(256)]
    tensor = weakref.ref(row[0])
    ids, indexes, _ = SOUND_CALLS[interface]["dump"]
    task = store.dump(ids, indexes, row if interface == "V0" else [row])
    row.clear()
    gc.collect()
    assert tensor() is not None
    store.wait(task)


def test_memory_at_any_alignment_makes_the_round_trip(workspace):
    config = workspace.store_config(store_pipeline="Cache", cache_buffer_capacity_gb="2MiB")
    store = open_store("V1", **config)
    source = np.random.default_rng(0).integers(0, 256, 4096, np.uint8)
    for shift in (1, 7, 33):
        target, ids = np.zeros(4096, np.uint8), [bytes([shift]) * 16]
        store.wait(store.dump_data(ids, [], [source.ctypes.data + shift + np.array([0, 1024])]))
        store.wait(store.load_data(ids, [], [target.ctypes.data + 3 + np.array([0, 1024])]))
        assert (target[3:2051] == source[shift : shift + 2048]).all()
        assert not target[:3].any()
        assert not target[2051:].any()
    store.close()
