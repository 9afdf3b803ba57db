import gzip
import json
import random
from xml.etree import ElementTree

import pytest

from harness.cli import ucm
from ucm._cli.live_replay import Pace, prompt_of
from ucm._cli.simulation import estimate, lru_hits, max_hits, replay
from ucm._cli.trace import Request, TraceError, read_trace

ENTRIES = [{"hash_ids": [7, 9], "input_length": 600}, {"hash_ids": [7.0], "timestamp": 5}]
LINES = "\n".join(map(json.dumps, ENTRIES))


def trace_of(tmp_path, content):
    path = tmp_path / "trace.jsonl"
    path.write_bytes(content)
    return path


def test_a_trace_is_read_as_an_editor_saves_it(tmp_path):
    saved = b'\xef\xbb\xbf{"hash_ids": [7, 9]}\r\n\r\n \n{"hash_ids": [7, -1], "timestamp": 2.5}'
    requests = read_trace(trace_of(tmp_path, saved))
    assert [(each.blocks, each.milliseconds) for each in requests] == [
        ([0, 1], None),
        ([0, 2], 2.5),
    ]
    assert lru_hits(requests, 1) == 1


@pytest.mark.parametrize(
    "saved",
    [
        LINES.replace("\n", "\r").encode(),
        LINES.replace("\n", "\n\ufeff").encode(),
        gzip.compress(LINES.encode(), mtime=0),
        json.dumps(ENTRIES, indent=2).encode(),
        "".join(json.dumps(entry, indent=2) for entry in ENTRIES).encode(),
    ],
    ids=["cr", "joined", "gzip", "array", "jq"],
)
def test_a_trace_is_read_as_tools_save_it(tmp_path, saved):
    assert read_trace(trace_of(tmp_path, saved)) == [Request([0, 1], None, 600), Request([0], 5)]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"hash_ids": [1', "not JSON"),
        (b"\xff\xff\xff", "not JSON"),
        (b"[1, 2]", "hash_ids"),
        (b'{"hash_ids": [1, true]}', "hash_ids"),
        (b'{"hash_ids": [1], "timestamp": "noon"}', "timestamp"),
        (b'{"hash_ids": [1], "timestamp": NaN}', "timestamp"),
        (b'{"hash_ids": [1], "input_length": -1}', "input_length"),
    ],
)
def test_a_bad_line_of_a_trace_is_named_with_its_cause(tmp_path, line, cause):
    with pytest.raises(TraceError, match=f"line 3: .*{cause}"):
        read_trace(trace_of(tmp_path, b'{"hash_ids": [1]}\n\n' + line))


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_a_trace_in_another_encoding_is_refused_with_the_fix(tmp_path, encoding):
    saved = LINES.replace("input_length", "é" if encoding == "cp1252" else "e").encode(encoding)
    with pytest.raises(TraceError, match=r"line 1: .*(UTF-16|in UTF-8).*: .* UTF-8$"):
        read_trace(trace_of(tmp_path, saved))


def test_a_trace_that_is_missing_or_empty_is_refused(tmp_path):
    with pytest.raises(TraceError, match="cannot read"):
        read_trace(tmp_path / "absent")
    with pytest.raises(TraceError, match="names no block"):
        read_trace(trace_of(tmp_path, b'{"hash_ids": []}\n'))


def test_cache_hits_the_regulars_that_lru_loses_among_strangers(tmp_path):
    chains = [1000 + turn if turn % 5 else turn // 5 % 4 for turn in range(600)]
    lines = [
        json.dumps({"timestamp": turn * 1000, "hash_ids": [chain * 8 + i for i in range(8)]})
        for turn, chain in enumerate(chains)
    ]
    trace, plot = trace_of(tmp_path, "\n".join(lines).encode()), tmp_path / "curve.svg"
    flags = ["--capacity", "50MiB", "--capacity", "200%", "--bytes-per-token", "1KiB"]
    small, whole = ucm("replay", trace, *flags, "--plot", plot, "--json").json["capacities"]
    assert small["blocks"] == pytest.approx(100, abs=4)
    assert small["bytes"] == small["blocks"] * 512 * 1024
    assert small["lru_hit_ratio"] == 0
    assert small["hit_ratio"] > 300 / 4800
    assert (whole["blocks"], whole["hit_ratio"]) == (484 * 8, 116 / 600)
    curves = ElementTree.parse(plot).findall("{*}polyline")
    lru, ours = ([float(at.split(",")[1]) for at in each.get("points").split()] for each in curves)
    assert lru[0] > ours[0] > ours[1] == lru[1]
    assert "19.33%" in ucm("replay", "-", "--capacity", "100%", stdin=trace.read_bytes()).out


def test_a_write_budget_is_replayed_through_a_directory(tmp_path):
    chains = [1000 + turn if turn % 5 else turn // 5 % 4 for turn in range(600)]
    lines = [
        json.dumps({"timestamp": turn * 60_000, "hash_ids": [chain * 8 + i for i in range(8)]})
        for turn, chain in enumerate(chains)
    ]
    flags = [trace_of(tmp_path, "\n".join(lines).encode()), "--capacity", "100%", "--daily-writes"]
    (ample,) = ucm("replay", *flags, "1000%", "--json").json["capacities"]
    assert (ample["written_blocks"], ample["hit_ratio"]) == (484 * 8, 116 / 600)
    (scarce,) = ucm("replay", *flags, "25%", "--json").json["capacities"]
    assert scarce["written_blocks"] == pytest.approx(484 * 2, rel=0.06)
    assert scarce["hit_ratio"] > 0.9 * ample["hit_ratio"]
    assert "Written" in ucm("replay", *flags, "200blocks").out
    assert "give from 128" in ucm("replay", *flags, "5blocks").err


def test_a_block_hits_only_after_the_same_prefix(tmp_path):
    quoting = [[1, 7, 8], [2, 7, 8], [1, 9, 8], [2, 9, 8], [2, 7, 7]]
    trace = trace_of(tmp_path, json.dumps([{"hash_ids": ids} for ids in quoting]).encode())
    whole = ucm("replay", trace, "--capacity", "100%", "--json").json["capacities"][-1]
    assert (whole["blocks"], whole["hit_ratio"], whole["lru_hit_ratio"]) == (11, 4 / 15, 4 / 15)
    first, second, *_ = (prompt_of(each, Pace(16, 1, 1, None, 0)) for each in read_trace(trace))
    assert first[:16] != second[:16]
    assert first[16:] == second[16:]


def test_a_sample_estimates_a_capacity_that_is_too_large_to_replay():
    chance = random.Random(0)
    chains = [int(chance.random() ** 2 * 600) for _ in range(1500)]
    requests = [
        Request([0, *range(1 + 12 * chain, 13 + 12 * chain)], 1000 * turn)
        for turn, chain in enumerate(chains)
    ]
    exact, sampled = replay(requests, 2000), estimate(requests, 2000, 500)
    assert sampled.sampling == 4
    assert exact.hits < 0.8 * max_hits(requests)
    assert (sampled.hits, sampled.lru_hits) == pytest.approx((exact.hits, exact.lru_hits), rel=0.05)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--capacity", "64"], "such as 5%"),
        (["--capacity", "64GiB"], "also give --model"),
        (["--capacity", "0%"], "holds no block"),
        (["--model", "/absent"], "cannot read /absent"),
        (["--plot", "curve.png"], "ends in .svg"),
        (["--daily-writes", "25%"], "needs times"),
        (["--speed", "2"], "also give --url"),
    ],
)
def test_replay_names_what_is_wrong(flags, message):
    outcome = ucm("replay", "-", *flags, stdin=LINES.encode())
    assert outcome.code == 2
    assert message in outcome.err
