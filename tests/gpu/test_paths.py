"""Both paths, on UCM_TEST_DEVICE: the CPU by default, and a GPU under `make gpu-check`."""

import errno
import os
import random

import pytest
import torch

from ucm._core import Blocks, Layout, Part
from ucm._errors import BadInputError, StoreError
from ucm._metrics import registry
from ucm._settings.store import native_settings
from ucm._transfer import torch_path
from ucm._transfer.choice import open_path
from ucm._transfer.pages import Pages, tensors_of
from ucm._transfer.path import NativePath, Share
from ucm._transfer.torch_path import TorchPath
from ucm.store.pipeline.connector import UcmPipelineStore

DEVICE = torch.device(os.environ.get("UCM_TEST_DEVICE", "cpu"))
BLOCKS = 48
BOTH_PATHS = pytest.mark.parametrize("kind", [NativePath, TorchPath])


def marked(*shape, dtype=torch.bfloat16):
    return torch.randint(1, 120, shape, device=DEVICE).to(dtype)


LAYOUTS = {
    "small pages": lambda: {f"layer.{n}": t for n, t in enumerate(marked(3, BLOCKS, 2, 16, 128))},
    "large pages": lambda: {f"layer.{n}": marked(BLOCKS, 4, 128, 128) for n in range(2)},
    "token-major": lambda: {"layer": marked(BLOCKS, 16, 2, 64).transpose(1, 2)},
    "head outermost": lambda: {"layer": marked(3, BLOCKS, 16, 64).transpose(0, 1)},
    "block outermost": lambda: {
        f"layer.{n}": t for n, t in enumerate(marked(BLOCKS, 3, 2, 16, 64).unbind(1))
    },
    "padded, odd sizes": lambda: {"layer": marked(BLOCKS, 1003, dtype=torch.int8)[:, 1:1000]},
    "kernel blocks": lambda: {"layer": marked(BLOCKS * 4, 2, 16, 64)},
    "keys then values": lambda: {"layer": marked(2, BLOCKS, 16, 2, 64)},
    "side tensor": lambda: {
        "layer": (marked(BLOCKS, 16, 512), marked(BLOCKS, 16, dtype=torch.float32))
    },
}


def by_block(caches):
    """Views indexed by block, made without the code under test."""
    tensors = [tensor for name, cache in caches.items() for tensor in tensors_of(name, cache)]
    return [t.transpose(0, 1) if t.ndim == 5 else t.unflatten(0, (BLOCKS, -1)) for t in tensors]


def settings(workspace, pipeline="Cache|Posix"):
    return native_settings(
        workspace.store_config(store_pipeline=pipeline, cache_buffer_capacity_gb="64MiB")
    )


def share_of(caches, group=0):
    pages = Pages(caches, BLOCKS)
    return Share(pages, Layout(pages.shards, [Part(group)], record_blocks=4))


def chain(count):
    return Blocks(random.Random(0).randbytes(16 * count))


@pytest.fixture(autouse=True)
def _several_rounds(monkeypatch):
    monkeypatch.setattr(torch_path, "_ROUND_BYTES", 100_000)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("writer", "reader"), [(NativePath, TorchPath), (TorchPath, NativePath)])
def test_each_path_loads_from_disk_what_the_other_stored(workspace, layout, writer, reader):
    caches = LAYOUTS[layout]()
    places = random.Random(1).sample(range(BLOCKS), 44)
    sources, targets = places[:22], places[22:]
    expected = [tensor.clone() for tensor in by_block(caches)]
    for tensor in expected:
        tensor[targets[3:]] = tensor[sources[3:]]

    share = share_of(caches)
    path = writer([share], settings(workspace))
    assert path.dump(share, chain(22), sources).results().tolist() == [0] * 22
    path.close()
    path = reader([share], settings(workspace))
    assert path.load(share, chain(22).cut(3, 22), targets[3:]).results().tolist() == [1] * 19
    path.close()
    assert all(map(torch.equal, by_block(caches), expected))


@BOTH_PATHS
def test_a_missing_record_fails_alone_and_leaves_its_blocks(workspace, kind):
    caches = LAYOUTS["small pages"]()
    expected = [tensor.clone() for tensor in by_block(caches)]
    for tensor in expected:
        tensor[24:28] = tensor[4:8]
    share = share_of(caches)
    path = kind([share], settings(workspace))
    path.dump(share, chain(8).cut(4, 8), range(4, 8)).wait()
    results = path.load(share, chain(12), range(20, 32)).results().tolist()
    path.close()
    assert results == [-errno.ENOENT] * 4 + [0] * 4 + [-errno.ENOENT] * 4
    assert all(map(torch.equal, by_block(caches), expected))


@BOTH_PATHS
@pytest.mark.parametrize("pipeline", ["Cache", "Posix"])
def test_a_layer_loads_alone_and_leaves_the_others(workspace, kind, pipeline):
    names = ("small pages", "side tensor", "keys then values")
    caches = {f"layer.{n}": next(iter(LAYOUTS[name]().values())) for n, name in enumerate(names)}
    share = share_of(caches)
    path = kind([share], settings(workspace, pipeline))
    path.dump(share, chain(22), range(22)).wait()
    for name in ("layer.1", "layer.2", "layer.0"):
        expected = {each: [t.clone() for t in by_block({each: caches[each]})] for each in caches}
        for tensor in expected[name]:
            tensor[24:43] = tensor[3:22]
        load = path.load(share, chain(22).cut(3, 22), range(24, 43), share.pages.shard_of[name])
        assert load.results().tolist() == [0] * 19
        for each, tensors in expected.items():
            assert all(map(torch.equal, by_block({each: caches[each]}), tensors))
    path.close()


@pytest.mark.parametrize("torch_only", [False, True])
def test_groups_of_unequal_pages_share_one_path(workspace, torch_only):
    groups = [LAYOUTS[name]() for name in ("small pages", "large pages", "side tensor")]
    shares = [share_of(caches, number) for number, caches in enumerate(groups)]
    path = open_path(shares, settings(workspace), torch_only=torch_only)
    for dump in [path.dump(share, chain(6), range(6)) for share in shares]:
        dump.wait()
    for load in [path.load(share, chain(6), range(6, 12)) for share in shares]:
        load.wait()
    path.close()
    assert all(torch.equal(each[:6], each[6:12]) for caches in groups for each in by_block(caches))


@BOTH_PATHS
def test_transfers_follow_the_work_on_the_current_stream(workspace, kind):
    caches = LAYOUTS["large pages"]()
    share = share_of(caches)
    path = kind([share], settings(workspace))
    device = torch.get_device_module(DEVICE)

    def fill_late(value):
        if DEVICE.type == "cuda":
            torch.cuda._sleep(200_000_000)
        for tensor in caches.values():
            tensor.fill_(value)

    with device.stream(device.Stream()):
        fill_late(7)
        is_over = path.mark()
        assert is_over() == (DEVICE.type == "cpu")
        path.dump(share, chain(8), range(8)).wait()
        assert is_over()
        fill_late(0)
        path.load(share, chain(8), range(8, 16)).wait()
    device.synchronize()
    path.close()
    assert all((tensor[8:16] == 7).all() and not tensor[:8].any() for tensor in caches.values())


@BOTH_PATHS
def test_a_block_outside_the_engine_is_refused(workspace, kind):
    share = share_of(LAYOUTS["small pages"]())
    path = kind([share], settings(workspace))
    with pytest.raises(BadInputError, match="outside"):
        path.load(share, chain(1), [BLOCKS])
    path.close()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_start_up_round_trip_passes_natively_and_leaves_no_trace(workspace, layout):
    caches = LAYOUTS[layout]()
    before = [tensor.clone() for tensor in by_block(caches)]
    registry.take()
    path = open_path([share_of(caches)], settings(workspace))
    assert path.name == "native"
    moved = ("load", "save")
    assert not any(any(each.values) for each in registry.take() if each.name.startswith(moved))
    assert path.store.stats().cache_used_bytes == 0
    path.close()
    assert all(map(torch.equal, by_block(caches), before))
    assert not workspace.records()
    assert not list(workspace.pools.iterdir())


def test_the_round_trips_pool_does_not_persist_with_the_real_one(workspace):
    persisting = [*settings(workspace), ("cache_persist", "true")]
    open_path([share_of(LAYOUTS["small pages"]())], persisting).close()
    assert len(list(workspace.pools.iterdir())) == 1


def test_a_native_path_that_garbles_gives_way_to_torch_and_says_so(workspace, monkeypatch, ucm_log):
    right = Pages.addresses
    monkeypatch.setattr(
        Pages, "addresses", lambda pages, ids, _: right(pages, [n - 1 for n in ids])
    )
    path = open_path([share_of(LAYOUTS["small pages"]())], settings(workspace))
    path.close()
    assert path.name == "torch"
    assert "native path failed (a test pattern came back changed" in ucm_log.text


def test_start_up_stops_if_no_path_works(workspace, monkeypatch):
    monkeypatch.setattr(torch, "index_select", lambda *args, out: out.zero_())
    with pytest.raises(StoreError, match="came back changed"):
        open_path([share_of(LAYOUTS["small pages"]())], settings(workspace), torch_only=True)


def test_layers_that_share_a_cache_are_stored_once():
    shared = marked(BLOCKS, 64)
    assert Pages({"a.10": shared, "a.2": marked(BLOCKS, 8), "a.11": shared}, BLOCKS).shards == [
        [16],
        [128],
    ]


@pytest.mark.parametrize(
    "cache",
    [lambda: marked(BLOCKS + 1, 8), lambda: marked(1, 8).expand(BLOCKS, 8), lambda: "pages"],
    ids=["shape", "overlap", "type"],
)
def test_a_cache_that_is_not_understood_is_refused_by_name(cache):
    with pytest.raises(BadInputError, match=r"does not understand the KV cache of layer\.7"):
        Pages({"layer.7": cache()}, BLOCKS)


def test_the_v1_store_moves_the_devices_tensors(workspace):
    sizes = {"tensor_size": 4096, "shard_size": 8192, "block_size": 8192}
    config = workspace.store_config(
        cache_buffer_capacity_gb="8MiB", device=DEVICE.type.replace("cpu", "host"), device_id=0
    )
    store = UcmPipelineStore({**config, **sizes})
    source, target = marked(3, 2, 2048), marked(3, 2, 2048)
    ids = [bytes([n]) * 16 for n in range(3)]
    store.wait(store.dump(ids, [0] * 3, [list(row) for row in source]))
    store.wait(store.load(ids, [0] * 3, [list(row) for row in target]))
    store.close()
    assert torch.equal(source, target)
