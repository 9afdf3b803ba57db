"""A real Prometheus scrapes vLLM under traffic, and answers each panel and alert."""

import contextlib
import json
import math
import re
import subprocess
import sys
from pathlib import Path

import httpx
import yaml

from harness.server import free_port, quick_flags, ucm_flags
from tests.engine.support import complete, eventually, prompt_of, serving, settings_of
from ucm._metrics.catalogue import CATALOGUE, UPSTREAMS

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


def test_every_panel_and_alert_has_data(model, workspace):
    settings = settings_of(workspace, cache_buffer_capacity_gb="4MiB") | {
        "ucm_sparse_config": {"Sketch": {"min_tokens": 512}},
        "ucm_serving": {"cache_path": str(workspace.root)},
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

        # Each series is scraped before its traffic, or a rate of it would be 0.
        for _ in range(2):
            ask(0, 70)
        eventually(lambda: query("ucm:load_speed_count") and query("ucm:answers_total"))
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

        panels = json.loads((DEPLOY / "grafana.json").read_text())["panels"]
        queries = [target["expr"] for panel in panels for target in panel["targets"]]
        assert [each for each in queries if not any(map(math.isfinite, query(each)))] == []
        (group,) = yaml.safe_load((DEPLOY / "alerts.yaml").read_text())["groups"]
        conditions = [re.sub(" > ", " > bool ", rule["expr"]) for rule in group["rules"]]
        assert [each for each in conditions if not query(each)] == []
        unshown = {name for name in CATALOGUE if f"ucm:{name}" not in "".join(queries)}
        assert unshown == {"vetoes"}
        assert secret not in server.log()
