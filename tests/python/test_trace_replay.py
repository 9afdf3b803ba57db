import json

import pytest

from bench.trace_replay import TraceError, lru_hits, read_trace, replay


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
    ("line", "cause"),
    [
        (b'{"hash_ids": [1', "not JSON"),
        (b"\xff\xff\xff", "not JSON"),
        (b"[1, 2]", "hash_ids"),
        (b'{"hash_ids": [1, true]}', "hash_ids"),
        (b'{"hash_ids": [1], "timestamp": "noon"}', "timestamp"),
        (b'{"hash_ids": [1], "timestamp": NaN}', "timestamp"),
    ],
)
def test_a_bad_line_of_a_trace_is_named_with_its_cause(tmp_path, line, cause):
    with pytest.raises(TraceError, match=f"line 3: .*{cause}"):
        read_trace(trace_of(tmp_path, b'{"hash_ids": [1]}\n\n' + line))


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
    requests = read_trace(trace_of(tmp_path, "\n".join(lines).encode()))
    hits, lru = replay(requests, 100, wall_clock=False)
    assert lru == 0
    assert hits > 300
