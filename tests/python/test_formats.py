"""docs/internals/formats.md, written again without the library. A failure breaks users' stores."""

import functools
import hashlib
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest

from ucm import _ids
from ucm._core import Blocks, Layout, Memory, Part, Store
from ucm._settings.store import native_settings

ROOT = Path(__file__).parents[2]
FIXTURE = ROOT / "tests/fixtures/format-1"

PART = Part(group=1, first_layer=2, layers=2, first_head=4, heads=4, total_heads=8)
SHARDS = [[100], [24, 8]]
NAMESPACE = bytes(range(16))
IDS = [bytes([n]) * 16 for n in (1, 2, 3)]
PAGES = (np.arange(3 * 132) % 251).astype(np.uint8).reshape(3, 132)


def digest_by(algorithm, *fields):
    joined = b"".join(struct.pack("<Q", len(data) << 8 | tag) + data for tag, data in fields)
    return hashlib.new(algorithm, joined).digest()[:16]


def words(*values):
    return struct.pack(f"<{len(values)}I", *values)


def crc32c(data):
    state = 0xFFFFFFFF
    for byte in data:
        state ^= byte
        for _ in range(8):
            state = state >> 1 ^ (0x82F63B78 if state & 1 else 0)
    return state ^ 0xFFFFFFFF


def padded(data):
    return data + bytes(-len(data) % 4096)


def documented_record(first, end):
    key = digest_by("sha256", (8, IDS[end - 1] + words(*PART, end - first)))
    cells = [
        page[part].tobytes() for part in (slice(100), slice(100, 132)) for page in PAGES[first:end]
    ]
    sums = [crc32c(key + words(number) + cell) for number, cell in enumerate(cells)]
    fields = words(1) + key + NAMESPACE + words(4096, end - first, 2, first, 100, 32, *sums)
    summed = padded(bytes(12) + fields)[12:]
    path = f"ucm-v1/{key.hex()[:3]}/{key.hex()}"
    return path, padded(b"UCMKVREC" + words(crc32c(summed)) + summed + b"".join(cells))


def transfer(workspace, direction, pages):
    store = Store(
        native_settings(workspace.store_config(store_pipeline="Posix", posix_capacity_gb=1))
    )
    rows = pages.ctypes.data + 132 * np.arange(3)[:, None] + np.array([0, 100, 124])
    blocks = Blocks(b"".join(IDS), namespace=NAMESPACE)
    getattr(store, direction)(
        Layout(SHARDS, [PART], 2), blocks, Memory(rows.astype(np.uint64))
    ).finish()
    store.close()


@pytest.mark.parametrize("algorithm", ["sha256", "md5"])
def test_ids_hash_the_documented_bytes(algorithm):
    digest = functools.partial(digest_by, algorithm)
    space = digest((1, b"a"), (2, b"x"), (1, b"b"), (2, b""))
    assert _ids.namespace({"b": b"", "a": b"x"}, algorithm) == space

    rows = np.arange(6, dtype=np.uint8).reshape(3, 2)
    extras = [
        _ids.Extra(_ids.ExtraKind.EMBEDDINGS, rows),
        _ids.Extra(_ids.ExtraKind.MEDIA, b"cat", 3),
    ]
    first = digest(
        (3, space),
        (4, words(5, 70000)),
        (5, words(7)),
        (6, words(4, 0, 2)),
        (7, bytes([0, 1, 2, 3])),
    )
    second = digest(
        (3, first),
        (4, words(7, 8)),
        (5, words(9)),
        (6, words(4, 0, 2)),
        (7, bytes([4, 5])),
        (6, words(3, 1, 0)),
        (7, b"cat"),
    )
    ids = _ids.block_ids(
        space, [5, 70000, 7, 8, 9, 10], 2, extras=extras, lookahead=1, hash_name=algorithm
    )
    assert ids == first + second


def test_files_hold_the_documented_bytes(workspace):
    transfer(workspace, "dump", PAGES)
    written = {
        str(file.relative_to(workspace.disk)): file.read_bytes() for file in workspace.records()
    }
    assert written == dict([documented_record(0, 2), documented_record(2, 3)])

    ledger = (workspace.disk / "ucm-v1/ledger").read_bytes()
    magic, _, budget, used, origin, checksum = struct.unpack("<8s16sQQII", ledger)
    assert (magic, budget, origin, checksum) == (b"UCMLEDG1", 1 << 30, 2, crc32c(ledger[:44]))
    assert used < 1 << 22


def test_a_store_of_format_1_opens_whole(workspace):
    shutil.copytree(FIXTURE, workspace.disk)
    pages = np.zeros_like(PAGES)
    transfer(workspace, "load", pages)
    assert (pages == PAGES).all()


def test_a_budget_of_unrecorded_origin_counts_as_set_by_an_operator(workspace):
    shutil.copytree(FIXTURE, workspace.disk)
    ledger = workspace.disk / "ucm-v1/ledger"
    before = ledger.read_bytes()
    Store(workspace.store_config(store_pipeline="Posix", posix_capacity_gb="1MiB").items()).close()
    assert (ledger.read_bytes()[:32], before[40:44]) == (before[:32], bytes(4))
