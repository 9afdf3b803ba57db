import socket
from pathlib import Path

import pytest
import yaml

from ucm._core import Store
from ucm._settings.config import read_config

DEPLOY = Path(__file__).parents[2] / "deploy"


@pytest.fixture
def closed_port():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        yield unheard.getsockname()[1]


@pytest.mark.parametrize("name", ["one-host", "fleet", "disaggregated"])
def test_a_manifests_settings_open_its_store(name, workspace, closed_port, monkeypatch):
    (text,) = (
        each["data"]["ucm.yaml"]
        for each in yaml.safe_load_all((DEPLOY / f"{name}.yaml").read_text())
        if each["kind"] == "ConfigMap"
    )
    text = text.replace("/mnt/kv", str(workspace.disk))
    text = text.replace("minio.storage.svc:9000", f"127.0.0.1:{closed_port}")
    (workspace.root / "ucm.yaml").write_text(text)
    monkeypatch.setenv("UCM_CONFIG_FILE", str(workspace.root / "ucm.yaml"))
    for variable in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(variable, "unused")
    here = [("device", "none"), ("cache_directory", str(workspace.pools)), ("timeout_ms", "200")]
    store = Store([*read_config(None).store, *here, ("cache_buffer_capacity_gb", "2MiB")])
    store.close()
    assert store.tiers == ["Cache", {"one-host": "Posix", "fleet": "NFS"}.get(name, "S3")]
