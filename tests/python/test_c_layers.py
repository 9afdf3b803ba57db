"""Arrows point one way in src/: between its folders, and between its files."""

import graphlib
import re
from collections import defaultdict
from pathlib import Path

SOURCES = Path(__file__).parents[2] / "src"

# What each folder may use. It may also use what those may. The top holds only python_abi.h.
FOLDERS = {
    ".": "",
    "base": ".",
    "codec": "base",
    "config": "codec",
    "key": "base",
    "device": "base",
    "record": "codec key",
    "tier/evict": "config",
    "tier/cache": "device record tier/evict",
    "tier/file": "record tier/evict",
    "tier/s3": "config key",
    "tier/valkey": "config record",
    "tier": "tier/cache tier/file tier/s3 tier/valkey",
    "store": "tier",
    "store/ops": "store",
    "inspect": "tier",
    "sparse": "base",
    "rope": "sparse",
    "answers/guards": "base",
    "answers": "answers/guards",
}


def uses_by_unit():
    """x.c and x.h are one unit. It uses those that it includes, and those that define what it
    calls, whichever header declares that."""
    code = defaultdict(str)
    for file in SOURCES.rglob("*.[ch]"):
        text = re.sub(r"/\*.*?\*/", "", file.read_text(), flags=re.DOTALL)
        code[file.relative_to(SOURCES).with_suffix("")] += text
    # Only bodies and macros are indented or continued; a prototype is not a call.
    definition = re.compile(r"^(?![#\s]|static)[^;{}()=]*\b(ucm_\w+)\([^;{}]*\)\n{", re.MULTILINE)
    call = re.compile(r"(?<!struct )(?<!enum )\bucm_\w+")
    definers = {name: unit for unit, text in code.items() for name in definition.findall(text)}
    assert len(definers) > 300
    uses = {}
    for unit, text in code.items():
        included = {Path(name) for name in re.findall(r'#include "(.+)\.h"', text)}
        bodies = "\n".join(re.findall(r"^(?: |#define).*", text, re.MULTILINE))
        bodies = re.sub(r'"(?:[^"\\\n]|\\.)*"', "", bodies)
        called = {definers.get(name) for name in call.findall(bodies)}
        uses[unit] = (included | called) & code.keys() - {unit}
    return uses


def reach(folder):
    return {folder}.union(*map(reach, FOLDERS[folder].split()))


def test_each_folder_is_named():
    assert {str(unit.parent) for unit in uses_by_unit()} == FOLDERS.keys()


def test_arrows_between_folders_point_down():
    graphlib.TopologicalSorter({name: used.split() for name, used in FOLDERS.items()}).prepare()
    upward = [
        f"{unit} -> {used}"
        for unit, uses in uses_by_unit().items()
        for used in uses
        if str(used.parent) not in reach(str(unit.parent))
    ]
    assert upward == []


def test_files_make_no_cycle():
    graphlib.TopologicalSorter(uses_by_unit()).prepare()
