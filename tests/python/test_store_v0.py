import pytest
import torch

from ucm.store.factory import UcmConnectorFactory
from ucm.store.ucmstore import UcmKVStoreBase

IDS = ["0a1b", "../not a path ü"]
EVERY_ID = [block_id for block_id in IDS for _ in range(2)]
OFFSETS = [0, 2048] * 2


@pytest.fixture(params=["UcmNfsStore", "UcmPcStore"])
def open_store(request, workspace):
    stores = []

    def open_store(role="worker"):
        config = workspace.store_config(cache_buffer_capacity_gb="8MiB", use_direct=False)
        config |= {"role": role, "device": -1, "kv_block_size": 4096, "io_size": 1024}
        stores.append(UcmConnectorFactory.create_connector(request.param, config))
        return stores[-1]

    yield open_store
    for store in stores:
        store.close()


def test_a_block_appears_at_its_commit_and_survives_a_restart(open_store):
    worker, scheduler = open_store(), open_store("scheduler")
    assert isinstance(worker, UcmKVStoreBase)
    source, target = torch.randn(4, 512), torch.zeros(4, 512)
    assert worker.create(IDS) == [0, 0]
    assert worker.wait(worker.dump(EVERY_ID, OFFSETS, list(source))) == 0
    assert scheduler.lookup(IDS) == [False, False]
    worker.commit(IDS)
    assert scheduler.lookup([*IDS, "other"]) == [True, True, False]
    assert all(worker.create(IDS))
    worker.close()
    scheduler.close()

    worker = open_store()
    worker.prefetch(IDS)
    task = worker.fetch_data(EVERY_ID, OFFSETS, [row.data_ptr() for row in target], [2048] * 4)
    assert worker.check(task)[0] == 0
    assert worker.wait(task) == 0
    assert torch.equal(source, target)
    assert worker.check(task)[0] != 0


def test_a_failed_commit_discards_the_partial_block_but_not_a_stored_one(open_store):
    store = open_store()
    store.wait(store.dump(EVERY_ID, OFFSETS, list(torch.randn(4, 512))))
    store.commit(IDS[:1])
    store.commit(IDS, is_success=False)
    store.commit(IDS)
    assert store.lookup(IDS) == [True, False]


def test_a_missing_block_is_a_status_and_a_bad_range_an_error(open_store):
    store = open_store()
    assert store.wait(store.load(IDS[:1], [0], [torch.zeros(256)])) != 0
    for offset in (100, 4096):
        with pytest.raises(ValueError, match="whole pieces of io_size"):
            store.load(IDS[:1], [offset], [torch.zeros(256)])
