"""A server's trace of its own traffic."""

import json
import threading

import pytest

from harness.cli import ucm
from tests.scheduler.engine import Extras, eventually
from tests.scheduler.script import prompt_of
from tests.scheduler.test_hit_stats import asking
from ucm._cli.trace import read_trace
from ucm._prefix.scheduler import trace

PROMPT = prompt_of("traced", 75)
ON = {"enable_record_traces": True}


@pytest.fixture
def files(workspace):
    return lambda: sorted(
        (workspace.root / "ucm/traces").glob("*"), key=lambda at: at.stat().st_mtime
    )


def entries(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def test_replay_finds_the_hits_that_the_server_had(start, files):
    engine = start(settings=ON)
    prompts = [PROMPT, PROMPT, PROMPT[:48] + [9] * 20]
    assert [engine.run(each, max_tokens=3) for each in prompts] == [0, 72, 48]
    engine.run(PROMPT, extras=Extras({"cache_salt": "pepper"}, {0: "pepper"}))
    engine.run(prompt_of("opted out", 40), **asking(ucm_save=False))
    start()
    (file,) = files()
    first, *_ = recorded = entries(file)
    assert first | {"timestamp": 0, "hash_ids": len(first["hash_ids"])} == {
        "timestamp": 0,
        "input_length": 75,
        "output_length": 3,
        "block_tokens": 16,
        "hash_ids": 5,
    }
    shared = [len({*each["hash_ids"]} & {*first["hash_ids"]}) for each in recorded]
    assert (shared, file.stat().st_mode & 0o777) == ([5, 5, 3, 0], 0o600)
    assert "4 requests use 20 blocks of 16 tokens, 12 of them distinct" in ucm("replay", file).out


def test_the_ids_of_a_prompt_cannot_be_computed_again(start, files):
    for _ in range(2):
        start(settings=ON).run(PROMPT)
    start()
    one, other = ({*entries(file)[0]["hash_ids"]} for file in files())
    assert (len(one), one & other) == (5, set())


def test_replay_takes_requests_in_their_order_of_arrival(start, files):
    engine = start(settings={"use_lite": True})
    engine.add(PROMPT[:20], max_tokens=30)
    engine.requests["0"].arrival_time -= 1
    engine.add(prompt_of("quick", 40))
    engine.drain()
    start()
    assert [each["input_length"] for each in entries(*files())] == [40, 20]
    assert [each.blocks for each in read_trace(*files())] == [[0, 1], [2, 3, 4]]


def test_the_traces_of_all_runs_keep_to_the_capacity(start, files, workspace, ucm_log):
    (folder := workspace.root / "ucm/traces").mkdir(parents=True)
    (folder / "trace-earlier.jsonl").write_bytes(bytes((1 << 20) - 400))
    engine = start(settings=ON | {"trace_capacity": "1MiB"})
    assert [engine.run(PROMPT) for _ in range(4)] == [0, 72, 72, 72]
    eventually(lambda: "have reached trace_capacity, 1.0 MiB" in ucm_log.text)
    assert len(entries(files()[-1])) == 2
    assert engine.run(PROMPT) == 72


def test_a_disk_that_hangs_holds_up_no_request(start, monkeypatch, ucm_log):
    go = threading.Event()
    monkeypatch.setattr(trace.TraceRecorder, "_append", lambda *_: go.wait(60))
    monkeypatch.setattr(trace, "_MAX_WAITING", 1)
    engine = start(settings=ON)
    eventually(lambda: engine.run(PROMPT) and "the trace leaves requests out" in ucm_log.text)
    go.set()
