"""AnswerCache with the real embedder. tests/c has the guards' cases, the budget and the search."""

import contextlib
import os
import shutil
import sqlite3
import subprocess
import sys
import time
from pathlib import Path

import pytest

from ucm.serving import AnswerCache

FIXTURE = Path(__file__).parents[1] / "fixtures/answers-1/answers.sqlite3"
ASKED, REWORDED = "How do I reset my password?", "How can I reset my password"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "answers.db"


@pytest.fixture
def cache(path):
    with AnswerCache(path, semantic=True) as opened:
        yield opened


def test_hits_say_their_kind_and_outlive_the_handle(path, cache):
    assert cache.get(ASKED) is None
    entry = cache.put(ASKED, "Click the link.")
    cache.close()
    with AnswerCache(path, semantic=True) as again:
        exact, similar = again.get(ASKED), again.get(REWORDED)
    assert (exact.answer, exact.kind, exact.similarity) == ("Click the link.", "exact", 1)
    assert (similar.answer, similar.kind, similar.prompt) == (exact.answer, "similar", ASKED)
    assert 0.9 < similar.similarity < 1
    assert entry == exact.id == similar.id
    with AnswerCache(path) as plain:
        assert plain.get(ASKED).kind == "exact"
        assert plain.get(REWORDED) is None


def test_the_threshold_holds(path, cache):
    cache.put(ASKED, "a")
    with AnswerCache(path, semantic=True, threshold=cache.get(REWORDED).similarity + 0.001) as high:
        assert high.get(REWORDED) is None


def test_a_vetoed_neighbour_does_not_hide_the_right_one(cache):
    cache.put("How can I convert Fahrenheit to Celsius", "wrong")
    cache.put("Please tell me how to convert Celsius to Fahrenheit.", "right")
    assert cache.get("How can I convert Celsius to Fahrenheit").answer == "right"


@pytest.mark.parametrize("wall", ["tenant", "context"])
def test_nothing_crosses(cache, wall):
    cache.put(ASKED, "a", **{wall: "a"})
    for name in ("", "A", "a\0", "a' OR '1'='1"):
        assert cache.get(ASKED, **{wall: name}) is None
        assert cache.get(REWORDED, **{wall: name}) is None
    assert cache.get(REWORDED, **{wall: "a"}).answer == "a"


def test_deleting_leaves_no_text_in_the_files(cache, tmp_path):
    entry = cache.put(ASKED, "first-secret", tenant="a")
    cache.put("Where is Oslo?", "second-secret", tenant="a")
    cache.put(ASKED, "kept", tenant="b")
    assert not cache.delete(entry, tenant="b")
    assert cache.delete(entry, tenant="a")
    assert cache.get(REWORDED, tenant="a") is None
    assert cache.delete_tenant("a") == 1
    assert cache.get(ASKED, tenant="b").answer == "kept"
    stored = b"".join(file.read_bytes() for file in tmp_path.iterdir())
    assert b"kept" in stored
    assert b"secret" not in stored


@pytest.mark.parametrize("text", ["", "a\0b", "\ud83d", "😀 汉", "word " * 5000])
def test_any_text_hits_exactly(cache, text):
    cache.put(text, text)
    assert cache.get(text).answer == text
    assert cache.get(text + " not") is None


def test_a_question_past_the_embedders_limit_never_hits_as_similar(cache):
    cache.put("la " * 300 + ASKED, "a")
    assert cache.get("la " * 300 + ASKED.lower()) is None


def test_answers_expire(path):
    with AnswerCache(path, semantic=True, ttl=0.05) as cache:
        cache.put(ASKED, "a")
        time.sleep(0.06)
        assert (cache.get(ASKED), cache.get(REWORDED)) == (None, None)


@pytest.mark.parametrize(
    ("verifier", "is_served"),
    [
        (lambda prompt, hit: (prompt, hit.prompt, hit.answer) == (REWORDED, ASKED, "a"), True),
        (lambda prompt, hit: False, False),
        (lambda prompt, hit: "no", False),
        (lambda prompt, hit: {}[prompt], False),
    ],
)
def test_only_a_verifiers_yes_serves(path, verifier, is_served, ucm_log):
    with AnswerCache(path, semantic=True, verifier=verifier) as cache:
        cache.put(ASKED, "a")
        assert (cache.get(REWORDED) is not None) == is_served
        assert cache.get(ASKED).kind == "exact"
    assert "password" not in ucm_log.text


def test_a_damaged_answer_is_a_miss(path):
    with AnswerCache(path) as cache:
        cache.put("dose", "take 10 mg")
        cache.put("other", "fine")
    path.write_bytes(path.read_bytes().replace(b"take 10 mg", b"take 90 mg"))
    with AnswerCache(path) as cache:
        assert cache.get("dose") is None
        assert cache.get("other").answer == "fine"


WRITER = """
import itertools, sys
from ucm.serving import AnswerCache
cache = AnswerCache(sys.argv[1])
for n in itertools.count():
    cache.put(f"{sys.argv[2]} {n}", f"{n} " * 2000)
    print(n, flush=True)
"""


def test_every_finished_put_survives_kill_9_of_writers_that_share_the_file(path):
    for round_ in range(2):
        commands = {
            name: [sys.executable, "-c", WRITER, path, name]
            for name in (f"a{round_}", f"b{round_}")
        }
        writers = {
            name: subprocess.Popen(command, stdout=subprocess.PIPE)
            for name, command in commands.items()
        }
        first_lines = {
            name: [w.stdout.readline() for _ in range(50)] for name, w in writers.items()
        }
        for writer in writers.values():
            writer.kill()
        with AnswerCache(path) as cache:
            for name, writer in writers.items():
                for n in map(int, first_lines[name] + writer.stdout.readlines()):
                    assert cache.get(f"{name} {n}").answer == f"{n} " * 2000
                writer.communicate()
    with contextlib.closing(sqlite3.connect(path)) as database:
        assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


def test_the_first_format_opens(tmp_path):
    shutil.copy(FIXTURE, tmp_path)
    with AnswerCache(tmp_path, semantic=True) as cache:
        assert cache.get(ASKED, tenant="acme", context="v1").answer == "Click the link."
        assert cache.get(REWORDED, tenant="acme", context="v1").kind == "similar"
        assert cache.get("什么是人工智能？").answer == "一门学科。"  # noqa: RUF001


def change(path, sql):
    with contextlib.closing(sqlite3.connect(path)) as database:
        database.executescript(sql)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda path: path.write_text("notes " * 100), "no answer cache.*move it away"),
        (lambda path: change(path, "CREATE TABLE mine (a)"), "another program's"),
        (lambda path: change(shutil.copy(FIXTURE, path), "PRAGMA user_version = 2"), "newer UCM"),
    ],
)
def test_another_file_is_refused_and_left_alone(path, make, message):
    make(path)
    before = path.read_bytes()
    with pytest.raises(RuntimeError, match=message):
        AnswerCache(path)
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda path: AnswerCache(path, threshold=80), "threshold is 80"),
        (lambda path: AnswerCache(path, capacity=2), "capacity is 2: .* with its unit"),
        (lambda path: AnswerCache(path, ttl=float("nan")), "ttl is nan"),
        (lambda path: AnswerCache(None), "path is None"),
        (lambda path: AnswerCache(f"{path}\0x"), "NUL"),
        (lambda path: AnswerCache(path, True, embedding_model=str(path.parent)), "has no onnx"),
        (lambda path: AnswerCache(path).put(b"a", "b"), "prompt must be a str"),
        (lambda path: AnswerCache(path).put("a", None), "answer must be a str"),
        (lambda path: AnswerCache(path).delete("7"), "32 hexadecimal"),
        (lambda path: AnswerCache(path, capacity="1MiB").put("a", "b" * 300_000), "the limit is"),
    ],
)
def test_bad_input_is_named(path, use, message):
    with pytest.raises(ValueError, match=message):
        use(path)


def test_a_closed_cache_and_a_forks_copy_say_so(cache):
    if (child := os.fork()) == 0:
        try:
            cache.put("a", "b")
        finally:
            os._exit("fork" not in str(sys.exception()))
    assert os.waitpid(child, 0)[1] == 0
    cache.close()
    with pytest.raises(RuntimeError, match="closed"):
        cache.get("a")


def test_exact_hits_need_neither_an_engine_nor_the_extra(path):
    program = f"""
import sys
sys.modules.update(dict.fromkeys(["vllm", "torch", "onnxruntime"]))
from ucm.serving import AnswerCache
AnswerCache({str(path)!r}).put("a", "b")
AnswerCache({str(path)!r}, semantic=True)
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "need onnxruntime: pip install 'ucm-kv[semantic]'" in result.stderr
    assert AnswerCache(path).get("a").answer == "b"
