"""`ucm top`, on servers of its own. tests/engine/test_metrics.py runs it on vLLM."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from harness.cli import ucm
from harness.server import free_port
from ucm._cli.server_metrics import Snapshot

TWO_ENGINES = """\
# TYPE kv_hit_tokens_total counter
kv_hit_tokens_total{worker_id="scheduler-0",tier="Cache"} 100
kv_hit_tokens_total{worker_id="scheduler-1",tier="Cache"} 200
# TYPE kv_missed_tokens_total counter
kv_missed_tokens_total{worker_id="scheduler-0",reason="private"} 100
kv_missed_tokens_total{worker_id="scheduler-0",reason="fork"} 0
# TYPE kv_cache_impaired gauge
kv_cache_impaired{worker_id="scheduler-0",reason="private"} 1
# TYPE kv_prefill_saved_seconds_total counter
kv_prefill_saved_seconds_total{worker_id="scheduler-0"} 90
# TYPE kv_loaded_bytes_total counter
kv_loaded_bytes_total{worker_id="0",tier="Cache"} 1024
kv_loaded_bytes_total{worker_id="1",tier="Cache"} 1024
# TYPE kv_used_bytes gauge
kv_used_bytes{worker_id="0",tier="Cache"} 4096
kv_used_bytes{worker_id="1",tier="Cache"} 4096
"""


@pytest.fixture
def top():
    pages = {"/v1/models": '{"data": [{"id": "m"}]}'}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + pages[self.path].encode())

    def run(metrics):
        pages["/metrics"] = metrics
        return ucm("top", "--url", f"127.0.0.1:{server.server_port}")

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield run
        server.shutdown()


def test_counters_add_up_and_shared_gauges_do_not_under_any_prefix(top):
    lines = [" ".join(line.split()) for line in top(TWO_ENGINES).out.splitlines()]
    assert lines[1].startswith("private: ")
    assert lines[2:] == [
        "Prefill saved: 1.5 min",
        "",
        "Prompt tokens Since start Share",
        "Hit in Cache 300 75.0%",
        "Missed: private 100 25.0%",
        "",
        "Tier State Used Loaded Saved",
        "Cache up 4.0 KiB 2.0 KiB 0 B",
    ]


@pytest.mark.parametrize(
    ("metrics", "cause"), [("up 1\n", "has nothing from UCM"), ("<p> a b c", "cannot read")]
)
def test_a_server_without_ucms_metrics_is_explained(top, metrics, cause):
    outcome = top(metrics)
    assert (outcome.code, cause in outcome.err) == (3, True)


def test_bad_options_are_refused():
    url = f"127.0.0.1:{free_port()}"
    assert (ucm("top", "--url", url).code, ucm("top", "--url", url, "--interval", "nan").code) == (
        3,
        2,
    )


def test_a_restart_gives_no_rates():
    first, second = (Snapshot(at, {"hit_tokens": {"Cache": 10.0 * at}}) for at in (1, 3))
    assert second.since(first) == Snapshot(2, {"hit_tokens": {"Cache": 20}})
    assert first.since(second) is None
