import errno

from tests.backends.support import RECORD_BLOCKS, Prompt
from ucm._core import Layout, Store
from ucm._settings.store import native_settings


def test_locate_tells_each_tier_apart_and_saves_no_record_from_eviction(workspace):
    store = Store(native_settings(workspace.store_config(cache_buffer_capacity_gb="4MiB")))
    oldest = Prompt(RECORD_BLOCKS)
    oldest.save(store)
    (record,) = workspace.records()
    rank = record.stat().st_mtime_ns

    def place(*, below):
        last_id = oldest.blocks.ids[-16:]
        task = store.locate(Layout(), last_id, RECORD_BLOCKS, below=below, may_wait=True)
        return task.results()[0]

    assert (place(below=False), place(below=True)) == (0, 1)
    for _ in range(12):
        Prompt(RECORD_BLOCKS).save(store)
        in_cache = place(below=False)
    assert (in_cache, place(below=True)) == (-errno.ENOENT, 1)
    store.close()
    assert record.stat().st_mtime_ns == rank
