"""The manual's examples run. The one that needs an engine is in tests/engine/test_handler.py."""

import ast
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from scripts.manual import refreshed
from ucm._settings.config import read_config

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/**/*.md"))]
MANIFESTS = sorted(ROOT.glob("deploy/*.yaml"))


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


def yaml_configs():
    yield from blocks("yaml")
    for file in sorted(ROOT.glob("examples/*.yaml")):
        yield pytest.param(file.read_text(), id=file.stem)
    for file in sorted(ROOT.glob("examples/*.py")):
        for text in re.findall(r'^ucm_connectors:\n.*?(?=^""")', file.read_text(), re.M | re.S):
            yield pytest.param(text, id=file.stem)
    for file in MANIFESTS:
        for each in yaml.safe_load_all(file.read_text()):
            if each.get("kind") == "ConfigMap":
                yield pytest.param(each["data"]["ucm.yaml"], id=file.stem)


@pytest.mark.parametrize("text", list(yaml_configs()))
def test_a_config_is_accepted_as_it_is_written(text, tmp_path):
    (tmp_path / "ucm.yaml").write_text(text)
    from_file = read_config({"UCM_CONFIG_FILE": str(tmp_path / "ucm.yaml")})
    assert (from_file.warnings, from_file.unneeded) == ([], [])
    assert read_config(yaml.safe_load(text)).store == from_file.store


def ucm_settings_in(connector):
    settings = connector.get("kv_connector_extra_config", {})
    if connector["kv_connector"].startswith("UCM"):
        yield settings
    for inner in settings.get("connectors", ()):
        yield from ucm_settings_in(inner)


def test_each_connector_config_on_a_command_line_is_accepted(monkeypatch):
    monkeypatch.chdir(ROOT)
    files = [*PAGES, *MANIFESTS, *ROOT.glob("examples/*.py")]
    text = "".join(file.read_text() for file in files)
    commands = re.findall(r"--kv-transfer-config[ =\\\n]+'?(\{[^']*)'", text)
    settings = [each for command in commands for each in ucm_settings_in(json.loads(command))]
    assert len(settings) >= 10
    for each in settings:
        assert read_config(each).warnings == []


@pytest.mark.parametrize("name", ["blend", "rerope"])
def test_an_example_programs_config_is_accepted(name):
    """Running one takes an engine, so only its config is evaluated, with what that refers to."""
    nodes = list(ast.walk(ast.parse((ROOT / f"examples/{name}.py").read_text())))
    (settings,) = (
        value
        for node in nodes
        if isinstance(node, ast.Dict)
        for key, value in zip(node.keys, node.values, strict=True)
        if getattr(key, "value", None) == "kv_connector_extra_config"
    )
    used = {node.id for node in ast.walk(settings) if isinstance(node, ast.Name)}
    names = {"folder": "/kv"}
    for node in nodes:
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) in used:
            exec(ast.unparse(node), names)
    assert read_config(eval(ast.unparse(settings), names)).warnings == []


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
        r"`((?:src|tests|bench|deploy|examples|include|harness|scripts)/[\w/.-]*)`", text
    ):
        assert (ROOT / path).exists(), path
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.M)
    assert set(re.findall(r"`make ([\w-]+)", text)) <= set(targets)
    assert refreshed(text) == text, "run `make docs`"


def test_each_page_that_the_code_names_exists():
    folders = ("python", "src", "include", "bench", "deploy", "examples", "harness", "tests")
    files = [file for each in folders for file in (ROOT / each).rglob("*")]
    text = "".join(
        file.read_text() for file in files if file.suffix in (".py", ".c", ".h", ".yaml")
    )
    named = set(re.findall(r"docs/[\w/-]+\.md", text))
    assert len(named) > 5
    assert {each for each in named if not (ROOT / each).exists()} == set()


def test_the_readme_links_to_each_page():
    linked = re.findall(r"\]\((docs/[^#)]*)", (ROOT / "README.md").read_text())
    assert set(ROOT.glob("docs/**/*.md")) <= {ROOT / each for each in linked}
