"""A real Prometheus scrapes vLLM under traffic, and answers each panel and alert."""

import contextlib
import json
import math
import os
import pty
import re
import subprocess
import sys
from pathlib import Path

import httpx
import yaml

from harness.cli import UCM, ucm
from harness.server import free_port, quick_flags, ucm_flags
from tests.engine.support import complete, eventually, prompt_of, serving, settings_of
from ucm._metrics.catalogue import CATALOGUE, UPSTREAMS, Kind

DEPLOY = Path(__file__).parents[2] / "deploy"
PROMETHEUS = Path(sys.prefix, "prometheus/bin/prometheus")


@contextlib.contextmanager
def prometheus(folder, target):
    config = {
        "global": {"scrape_interval": "250ms", "evaluation_interval": "250ms"},
        "rule_files": [str(DEPLOY / "alerts.yaml")],
        "scrape_configs": [{"job_name": "vllm", "static_configs": [{"targets": [target]}]}],
    }
    (folder / "prometheus.yaml").write_text(yaml.safe_dump(config))
    address = f"127.0.0.1:{free_port()}"
    flags = ["--config.file=prometheus.yaml", f"--web.listen-address={address}"]
    with subprocess.Popen([PROMETHEUS, *flags], cwd=folder) as process:

        def query(expression):
            expression = expression.replace("$model_name", "tiny").replace("$__rate_interval", "5m")
            with contextlib.suppress(httpx.ConnectError):
                reply = httpx.get(f"http://{address}/api/v1/query", params={"query": expression})
                if reply.status_code != httpx.codes.SERVICE_UNAVAILABLE:  # still starting
                    assert reply.is_success, reply.text
                    return [float(each["value"][1]) for each in reply.json()["data"]["result"]]
            return []

        try:
            yield query
        finally:
            process.kill()


def watch_top(url, until):
    """What `ucm top` draws on a terminal, up to that text."""
    screen, terminal = pty.openpty()
    command = [UCM, "top", "--url", url, "--interval", "0.1"]
    environment, shown = {**os.environ, "TERM": "xterm", "COLUMNS": "120"}, b""
    with subprocess.Popen(command, stdout=terminal, env=environment) as top:
        os.close(terminal)
        with open(screen, "rb", 0) as file:
            while until.encode() not in shown:
                shown += file.read(4096)
            top.kill()
    return shown.decode()


def test_every_panel_and_alert_has_data(model, workspace):
    settings = settings_of(workspace, cache_buffer_capacity_gb="4MiB") | {
        "ucm_sparse_config": {"Sketch": {"min_tokens": 512}},
        "ucm_serving": {"cache_path": str(workspace.root)},
        "enable_record_traces": True,
        "trace_directory": str(workspace.root / "traces"),
    }
    flags = [*quick_flags(), *ucm_flags(settings), "--served-model-name=tiny", "--block-size=32"]
    secret = "t101 t202 t303"
    with (
        serving(model, flags, workspace, forks=True) as server,
        prometheus(workspace.root, f"127.0.0.1:{server.port}") as query,
    ):

        def ask(seed, length, **more):
            server.reset_prefix_cache()
            return complete(server, prompt_of(seed, length), cache={"no-cache": True}, **more)

        def total(selector):
            return sum(query(f"ucm:{selector}"))

        def top():
            return ucm("top", "--json", "--url", server.url).json

        # Each series is there before any request, or a rate would miss its first counts.
        counters = [name for name, metric in CATALOGUE.items() if metric.kind is Kind.COUNTER]
        for name in {*counters} - {"vetoes"}:
            eventually(lambda name=name: {*query(f"ucm:{name}_total")} == {0})
        assert query('ucm:cache_impaired{worker_id="scheduler-0"}') == [0, 0, 0]
        for _ in range(2):
            ask(0, 70)
        for seed in (1, 2, 3):  # of which Cache holds one
            ask(seed, 700)
        complete(server, secret)
        complete(server, secret)
        eventually(lambda: len(workspace.records()) >= 19)
        ask(1, 700)
        for record in workspace.records():
            record.write_bytes(b"spoilt")
        ask(2, 700)
        assert ask(4, 70, kv_transfer_params={"ucm_pin": True}).tokens

        alert = 'ALERTS{alertname="UcmDamagedRecords", alertstate="firing", tier="Posix"}'
        eventually(lambda: query(alert) and total("pinned_bytes") == 68 * 4096)
        assert total('missed_tokens_total{reason="new"}') == 2 * 64 + 3 * 672
        assert total('hit_tokens_total{tier="Posix"}') > 0
        eventually(lambda: total('answers_total{source="exact"}') == 1)  # on a clock of its own
        assert total('sparse_blocks_total{use="skipped"}') > 0
        for name in UPSTREAMS:
            worker = '!="0"' if name == "interval_lookup_hit_rates" else '="0"'
            assert total(f'{name}_sum{{model_name="tiny", worker_id{worker}}}') > 0

        figures = top()
        assert figures["missed_tokens"]["new"] == 2 * 64 + 3 * 672
        assert figures["hit_tokens"]["Posix"] == total('hit_tokens_total{tier="Posix"}')
        computed = sum(query("vllm:request_prefill_time_seconds_sum"))
        assert 0 < figures["prefill_saved_seconds"][""] < computed
        assert re.search(r"Missed: new +2,144 +\d+\.\d% +0/s", watch_top(server.url, "B/s"))

        (trace,) = (workspace.root / "traces").iterdir()
        eventually(lambda: trace.read_text().count('"input_length":70,') == 3)
        assert ucm("replay", trace, "--json").json["block_references"] == 3 + 5 * 6

        # No step follows a purge, but the idle engine's figures do.
        (workspace.root / "ucm.json").write_text(json.dumps(settings))
        assert top()["used_bytes"]["Cache"] > 0
        ucm("purge", "--all", "--yes", "--config", workspace.root / "ucm.json")
        eventually(lambda: top()["used_bytes"]["Cache"] == top()["pinned_bytes"][""] == 0)

        panels = json.loads((DEPLOY / "grafana.json").read_text())["panels"]
        queries = [target["expr"] for panel in panels for target in panel["targets"]]
        assert [each for each in queries if not any(map(math.isfinite, query(each)))] == []
        (group,) = yaml.safe_load((DEPLOY / "alerts.yaml").read_text())["groups"]
        conditions = [re.sub(" > ", " > bool ", rule["expr"]) for rule in group["rules"]]
        assert [each for each in conditions if not query(each)] == []
        unshown = {name for name in CATALOGUE if f"ucm:{name}" not in "".join(queries)}
        assert unshown == {"vetoes"}
        assert secret not in server.log()
