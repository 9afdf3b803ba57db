"""Arrows point down between the folders of src/."""

import re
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


def test_c_includes_point_down():
    upward = [
        (str(source.relative_to(ROOT)), used)
        for source in ROOT.glob("src/*/*.[ch]")
        for used in re.findall(r'#include "(\w+)/', source.read_text())
        if used not in {"ucm", source.parent.name, *C_LAYERS[source.parent.name].split()}
    ]
    assert upward == []
