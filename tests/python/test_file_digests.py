import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from ucm._weights import file_digests
from ucm._weights.file_digests import ModelFile, UnknownContentError, digest_files

LATER = 2**62


@pytest.fixture
def weights(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "model.safetensors").write_bytes(b"weights")
    return tmp_path / "model.safetensors"


def overwrite(file, content):
    before = file.stat()
    while file.stat().st_ctime_ns == before.st_ctime_ns:  # the clock of file times is coarse
        file.write_bytes(content)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_contents_count_and_names_do_not(weights, tmp_path):
    original = digest_files([weights], LATER)
    assert digest_files([shutil.copy2(weights, tmp_path / "copy.bin")], LATER) == original
    overwrite(weights, b"Weights")
    assert digest_files([weights], LATER) != original


def test_a_file_is_read_once(weights, monkeypatch):
    original = digest_files([weights], LATER)
    monkeypatch.setattr(file_digests, "_READ_BYTES", 0)  # another read would find it empty
    assert digest_files([weights], LATER) == original


def test_a_file_system_that_keeps_no_times_gives_no_stale_digest(weights, monkeypatch):
    monkeypatch.setattr(file_digests, "identity", lambda _: "the same for every image")
    digests = set()
    for tensor in (b"a", b"b"):
        weights.write_bytes(b"header" * 50_000 + tensor * 100_000)
        digests.add(digest_files([weights], LATER))
    assert len(digests) == 2


def test_the_name_of_a_blob_is_not_taken_for_its_contents(weights, tmp_path):
    (tmp_path / "blobs").mkdir()
    blob = tmp_path / "blobs" / hashlib.sha256(b"weights").hexdigest()
    blob.write_bytes(b"others")
    (link := tmp_path / "link.safetensors").symlink_to(blob)
    assert digest_files([link], LATER) != digest_files([weights], LATER)


def test_files_with_roles_cannot_trade_them(weights, tmp_path):
    (tmp_path / "other").write_bytes(b"others")

    def digest(*roles):
        files = [ModelFile(weights), ModelFile(tmp_path / "other")]
        files[0].role, files[1].role = roles
        return digest_files(files, LATER)

    assert digest("a", "b") == digest("a", "b") != digest("b", "a")


def test_a_file_that_is_being_hashed_is_not_hashed_again(weights, monkeypatch):
    reads, locks, second_asks = [], [], threading.Event()
    real_hash, real_flock = file_digests._hash, fcntl.flock

    def flock(stream, operation):
        locks.append(operation)
        if locks.count(fcntl.LOCK_EX) == 2:
            second_asks.set()
        real_flock(stream, operation)

    def slow_hash(file):
        reads.append(file)
        assert second_asks.wait(30)
        return real_hash(file)

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(file_digests, "_hash", slow_hash)
    with ThreadPoolExecutor(2) as threads:
        one, other = threads.map(digest_files, [[weights]] * 2, [LATER] * 2)
    assert (one, len(reads)) == (other, 1)


def test_a_damaged_or_unwritable_memo_costs_only_time(weights, tmp_path, monkeypatch):
    original = digest_files([weights], LATER)
    (memo,) = (tmp_path / "cache").glob("ucm/digests/*/*")
    memo.write_text("0123")
    assert digest_files([weights], LATER) == original
    assert memo.read_text() == hashlib.sha256(b"weights").hexdigest()
    monkeypatch.setenv("XDG_CACHE_HOME", str(weights))
    assert digest_files([weights], LATER) == original


def test_a_file_that_changes_while_it_is_hashed_is_unknown(weights, monkeypatch):
    monkeypatch.setattr(file_digests, "_hash", lambda file: overwrite(file, b"Weights"))
    with pytest.raises(UnknownContentError, match="changed while it was read"):
        digest_files([weights], LATER)


def test_a_hash_that_never_ends_does_not_hold_the_process(weights, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    script = f"""
import pathlib
from ucm._background import in_background
from ucm._weights.file_digests import digest_files
pipe = pathlib.Path("{tmp_path}/pipe")
in_background(lambda: digest_files([pipe], {LATER}))
writer = pipe.open("w")
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)


def test_a_link_behind_a_link_that_is_newer_than_the_engine_is_unknown(weights, tmp_path):
    (link := tmp_path / "link").symlink_to(f"data/{weights.name}")
    started = link.lstat().st_ctime_ns
    time.sleep(0.02)
    (tmp_path / "data").symlink_to(".")
    with pytest.raises(UnknownContentError, match="data changed"):
        digest_files([link], started)


def test_a_folder_link_that_is_newer_than_the_engine_is_unknown(weights, tmp_path):
    time.sleep(0.02)
    (tmp_path / "current").symlink_to(tmp_path)
    with pytest.raises(UnknownContentError, match="current changed"):
        digest_files([tmp_path / "current" / weights.name], weights.stat().st_ctime_ns)


def test_a_folder_that_was_moved_into_place_after_the_start_is_unknown(weights, tmp_path):
    (folder := tmp_path / "next").mkdir()
    shutil.copy(weights, folder)
    started = time.time_ns()
    time.sleep(0.02)
    (folder / "notes.txt").touch()
    assert digest_files([folder / weights.name], started) == digest_files([weights], LATER)
    time.sleep(0.02)
    with pytest.raises(UnknownContentError, match="current changed"):
        digest_files([folder.rename(tmp_path / "current") / weights.name], started)


def test_a_file_that_is_newer_than_the_engine_or_missing_is_unknown(weights):
    with pytest.raises(UnknownContentError, match="changed after the engine started"):
        digest_files([weights], time.time_ns() - 60 * 10**9)
    with pytest.raises(UnknownContentError, match="cannot read"):
        digest_files([weights.with_name("absent")], LATER)
