import os
import pkgutil
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
import torch

from examples.folder_store import FolderStore
from ucm.store.factory_v1 import UcmConnectorFactoryV1, UcmKVStoreBaseV1
from ucm.store.pipeline.connector import UcmPipelineStore, UcmPipelineStoreBuilder
from ucm.store.pipeline.errors import StoreNotFoundError, StoreUnhealthyError

SIZES = {"tensor_size": 1024, "shard_size": 2048, "block_size": 6144}
IDS = [bytes([n]) * 16 for n in range(4)]


@pytest.fixture
def open_store(workspace):
    stores = []

    def open_store(name="UcmPipelineStore", sizes=SIZES, **more):
        config = workspace.store_config(cache_buffer_capacity_gb="8MiB", unique_id="test")
        config |= {"storage_backends": [workspace.disk], "device": "host", "device_id": 0}
        stores.append(UcmConnectorFactoryV1.create_connector(name, config | sizes | more))
        return stores[-1]

    yield open_store
    for store in stores:
        store.close()


def blocks():
    """Four blocks of three shards of two tensors."""
    return torch.randn(4, 3, 2, 256)


def rows(tensor):
    return [list(row) for row in tensor]


def dump_all(store, source):
    store.wait(store.dump(IDS, [], rows(source.flatten(1, 2))))


def test_a_reverse_lookup_finds_the_last_stored_block(open_store):
    store, absent = open_store(), b"?" * 16
    dump_all(store, blocks())
    assert store.lookup_on_reverse([IDS[0], absent, IDS[2], absent]) == 2
    assert store.lookup_on_reverse([absent]) == store.lookup_on_reverse([]) == -1


def test_a_load_of_an_absent_block_raises_not_found(open_store):
    store = open_store()
    dump_all(store, blocks())
    with pytest.raises(StoreNotFoundError, match="not in the store"):
        store.wait(store.load([*IDS[:3], b"?" * 16], [], rows(blocks().flatten(1, 2))))


def test_a_load_from_a_tier_that_hangs_raises_unhealthy(open_store, workspace, monkeypatch):
    place = ("examples.folder_store", "FolderStore")
    monkeypatch.setitem(UcmConnectorFactoryV1._registry._classes, "Folder", place)
    store = open_store(store_pipeline="Folder", folder=str(workspace.disk), timeout_ms=300)
    answers = threading.Event()
    monkeypatch.setattr(FolderStore, "lookup", lambda _, ids: [answers.wait()] * len(ids))
    monkeypatch.setattr(FolderStore, "load_data", lambda *_: answers.wait())
    try:
        with pytest.raises(StoreUnhealthyError, match="timeout_ms"):
            store.wait(store.load(IDS, [], rows(blocks().flatten(1, 2))))
    finally:
        answers.set()


@pytest.mark.parametrize(
    ("given", "codec", "is_exact"),
    [
        ({"compress_ratio": 16, "data_type": 0}, "int8", False),
        ({"compress_ratio": 32, "data_type": 0}, "lossless", True),
        ({"compress_ratio": 16}, "int8", True),
    ],
)
def test_upstreams_compressing_pipeline_quantises_bf16(open_store, ucm_log, given, codec, is_exact):
    source = torch.randn(len(IDS), 1, 32768).bfloat16()
    sizes = dict.fromkeys(("tensor_size", "shard_size", "block_size"), source[0].nbytes)
    store = open_store(store_pipeline="Cache|Compress|Posix", **sizes, **given)
    store.wait(store.dump(IDS, [], rows(source)))
    store.flush()
    target = torch.zeros_like(source)
    reader = open_store(store_pipeline="Posix", compression=codec, **sizes)
    reader.wait(reader.load(IDS, [], rows(target)))
    assert torch.equal(source, target) == is_exact
    assert (source - target).abs().max() < 0.04
    assert any(open_store(store_pipeline="Posix", **sizes).lookup(IDS)) == (codec == "lossless")
    assert f"chooses the codec, and is {codec} here" in ucm_log.text


def test_a_builder_of_upstreams_stages_is_refused_with_the_fix():
    with pytest.raises(ValueError, match="name the tiers in store_pipeline"):
        UcmPipelineStoreBuilder.register("Custom", lambda config, pipeline: None)
    assert UcmPipelineStoreBuilder.get("Custom") is None


@pytest.mark.parametrize(
    "name",
    [
        "pipeline.connector:UcmPipelineStoreTransTask",
        "pcstore.pcstore_connector_v1:UcmPcTask",
        "pcstore.pcstore_connector:NfsTask",
        "nfsstore.nfsstore_connector:NfsTask",
        "mooncakestore.mooncake_connector:MooncakeTask",
    ],
)
def test_a_task_has_the_classes_that_upstream_names(open_store, name):
    store = open_store()
    task = store.dump(IDS, [], rows(blocks().flatten(1, 2)))
    assert isinstance(task, pkgutil.resolve_name(f"ucm.store.{name}"))
    store.wait(task)


@pytest.mark.parametrize("pipeline", ["Cache|Posix", "Cache|Empty", "Posix", "cache | nfs"])
def test_layers_are_dumped_and_loaded_in_any_order(open_store, pipeline):
    store, source, target = open_store(store_pipeline=pipeline), blocks(), blocks()
    assert isinstance(store, UcmKVStoreBaseV1)
    for shard in (2, 0, 1):
        assert store.lookup_on_prefix(IDS) == -1
        task = store.dump(IDS, [shard] * 4, rows(source[:, shard]))
        assert task.task_id > 0
        store.wait(task)
    assert store.lookup([IDS[0], b"?" * 16, IDS[1]]) == [True, False, True]
    assert store.lookup_on_prefix([*IDS[:2], b"?" * 16, IDS[2]]) == 1

    every_id = [block_id for block_id in IDS for _ in range(3)]
    addresses = np.array(
        [[tensor.data_ptr() for tensor in row] for row in target.flatten(0, 1)], np.uint64
    )
    task = store.load_data(every_id, [0, 1, 2] * 4, addresses)
    while not store.check(task):
        time.sleep(0.001)
    assert torch.equal(source, target)
    store.wait(task)
    with pytest.raises(RuntimeError, match="already waited"):
        store.wait(task)


def test_a_scheduler_without_sizes_sees_a_workers_dumps(open_store):
    scheduler = open_store(sizes={}, device=None, device_id=None)
    dump_all(open_store(), blocks())
    assert scheduler.lookup(IDS) == [True] * 4
    scheduler.prefetch(IDS)
    with pytest.raises(RuntimeError, match="lookups alone"):
        scheduler.load_data(IDS[:1], [0], [[1, 2]])


def test_the_nfs_store_takes_whole_blocks_and_outlives_its_pool(open_store, workspace):
    source, target = blocks(), blocks()
    store = open_store("UcmNfsStore", use_direct=True, stream_number=2, buffer_number=4096)
    dump_all(store, source)
    store.flush()
    assert len(workspace.records()) == 4
    store.close()
    assert not list(workspace.pools.iterdir())
    with pytest.raises(RuntimeError, match="closed"):
        store.lookup(IDS)

    store = open_store("UcmNfsStore")
    store.prefetch(IDS)
    store.wait(store.load(IDS, [], rows(target.flatten(1, 2))))
    assert torch.equal(source, target)


def test_caches_budget_is_for_the_host_however_many_ranks_ask_for_it(open_store, workspace):
    ranks = [open_store(cache_buffer_capacity_gb="16MiB") for _ in range(2)]
    dump_all(ranks[0], blocks())
    assert ranks[1].lookup(IDS) == [True] * 4
    (pool,) = workspace.pools.iterdir()
    assert 15 << 20 < pool.stat().st_size <= 16 << 20


def test_a_shards_tensors_may_differ_in_size(open_store):
    store = open_store(sizes={"tensor_size_list": [400, 40], "block_size": 440})
    source, target = ([torch.randn(100), torch.randn(10)] for _ in range(2))
    store.wait(store.dump(IDS[:1], [0], [source]))
    store.wait(store.load(IDS[:1], [0], [target]))
    assert all(map(torch.equal, source, target))


def test_a_failed_load_raises(open_store):
    store = open_store()
    with pytest.raises(RuntimeError, match="not in the store"):
        store.wait(store.load(IDS, [0] * 4, rows(blocks()[:, 0])))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda store: store.lookup(["0" * 16]), "16 bytes"),
        (lambda store: store.load_data(IDS[:1], [0], [[1, 0]]), "null"),
        (lambda store: store.load_data(IDS[:1], [3], [[1, 2]]), "from 0 to 2"),
        (lambda store: store.load_data(IDS[:1], [0], [[1, 2, 3]]), "need 2 addresses"),
        (lambda store: store.load_data(IDS[:2], [0, 0], [[1, 2]]), "as many rows"),
        (lambda store: store.load_data(IDS[:2], [0, 0], [[1, 2], [1]]), "differ in length"),
        (lambda store: store.load_data(IDS[:1], [0], [[1, -2]]), "none negative"),
        (lambda store: store.load(IDS[:1], [0], [[torch.ones(256), torch.ones(3)]]), "12 bytes"),
        (lambda store: store.load(IDS[:1], [0], [[torch.ones(512)[::2]] * 2]), "contiguous"),
        (lambda store: store.load(IDS[:1], [0], [[torch.ones(256, device="meta")] * 2]), "meta"),
    ],
)
def test_bad_arguments_are_errors(open_store, call, words):
    with pytest.raises(RuntimeError, match=words):
        call(open_store())


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"store_pipeline": "Cache|Tape"}, "none of Cache, Posix, NFS,"),
        ({"shard_size": 4096}, "must divide"),
        ({"block_size": 1 << 50}, "at most"),
        ({"block_size": "big"}, "whole number"),
        ({"io_direkt": True}, "nearest known one is 'io_direct'"),
    ],
)
def test_a_bad_config_is_a_value_error(open_store, config, words):
    with pytest.raises(ValueError, match=words):
        open_store(**config)


def test_a_forked_child_gets_an_error_and_leaves_the_store_working(open_store):
    store = open_store()
    if (child := os.fork()) == 0:
        try:
            store.lookup(IDS)
        except RuntimeError as error:
            store.close()
            os._exit("fork" not in str(error))
        os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    dump_all(store, blocks())
    assert store.lookup_on_prefix(IDS) == 3


def test_without_torch_addresses_are_host_memory_and_exit_writes_down(workspace):
    config = workspace.store_config(device_id=0, block_size=4096, cache_buffer_capacity_gb="4MiB")
    program = f"""
import sys, numpy
from ucm.store.factory_v1 import UcmConnectorFactoryV1
assert "ucm.store.pipeline.connector" not in sys.modules
store = UcmConnectorFactoryV1.create_connector("UcmPipelineStore", {config!r})
page = numpy.full(4096, 9, numpy.uint8)
store.wait(store.dump_data([bytes(16)], [0], [[page.ctypes.data]]))
assert "torch" not in sys.modules
"""
    subprocess.run(
        [sys.executable, "-c", program], check=True, env={**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    )
    assert workspace.records()[0].read_bytes()[4096:] == b"\x09" * 4096
    assert not list(workspace.pools.iterdir())


class UsersStore(UcmPipelineStore):
    pass


def test_the_factory_loads_users_stores_lazily_and_by_module():
    UcmConnectorFactoryV1.register_connector("Absent", "no.such.module", "Store")
    with pytest.raises(ValueError, match="already registered"):
        UcmConnectorFactoryV1.register_connector("Absent", __name__, "UsersStore")
    with pytest.raises(ModuleNotFoundError):
        UcmConnectorFactoryV1.create_connector("Absent", {})
    with pytest.raises(ValueError, match="UcmPipelineStore"):
        UcmConnectorFactoryV1.create_connector("Unknown", {})
    with pytest.raises(ValueError, match="not a UcmKVStoreBaseV1"):
        UcmConnectorFactoryV1.create_connector("Path", {}, "pathlib")

    store = UcmConnectorFactoryV1.create_connector(
        "UsersStore", {"store_pipeline": "Empty"}, __name__
    )
    assert isinstance(store, UsersStore)
    assert store.config == {"store_pipeline": "Empty"}
    assert store.cc_store() != 0
