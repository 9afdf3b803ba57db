"""Arrows point one way in python/ucm: between its folders, and between its files."""

import ast
import graphlib
from fnmatch import fnmatch
from pathlib import Path

PACKAGE = Path(__file__).parents[2] / "python/ucm"

# Each folder may use only those before it. A few modules have a place apart from their folder's,
# because users import them by that path.
LAYERS = """
    .  store  _bridge  _core.py  _settings/sparse  _settings  utils.py
    _metrics  observability.py  shared  shared/metrics
    store/_views  store/pipeline  store/nfsstore  store/pcstore  store/mooncakestore
    _weights  _inspection  _transfer  _prefix  _prefix/scheduler  _prefix/worker  sparse
    integration  integration/vllm/_engine  integration/vllm/_patches  integration/vllm/_identity
    integration/vllm/_sparse  integration/vllm/_sparse/blend  integration/vllm/_connector
    integration/vllm/_serving  serving  serving/_http  integration/vllm  integration/vllm/patch
    integration/sglang  _cli  _cli/commands  __main__.py
""".split()  # noqa: SIM905
MAY_IMPORT_VLLM = ("integration/vllm/*", "serving/_handler.py", "serving/_generation.py")


def file_of(module):
    path = PACKAGE.parent.joinpath(*module.split("."))
    files = (path.with_suffix(".py"), path / "__init__.py")
    return next((file.relative_to(PACKAGE) for file in files if file.exists()), None)


def imports_by_file():
    found = {}
    for file in PACKAGE.rglob("*.py"):
        modules = found[file.relative_to(PACKAGE)] = set()
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                modules |= {each.name for each in node.names}
            elif isinstance(node, ast.ImportFrom):
                inner = (f"{node.module}.{each.name}" for each in node.names)
                modules |= {each if file_of(each) else node.module for each in inner}
    return found


def layer_of(file):
    return str(file) if str(file) in LAYERS else str(file.parent)


def test_each_folder_is_named_once():
    assert sorted(set(map(layer_of, imports_by_file()))) == sorted(LAYERS)


def test_imports_point_down_and_make_no_cycle():
    uses = {file: {*map(file_of, used)} - {None} for file, used in imports_by_file().items()}
    assert sum(map(len, uses.values())) > 500
    upward = [
        f"{file} -> {other}"
        for file, used in uses.items()
        for other in used
        if LAYERS.index(layer_of(other)) > LAYERS.index(layer_of(file))
    ]
    assert upward == []
    graphlib.TopologicalSorter(uses).prepare()


def test_few_modules_know_an_engine_and_none_the_repositorys_own_tools():
    for file, used in imports_by_file().items():
        packages = {each.partition(".")[0] for each in used}
        assert "vllm" not in packages or any(fnmatch(file, each) for each in MAY_IMPORT_VLLM), file
        assert "sglang" not in packages or fnmatch(file, "integration/sglang/*"), file
        assert packages.isdisjoint({"tests", "harness", "bench", "examples"}), file
