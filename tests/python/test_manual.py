"""The manual's examples run. The one that needs an engine is in tests/engine/test_handler.py."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from harness.manual import refreshed
from ucm._config import read_config

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/*.md"))]


def blocks(language):
    found = [
        pytest.param(block, id=page.stem)
        for page in PAGES
        for block in re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)
    ]
    assert found
    return found


@pytest.mark.parametrize("program", [each for each in blocks("python") if "vllm" not in each[0][0]])
def test_a_program_runs(program, tmp_path):
    program = program.replace("/tmp/kv", str(tmp_path / "kv"))
    subprocess.run([sys.executable, "-c", program], check=True, cwd=tmp_path)


@pytest.mark.parametrize("text", blocks("yaml"))
def test_a_config_is_accepted(text):
    settings = yaml.safe_load(text)
    if not any(key.startswith("ucm_") for key in settings):
        settings = {"ucm_connectors": [{"ucm_connector_config": settings}]}
    assert read_config(settings).warnings == []


def test_each_connector_config_on_a_command_line_is_accepted(monkeypatch):
    monkeypatch.chdir(ROOT)
    commands = "".join(each[0][0] for each in blocks("sh"))
    configs = [json.loads(each) for each in re.findall(r"--kv-transfer-config '([^']*)'", commands)]
    assert len(configs) >= 5
    for config in configs:
        assert read_config(config.get("kv_connector_extra_config")).warnings == []


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_a_pages_links_files_and_targets_exist_and_its_tables_are_fresh(page):
    text = page.read_text()
    for path, anchor in re.findall(r"\]\((?!http)([^#)]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
    for path in re.findall(
        r"`((?:src|tests|bench|deploy|examples|include|harness)/[\w/.-]*)`", text
    ):
        assert (ROOT / path).exists(), path
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.M)
    assert set(re.findall(r"`make ([\w-]+)", text)) <= set(targets)
    assert refreshed(text) == text, "run `make docs`"
