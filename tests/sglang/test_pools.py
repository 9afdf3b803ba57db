"""The back end over SGLang's real host pools, in this process."""

import contextlib
import shutil

import pytest
import torch
from sglang.srt.mem_cache.hicache_storage import (
    HiCacheStorageExtraInfo,
    PoolHitPolicy,
    PoolTransfer,
)

from harness import damage
from harness.sglang_pools import (
    attention_pool,
    begin_chain,
    chain,
    indexer_pool,
    latent_pool,
    open_backend,
    slots,
    state_pool,
)

SAVED_FROM, LOADED_TO = [5, 0, 3], [2, 7, 1]
PAGE_FIRST = ["page_first", "page_first_direct"]


def uneven_pool(layout, pages):
    return attention_pool(layout, pages, value_channels=32)


@pytest.fixture
def backend_on(workspace):
    with contextlib.ExitStack() as stack:

        def make(pool, store=None, **fields):
            settings = workspace.settings()
            config = settings["ucm_connectors"][0]["ucm_connector_config"]
            config.update({"store_pipeline": "Posix", **(store or {})})
            return stack.enter_context(contextlib.closing(open_backend(settings, pool, **fields)))

        yield make


def contents(pool, pages):
    """By SGLang's own copy of a page, which knows nothing of the addresses that UCM used."""
    return [pool.get_data_page(page * pool.page_size).view(torch.uint8).clone() for page in pages]


def filled(pool):
    for page in range(8):
        flat = pool.get_dummy_flat_data_page()
        words = flat.view(torch.uint8).view(torch.bfloat16)
        words.copy_(torch.randn(len(words)))
        pool.set_from_flat_data_page(page * pool.page_size, flat)
    return pool


def side(name, pool, pages, keys, **policy):
    return PoolTransfer(name, slots(pool, pages), keys=keys, **policy)


def save(backend, pool, name="chain"):
    keys = begin_chain(backend, chain(name, 3))
    assert backend.batch_set_v1(keys, slots(pool, SAVED_FROM)) == [True] * 3
    return keys


@pytest.mark.parametrize(
    ("make", "layout"),
    [
        *((attention_pool, each) for each in ["layer_first", *PAGE_FIRST, "page_head"]),
        *((make, "page_unified") for make in (attention_pool, latent_pool)),
        *(
            (make, each)
            for make in (latent_pool, indexer_pool)
            for each in ["layer_first", *PAGE_FIRST]
        ),
        *((state_pool, each) for each in PAGE_FIRST),
    ],
)
def test_pages_come_back_exact_and_no_others_change(backend_on, make, layout):
    pool = filled(make(layout, 8))
    backend = backend_on(pool)
    expected = contents(pool, range(8))
    for source, target in zip(SAVED_FROM, LOADED_TO, strict=True):
        expected[target] = expected[source]
    keys = save(backend, pool)
    assert backend.batch_exists([*keys, *chain("other", 2)]) == 3
    assert backend.batch_get_v1(keys, slots(pool, LOADED_TO)) == [True] * 3
    assert all(map(torch.equal, contents(pool, range(8)), expected))


@pytest.mark.parametrize("layout", PAGE_FIRST)
def test_keys_and_values_may_differ_in_size(backend_on, layout):
    pool = uneven_pool(layout, 8)
    halves = [each.normal_().view(pool.page_num, -1) for each in (pool.k_buffer, pool.v_buffer)]
    backend = backend_on(pool)
    assert backend.batch_get_v1(save(backend, pool), slots(pool, LOADED_TO)) == [True] * 3
    assert all(torch.equal(half[LOADED_TO], half[SAVED_FROM]) for half in halves)


@pytest.mark.parametrize("layout", ["layer_first", *PAGE_FIRST, "page_head"])
@pytest.mark.parametrize(("compression", "share"), [("lossless", 0.8), ("int8", 0.6)])
def test_every_layout_is_compressed(backend_on, workspace, layout, compression, share):
    pool = filled(attention_pool(layout, 8, layers=8))
    backend = backend_on(pool, {"compression": compression})
    assert backend.batch_get_v1(save(backend, pool), slots(pool, LOADED_TO)) == [True] * 3
    (saved, *_), (loaded, *_) = contents(pool, SAVED_FROM), contents(pool, LOADED_TO)
    assert torch.allclose(saved.view(torch.bfloat16), loaded.view(torch.bfloat16), atol=0.06)
    assert workspace.records()[0].stat().st_size < share * len(saved)


@pytest.mark.parametrize(
    ("ours", "theirs", "hits"),
    [
        ({"tp_size": 2}, {"tp_size": 2}, 3),
        ({"tp_size": 2}, {"tp_size": 2, "tp_rank": 1}, 0),
        ({"tp_size": 2}, {"tp_size": 4}, 0),
        ({"pp_size": 2}, {"pp_size": 2, "pp_rank": 1}, 0),
        ({"attn_cp_size": 2}, {"attn_cp_size": 2, "attn_cp_rank": 1}, 0),
        ({}, {"dp_rank": 1, "model_name": "model"}, 3),
        ({"is_mla_model": True}, {"is_mla_model": True, "tp_size": 4, "tp_rank": 3}, 3),
        (
            {"is_mla_model": True, "tp_size": 2, "dcp_size": 2, "logical_page_size": 128},
            {"is_mla_model": True, "tp_size": 2, "dcp_size": 2, "logical_page_size": 128}
            | {"tp_rank": 1, "dcp_rank": 1},
            0,
        ),
    ],
)
def test_ranks_share_only_the_same_bytes(backend_on, ours, theirs, hits):
    pool = attention_pool("page_first", 8)
    keys = save(backend_on(pool, **ours), pool)
    assert backend_on(pool, **theirs).batch_exists(keys) == hits


def test_another_layout_of_the_same_size_misses(backend_on):
    pool = attention_pool("page_first", 8)
    keys = save(backend_on(pool), pool)
    assert backend_on(attention_pool("page_head", 8)).batch_exists(keys) == 0


def test_a_hybrid_hits_only_where_every_side_pool_can_resume(backend_on):
    kv, states, index = (
        filled(make("page_first", 8)) for make in (latent_pool, state_pool, indexer_pool)
    )
    backend = backend_on(kv)
    backend.register_mem_host_pool_v2(states, "mamba")
    backend.register_mem_host_pool_v2(index, "indexer")
    keys = begin_chain(backend, chain("hybrid", 6))
    backend.batch_set_v1(keys, slots(kv, list(range(6))))
    backend.batch_set_v2([side("indexer", index, list(range(5)), keys[:5])])
    for page in (1, 3, 5):
        before = HiCacheStorageExtraInfo(keys[:page])
        backend.batch_set_v2([side("mamba", states, [page], [keys[page]])], before)

    last_state = PoolTransfer("mamba", keys=["any"], hit_policy=PoolHitPolicy.TRAILING_PAGES)
    found = backend.batch_exists_v2(keys, [last_state, PoolTransfer("indexer")])
    assert (found.kv_hit_pages, found.restorable_prefix_pages) == (4, [2, 4])
    assert found.extra_pool_hit_pages == {"kv": 6, "mamba": 6, "indexer": 5}
    loads = [side("mamba", states, [7], [keys[3]]), side("indexer", index, [6, 7], keys[4:])]
    assert backend.batch_get_v2(loads) == {"mamba": [True], "indexer": [True, False]}
    assert torch.equal(*contents(states, [3, 7]))
    assert torch.equal(*contents(index, [4, 6]))


def test_each_rank_keeps_its_own_recurrent_state_beside_shared_latent_kv(backend_on):
    kv, states = latent_pool("page_first", 8), state_pool("page_first", 8)
    first, second = (backend_on(kv, is_mla_model=True, tp_size=2, tp_rank=each) for each in (0, 1))
    for backend in (first, second):
        backend.register_mem_host_pool_v2(states, "mamba")
    keys = save(first, kv)
    first.batch_set_v2([side("mamba", states, [0, 1, 2], keys)])
    hits = [each.batch_exists_v2(keys, [PoolTransfer("mamba")]) for each in (first, second)]
    assert [each.kv_hit_pages for each in hits] == [3, 0]


def test_a_chain_of_several_calls_is_evicted_tail_first(backend_on, workspace):
    pool = attention_pool("page_first", 8)
    backend = backend_on(pool)
    keys, files = begin_chain(backend, chain("long", 12)), []
    assert backend.batch_exists(keys[:4]) == 0
    for page, key in enumerate(keys):
        backend.batch_set_v1([key], slots(pool, [0]), HiCacheStorageExtraInfo(keys[:page]))
        files += set(workspace.records()) - set(files)
    ranks = [file.stat().st_mtime_ns for file in files]
    assert len(ranks) == 12
    assert ranks == sorted(set(ranks), reverse=True)


def test_every_fault_is_a_miss(backend_on, workspace):
    pool = filled(attention_pool("page_first", 8))
    backend = backend_on(pool)
    keys, target = save(backend, pool), slots(pool, LOADED_TO)
    assert backend.batch_exists(["not hex"]) == 0
    assert backend.batch_get_v1(keys, target[:-1]) == [False] * 3
    assert backend.batch_get_v2([side("unknown", pool, LOADED_TO, keys)]) == {
        "unknown": [False] * 3
    }
    assert backend.batch_exists_v2(keys, [PoolTransfer("unknown")]).kv_hit_pages == 0
    damage.truncate(workspace.records()[0])
    assert sorted(backend.batch_get_v1(keys, target)) == [False, True, True]
    shutil.rmtree(workspace.disk)
    workspace.disk.touch()
    assert backend.batch_get_v1(keys, target) == [False] * 3
    assert backend.batch_set_v1(keys, target) == [False] * 3
    backend.close()
    assert backend.batch_exists(keys) == 0


def test_clearing_removes_this_models_records_from_every_tier_and_no_others(
    backend_on, monkeypatch
):
    pool, both = attention_pool("page_first", 8), {"store_pipeline": "Cache|Posix"}
    ours = backend_on(pool, both)
    monkeypatch.setattr("harness.sglang_pools.WEIGHTS", b"another model's")
    theirs = backend_on(pool, both)
    keys, _ = save(ours, pool), save(theirs, pool)
    ours.clear()
    assert (ours.batch_exists(keys), theirs.batch_exists(keys)) == (0, 3)
