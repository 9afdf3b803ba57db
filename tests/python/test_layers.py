"""Arrows point down: a module uses only its own layer and those listed before it."""

import ast
import graphlib
import re
from fnmatch import fnmatch
from pathlib import Path

ROOT = Path(__file__).parents[2]

C_LAYERS = {
    "base": "",
    "key": "base",
    "device": "base",
    "tier": "base device",
    "store": "base key device tier",
    "inspect": "base tier store",
    "sparse": "base",
    "rope": "base sparse",
    "guards": "base",
    "answers": "base guards",
}

# A module is in the first layer that has its whole name, or else in the last that has a pattern.
PYTHON_LAYERS = {
    "base": "ucm ucm._errors ucm._native ucm._rate_limit ucm.logger ucm._ids ucm._names",
    "files": "ucm._config_file ucm._upstream_settings ucm._shared_memory",
    "versions": "ucm._vllm_versions",
    "metrics": "ucm._metrics* ucm.observability ucm.shared*",
    "store": "ucm._bridge* ucm._core ucm._store_settings ucm.store*",
    "inspection": "ucm._inspection ucm._model_notes ucm._purges",
    "settings": "ucm._sparse_settings* ucm._serving_settings ucm._config ucm.utils",
    "transfer": "ucm._transfer*",
    "kernels": """ucm.sparse ucm.sparse._model ucm.sparse._kernels ucm.sparse._nvrtc
        ucm.sparse._cuda_kernels ucm.sparse._rotation ucm.sparse._attention
        ucm.sparse._triton_attention""",
    "seams": "ucm.integration*",
    "sparse": "ucm.sparse*",
    "connector": "*.vllm._sparse *.vllm._methods *.vllm._scheduler_side *.vllm.*_connector",
    "serving": "ucm.serving*",
    "entries": "*.vllm.plugin *.patch.apply_patch ucm._cli* ucm.__main__",
}
MAY_IMPORT_VLLM = "ucm.integration.* ucm.sparse._blend.* ucm.serving._handler *._generation"


def matches(module, patterns):
    return any(fnmatch(module, pattern) for pattern in patterns.split())


def imports_by_module():
    files = {
        ".".join(file.relative_to(ROOT / "python").with_suffix("").parts): file
        for file in ROOT.glob("python/**/*.py")
    }
    files = {name.removesuffix(".__init__"): file for name, file in files.items()}
    found = {name: set() for name in files}
    for name, file in files.items():
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                found[name] |= {each.name for each in node.names}
            elif isinstance(node, ast.ImportFrom):
                inner = (f"{node.module}.{each.name}" for each in node.names)
                found[name] |= {each if each in files else node.module for each in inner}
    return found


def rank(module):
    layers = list(enumerate(PYTHON_LAYERS.values()))
    named = [place for place, patterns in layers if module in patterns.split()]
    ranks = [place for place, patterns in layers if matches(module, patterns)]
    assert ranks, f"{module} is in no layer"
    return named[0] if named else ranks[-1]


def test_c_includes_point_down():
    upward = [
        (str(source.relative_to(ROOT)), used)
        for source in ROOT.glob("src/*/*.[ch]")
        for used in re.findall(r'#include "(\w+)/', source.read_text())
        if used not in {"ucm", source.parent.name, *C_LAYERS[source.parent.name].split()}
    ]
    assert upward == []


def test_python_imports_point_down_and_make_no_circle():
    imports = imports_by_module()
    ours = {module: used & imports.keys() for module, used in imports.items()}
    assert len(ours) > 100
    assert [(a, b) for a, used in ours.items() for b in used if rank(b) > rank(a)] == []
    graphlib.TopologicalSorter(ours).prepare()


def test_few_modules_know_vllm_and_none_the_repositorys_own_tools():
    for module, used in imports_by_module().items():
        packages = {each.partition(".")[0] for each in used}
        assert "vllm" not in packages or matches(module, MAY_IMPORT_VLLM), module
        assert packages.isdisjoint({"tests", "harness", "bench", "examples"}), module
