import socket
from pathlib import PurePath

import kubernetes_validate
import pytest
import yaml

from harness.cli import ucm
from tests.backends.support import Prompt
from tests.manifests import MANIFESTS, engine_pods, flags_of, resources_of
from ucm._core import Store
from ucm._settings.config import read_config

pytestmark = pytest.mark.parametrize("name", MANIFESTS)


@pytest.fixture
def closed_port():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        yield unheard.getsockname()[1]


@pytest.fixture
def open_store(name, workspace, closed_port, monkeypatch):
    (text,) = (each["data"]["ucm.yaml"] for each in resources_of(name, "ConfigMap"))
    here = {
        "/mnt/kv": workspace.disk,
        "/mnt/cache": workspace.pools,
        "minio.storage.svc:9000": f"127.0.0.1:{closed_port}",
        "capacity_gb: 48": "capacity_gb: 8MiB\n      timeout_ms: 200",
    }
    for theirs, ours in here.items():
        text = text.replace(theirs, str(ours))
    (workspace.root / "ucm.yaml").write_text(text)
    monkeypatch.setenv("UCM_CONFIG_FILE", str(workspace.root / "ucm.yaml"))
    for variable in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(variable, "unused")
    return lambda: Store([*read_config(None).store, ("device", "host")])


def test_a_manifests_cache_outlives_a_clean_stop_until_it_is_freed(name, open_store, workspace):
    store, prompt = open_store(), Prompt(4)
    assert store.tiers == ["Cache", {"one-host": "Posix", "fleet": "NFS"}.get(name, "S3")]
    prompt.dump(store).finish()
    store.close()
    store = open_store()
    assert prompt.served_by(store) == {"Cache"}
    store.close()
    ucm("free", "--discard", "--config", workspace.root / "ucm.yaml")
    assert list(workspace.pools.iterdir()) == []


@pytest.mark.parametrize("version", ["1.30", "1.37"])
def test_a_manifest_fits_kubernetes_schemas(name, version):
    resources = resources_of(name)
    checked = [kubernetes_validate.validate(each, version, strict=True) for each in resources]
    assert set(checked) == {version}


def test_what_a_pod_must_keep_is_on_volumes_that_outlive_it(name):
    (config,) = resources_of(name, "ConfigMap")
    (connector,) = yaml.safe_load(config["data"]["ucm.yaml"])["ucm_connectors"]
    settings = connector["ucm_connector_config"]
    for pod in engine_pods(name):
        (container,) = pod["spec"]["containers"]
        volumes = {each["name"]: each for each in pod["spec"]["volumes"]}
        at = {each["mountPath"]: volumes[each["name"]] for each in container["volumeMounts"]}
        variables = {each["name"]: each.get("value") for each in container["env"]}
        assert PurePath(at[settings["cache_directory"]]["hostPath"]["path"]).match("/dev/shm/*")
        for path in filter(None, [variables["HF_HOME"], settings.get("storage_backends")]):
            assert at[path].keys() & {"hostPath", "persistentVolumeClaim"}


def test_a_rollout_needs_no_spare_gpu_and_lets_requests_end(name):
    for deployment in resources_of(name, "Deployment"):
        strategy, pod = deployment["spec"]["strategy"], deployment["spec"]["template"]
        if pod in engine_pods(name):
            assert strategy["type"] == "Recreate" or strategy["rollingUpdate"]["maxSurge"] == 0
            (container,) = pod["spec"]["containers"]
            _, pause = container["lifecycle"]["preStop"]["exec"]["command"]
            draining = int(flags_of(pod)["--shutdown-timeout"])
            assert int(pause) + draining < pod["spec"]["terminationGracePeriodSeconds"]
