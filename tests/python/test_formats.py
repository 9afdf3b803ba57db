"""docs/internals/formats.md, written again without the library. A failure breaks users' stores."""

import functools
import hashlib
import hmac
import io
import itertools
import shutil
import struct
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from ucm import _ids
from ucm._core import Blocks, Element, Layout, Memory, Part, ShardShape, Store
from ucm._settings.store import native_settings

ROOT = Path(__file__).parents[2]
FIXTURE = ROOT / "tests/fixtures/format-1"
KEY_FILE = FIXTURE.with_name("format-2") / "test.key"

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


def documented_record(first, end, created):
    key = digest_by("sha256", (9, IDS[end - 1] + words(*PART, end - first)))
    cells = [
        page[part].tobytes() for part in (slice(100), slice(100, 132)) for page in PAGES[first:end]
    ]
    sums = [crc32c(key + words(number) + cell) for number, cell in enumerate(cells)]
    fields = words(2) + key + NAMESPACE + words(4096, end - first, 2, first)
    fields += (
        digest_by("sha256", (1, b"cache salt"), (2, b"acme")) + created + bytes([1]) + bytes(39)
    )
    for size in (100, 32):
        fields += struct.pack("<IIBBHHH", size, size * (end - first), 0, 0, 1, 64, 0)
    summed = padded(bytes(12) + fields + words(*sums))[12:]
    return padded(b"UCMKVREC" + words(crc32c(summed)) + summed + b"".join(cells))


def open_store(workspace, **settings):
    config = workspace.store_config(
        **{"store_pipeline": "Posix", "posix_capacity_gb": 1} | settings
    )
    return closing(Store(native_settings(config)))


LAYOUT, BLOCKS = (
    Layout(SHARDS, [PART], 2),
    Blocks(b"".join(IDS), namespace=NAMESPACE, tenant=_ids.tenant_tag("acme")),
)


def memory_of(pages, starts=(0, 100, 124)):
    rows = pages.ctypes.data + pages.strides[0] * np.arange(len(pages))[:, None] + np.array(starts)
    return Memory(rows.astype(np.uint64))


def transfer(workspace, direction, pages):
    with open_store(workspace) as store:
        getattr(store, direction)(LAYOUT, BLOCKS, memory_of(pages)).finish()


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
    for file in workspace.records():
        data = file.read_bytes()
        first, created = data[60], data[80:88]
        assert data == documented_record(first, min(first + 2, 3), created)
        assert file == workspace.disk / "ucm-v1" / data[16:32].hex()[:3] / data[16:32].hex()
        assert abs(struct.unpack("<q", created)[0] - time.time_ns()) < 60e9
    assert len(workspace.records()) == 2

    ledger = (workspace.disk / "ucm-v1/ledger").read_bytes()
    magic, _, budget, used, origin, checksum = struct.unpack_from("<8s16sQQII", ledger)
    assert (magic, budget, origin, checksum) == (b"UCMLEDG1", 1 << 30, 2, crc32c(ledger[:44]))
    assert used < 1 << 22
    hour, written, before, _, checksum = struct.unpack("<16xQQQII", ledger[48:96])
    assert abs(hour - time.time() // 3600) <= 1
    assert written + before == sum(file.stat().st_size for file in workspace.records())
    assert checksum == crc32c(ledger[48:92])
    minute, *credit, scans, checksum = struct.unpack("<qQQIIII", ledger[96:])
    assert abs(minute - time.time() // 60) <= 2
    assert (credit, scans > 0, checksum) == ([0] * 4, True, crc32c(ledger[96:132]))


def test_a_store_of_format_1_opens_whole(workspace):
    shutil.copytree(FIXTURE, workspace.disk)
    pages = np.zeros_like(PAGES)
    transfer(workspace, "load", pages)
    assert (pages == PAGES).all()


def test_records_of_format_1_hit_pin_and_go_like_any_other(workspace):
    shutil.copytree(FIXTURE, workspace.disk)
    before = {file: file.read_bytes() for file in workspace.records()}
    with open_store(workspace, store_pipeline="Cache|Posix") as store:
        assert store.lookup_prefix(LAYOUT, BLOCKS).results().tolist() == [1, 1, 1]
        pin = store.pin(LAYOUT, BLOCKS)
        assert pin.results().tolist() == [1, 1, 1]
        assert store.stats().cache_pinned_records == 2
        pages = np.zeros_like(PAGES)
        assert store.load(LAYOUT, BLOCKS, memory_of(pages)).results().tolist() == [0, 0, 0]
        assert (pages == PAGES).all()

        for file in before:  # a lookup writes back what the disk has lost
            file.unlink()
        store.lookup_prefix(LAYOUT, BLOCKS).finish()
    assert {file: file.read_bytes() for file in workspace.records()} == before
    with open_store(workspace) as store:
        store.remove(LAYOUT, BLOCKS).finish()
    assert workspace.records() == []


@pytest.mark.parametrize("key", ["max_age", "encryption_key_file"])
def test_format_1_misses_where_its_age_or_secrecy_would_matter(workspace, key):
    shutil.copytree(FIXTURE, workspace.disk)
    with open_store(workspace, **{key: "3650d" if key == "max_age" else KEY_FILE}) as store:
        assert (store.lookup(LAYOUT, BLOCKS).results() < 0).all()
        assert (store.load(LAYOUT, BLOCKS, memory_of(np.zeros_like(PAGES))).results() < 0).all()
    assert len(workspace.records()) == 2


def test_a_chain_goes_on_in_format_2_where_format_1_ends(workspace):
    shutil.copytree(FIXTURE, workspace.disk)
    (last,) = (file for file in workspace.records() if file.read_bytes()[60] == 2)
    last.unlink()
    pages = np.zeros_like(PAGES)
    with open_store(workspace) as store:
        store.dump(LAYOUT, BLOCKS.cut(2, 3), memory_of(PAGES[2:])).finish()
        assert sorted(file.read_bytes()[12] for file in workspace.records()) == [1, 2]
        assert store.lookup_prefix(LAYOUT, BLOCKS).results().tolist() == [0, 0, 0]
        store.load(LAYOUT, BLOCKS, memory_of(pages)).finish()
    assert (pages == PAGES).all()


# A head of the first shard is two tiles, and both end within a group.
KV_SHAPES = [ShardShape(Element.BF16, 2, 96, 32), ShardShape(Element.FP16, 1, 160, 0)]
KV_ROWS = [90, 9]
KV_SIZES = [
    2 * each.heads * rows * each.channels for each, rows in zip(KV_SHAPES, KV_ROWS, strict=True)
]
KV_LAYOUT = Layout([[size] for size in KV_SIZES], record_blocks=2, shapes=KV_SHAPES)
KV_BLOCKS = Blocks(b"".join(IDS[:2]))
CODECS = ["lossless", "int8", "k6v4"]


def make_kv():
    noise = np.frombuffer(hashlib.shake_128(b"kv").digest(4 * sum(KV_SIZES)), np.uint8)
    floats = ((noise.reshape(2, -1, 4).sum(2) - 510.5) / 150).astype(np.float32)
    first = KV_SIZES[0] // 2
    bf16 = (floats[:, :first].view(np.uint32) >> 16).astype(np.uint16)
    return np.hstack([bf16, floats[:, first:].astype(np.float16).view(np.uint16)])


def as_floats(bf16):
    return (bf16.astype(np.uint32) << 16).view(np.float32)


def take(stream, count, kind="<u2"):
    return np.frombuffer(stream.read(count * np.dtype(kind).itemsize), kind)


def lossless_tile(stream, count, bases):
    (patches,) = take(stream, 1)
    if patches == 0xFFFF:
        return take(stream, count)
    values = []
    for _ in range(count // 256):
        lines = take(stream, 11 * 16).reshape(11, 16)
        for n in range(16):
            pair = lines[n // 2].byteswap() if n % 2 else lines[n // 2]
            spare = sum(lines[8 + bit] >> 15 << bit for bit in range(3))
            code = lines[8 + n // 5] >> 3 * (n % 5) & 7 if n < 15 else spare
            channel = 16 * len(values) % len(bases)
            values.append(pair & 0x807F | (code + bases[channel : channel + 16]) << 7)
    tile = np.concatenate([*values, take(stream, count % 256)])
    for index, exponent in struct.iter_unpack("<HB", stream.read(3 * int(patches))):
        tile[index] = tile[index] & 0x807F | exponent << 7
    return tile


def unpacked(stream, count, bits):
    lanes = take(stream, -(-count * bits // 256) * 16).reshape(-1, 16).T
    numbers = [int.from_bytes(lane.tobytes(), "little") for lane in lanes]
    return np.float32([numbers[i % 16] >> i // 16 * bits & (1 << bits) - 1 for i in range(count)])


def lossy_tile(stream, rows, shape, codec, table):
    width = shape.channels - shape.key_channels
    group = next(size for size in range(128, 0, -16) if width % size == 0)
    scales = as_floats(take(stream, 2 * rows * width // group)).reshape(-1, 2)
    key_scales = as_floats(table.view("<u2")).reshape(-1, 2)
    keys = unpacked(stream, rows * shape.key_channels, {2: 8, 3: 6}[codec]).reshape(rows, -1)
    values = unpacked(stream, rows * width, {2: 8, 3: 4}[codec]).reshape(-1, group)
    keys = keys * key_scales[:, 1] + key_scales[:, 0]
    floats = np.hstack([keys, (values * scales[:, 1:] + scales[:, :1]).reshape(rows, -1)]).ravel()
    if shape.element == Element.FP16:
        return floats.astype(np.float16).view(np.uint16)
    bits = floats.view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)


def documented_cells(data):
    """By shard, its codec and its cells."""
    header_bytes, blocks, shards = struct.unpack_from("<III", data, 48)
    stream = io.BytesIO(data[header_bytes:])
    for size, stored, codec, *fields in struct.iter_unpack(
        "<IIBBHHH", data[128 : 128 + 16 * shards]
    ):
        shape, end = ShardShape(*fields), stream.tell() + stored
        entry = {0: 0, 1: shape.channels}.get(codec, 4 * shape.key_channels)
        tables = [take(stream, entry, "u1") for _ in range(shape.heads)]
        rows, most = size // (2 * shape.heads * shape.channels), 8192 // shape.channels
        tiles = []
        for table, row in itertools.product(tables * blocks, range(0, rows, most)):
            count = min(most, rows - row)
            if codec > 1:
                tiles.append(lossy_tile(stream, count, shape, codec, table))
            elif codec == 1:
                tiles.append(lossless_tile(stream, count * shape.channels, table))
            else:
                tiles.append(take(stream, count * shape.channels))
        assert stream.tell() == end
        yield codec, np.concatenate(tiles).reshape(blocks, -1)


@pytest.mark.parametrize("source", ["written now", "fixture"])
@pytest.mark.parametrize("compression", CODECS)
def test_compressed_records_decode_as_documented(workspace, compression, source):
    kv, starts = make_kv(), (0, KV_SIZES[0])
    loaded = np.zeros_like(kv)
    if source == "fixture":
        shutil.copytree(FIXTURE.with_name("format-2"), workspace.disk)
    with open_store(workspace, compression=compression) as store:
        if source != "fixture":
            store.dump(KV_LAYOUT, KV_BLOCKS, memory_of(kv, starts)).finish()
        store.load(KV_LAYOUT, KV_BLOCKS, memory_of(loaded, starts)).finish()

    number = CODECS.index(compression)
    key = digest_by("sha256", (9 + number, IDS[1] + words(*Part(), 2))).hex()
    codecs, cells = zip(
        *documented_cells((workspace.disk / "ucm-v1" / key[:3] / key).read_bytes()), strict=True
    )
    assert codecs == [(1, 0), (2, 2), (3, 2)][number]
    assert (np.hstack(cells) == loaded).all()
    errors = as_floats(loaded[:, : KV_SIZES[0] // 2]) - as_floats(kv[:, : KV_SIZES[0] // 2])
    assert np.abs(errors).max() <= [0, 0.025, 0.25][number]


@pytest.mark.parametrize("source", ["written now", "fixture"])
def test_an_encrypted_record_opens_as_documented(workspace, source):
    kv, starts = make_kv(), (0, KV_SIZES[0])
    loaded, blocks = np.zeros_like(kv), replace(KV_BLOCKS, tenant=_ids.tenant_tag("acme"))
    if source == "fixture":
        shutil.copytree(KEY_FILE.parent, workspace.disk)
    with open_store(workspace, compression="none", encryption_key_file=KEY_FILE) as store:
        if source != "fixture":
            store.dump(KV_LAYOUT, blocks, memory_of(kv, starts)).finish()
        store.load(KV_LAYOUT, blocks, memory_of(loaded, starts)).finish()
    assert (loaded == kv).all()

    secret, derive = (
        bytes.fromhex(KEY_FILE.read_text()),
        functools.partial(hmac.digest, digest="sha256"),
    )
    masked = bytes(a ^ b for a, b in zip(IDS[1], derive(secret, b"mask"), strict=False))
    key = digest_by("sha256", (9, masked + words(*Part(), 2)))
    data = (workspace.disk / "ucm-v1" / key.hex()[:3] / key.hex()).read_bytes()
    assert data[89:96] == b"\1" + derive(secret, b"id")[:6]
    cipher = AESGCM(derive(derive(secret, blocks.tenant), data[96:112]))
    blanked = padded(data[:112] + bytes(16) + data[128:160])[12:]
    header = data[:8] + words(crc32c(blanked)) + blanked
    sums = cipher.decrypt(bytes(12), data[160:176] + data[112:128], header)
    cells = [each.tobytes() for part in np.hsplit(kv, [KV_SIZES[0] // 2]) for each in part]
    assert sums == words(*(crc32c(key + words(n) + cell) for n, cell in enumerate(cells)))
    chunks = [data[4096 : 4096 + 65536], data[4096 + 65536 : 4096 + kv.nbytes + 2 * 16]]
    plain = [cipher.decrypt(struct.pack("<Q4x", 1 + n), each, b"") for n, each in enumerate(chunks)]
    assert b"".join(plain) == b"".join(cells)


def test_a_budget_of_unrecorded_origin_counts_as_set_by_an_operator(workspace):
    shutil.copytree(FIXTURE, workspace.disk)
    ledger = workspace.disk / "ucm-v1/ledger"
    before = ledger.read_bytes()
    Store(workspace.store_config(store_pipeline="Posix", posix_capacity_gb="1MiB").items()).close()
    assert (ledger.read_bytes()[:32], before[40:44]) == (before[:32], bytes(4))
