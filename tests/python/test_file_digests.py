import hashlib
import os
import shutil
import time

import pytest

from ucm.integration.vllm import _file_digests
from ucm.integration.vllm._file_digests import UnknownContentError, digest_files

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
    monkeypatch.setattr(_file_digests, "_READ_BYTES", 0)  # another read would find it empty
    assert digest_files([weights], LATER) == original


def test_a_hub_blob_is_trusted_by_its_name_until_it_is_overwritten(weights, tmp_path):
    (tmp_path / "blobs").mkdir()
    blob = tmp_path / "blobs" / hashlib.sha256(b"weights").hexdigest()
    blob.write_bytes(b"not read")
    (link := tmp_path / "link.safetensors").symlink_to(blob)
    assert digest_files([link], LATER) == digest_files([weights], LATER)
    while blob.stat().st_ctime_ns <= link.lstat().st_ctime_ns:
        overwrite(blob, b"edited")
    assert digest_files([link], LATER) != digest_files([weights], LATER)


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
