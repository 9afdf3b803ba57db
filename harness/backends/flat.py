"""The example of a third party's tier, built as its author would: against the headers alone."""

import subprocess
from pathlib import Path
from typing import Any

from harness.backends.base import Files

_PROJECT = Path(__file__).parents[2]


def build_tier(source: Path, library: Path) -> None:
    flags = ["-shared", "-fPIC", "-D_GNU_SOURCE", "-Wl,--no-undefined", f"-I{_PROJECT}/include"]
    subprocess.run(["cc", *flags, source, "-o", library], check=True)


class Flat(Files):
    tier = "Flat"

    def __init__(self, root: Path) -> None:
        super().__init__(root)
        build_tier(_PROJECT / "examples/tier/flat.c", root / "libucm_tier_flat.so")

    def settings(self, host: int = 0) -> dict[str, Any]:
        return {"tier_directory": str(self.root), "flat_path": str(self.root)}
