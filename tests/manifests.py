"""Reads the Kubernetes manifests."""

from pathlib import Path

import yaml

DEPLOY = Path(__file__).parents[1] / "deploy"
_FILES = {file.stem: list(yaml.safe_load_all(file.read_text())) for file in DEPLOY.glob("*.yaml")}
MANIFESTS = sorted(name for name, documents in _FILES.items() if "kind" in documents[0])


def resources_of(name, kind=None):
    return [each for each in _FILES[name] if kind in (None, each["kind"])]


def engine_pods(name):
    pods = [each["spec"]["template"] for each in resources_of(name, "Deployment")]
    engines = [each for each in pods if each["spec"]["containers"][0]["name"] == "vllm"]
    assert engines
    return engines


def flags_of(pod):
    return dict(each.split("=", 1) for each in pod["spec"]["containers"][0]["args"])
