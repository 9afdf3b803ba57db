"""A real Prometheus finds the manifests' pods, which a stand-in for Kubernetes' API lists."""

import contextlib
import copy
import json
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
import yaml

from harness.server import free_port
from tests.backends.support import eventually
from tests.manifests import DEPLOY, MANIFESTS, resources_of

PROMETHEUS = Path(sys.prefix, "prometheus/bin/prometheus")


def pods_at(ports):
    for name in MANIFESTS:
        for deployment in resources_of(name, "Deployment"):
            pod = copy.deepcopy(deployment["spec"]["template"])
            pod["metadata"] |= {"name": f"{name}-{deployment['metadata']['name']}"}
            for each in pod["spec"]["containers"][0].get("ports", ()):
                each["containerPort"] = ports[each["containerPort"]]
            yield pod | {"status": {"podIP": "127.0.0.1"}}


class _Cluster(BaseHTTPRequestHandler):
    def do_GET(self):
        pods = {"kind": "PodList", "apiVersion": "v1", "items": [*pods_at(self.server.ports)]}
        self.send_response_only(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        if "watch=true" in self.path:
            self.rfile.read()
        elif self.path.startswith("/api/v1/pods"):
            self.wfile.write(json.dumps(pods).encode())


def test_the_scrape_config_finds_each_engine_once_and_no_router(tmp_path):
    with contextlib.ExitStack() as cleanup:
        cluster = cleanup.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), _Cluster))
        events = cleanup.enter_context(socket.create_server(("127.0.0.1", 0)))
        cluster.ports = {8000: cluster.server_port, 5557: events.getsockname()[1]}
        threading.Thread(target=cluster.serve_forever, daemon=True).start()
        cleanup.callback(cluster.shutdown)
        config = yaml.safe_load((DEPLOY / "prometheus.yaml").read_text())
        (discovery,) = config["scrape_configs"][0]["kubernetes_sd_configs"]
        discovery["api_server"] = f"http://127.0.0.1:{cluster.server_port}"
        (tmp_path / "prometheus.yml").write_text(yaml.safe_dump(config))
        (tmp_path / "alerts.yaml").symlink_to(DEPLOY / "alerts.yaml")
        address = f"127.0.0.1:{free_port()}"
        command = [PROMETHEUS, f"--web.listen-address={address}"]
        cleanup.callback(cleanup.enter_context(subprocess.Popen(command, cwd=tmp_path)).kill)

        def ask(path):
            with contextlib.suppress(httpx.ConnectError):
                reply = httpx.get(f"http://{address}/api/v1/{path}")
                if reply.is_success:
                    return reply.json()["data"]
            return {}

        eventually(lambda: ask("targets").get("activeTargets"))
        assert sorted(each["labels"]["instance"] for each in ask("targets")["activeTargets"]) == [
            "disaggregated-decoder",
            "disaggregated-prefiller",
            "fleet-engine",
            "one-host-engine",
        ]
        assert [each["name"] for each in ask("rules")["groups"]] == ["ucm"]
