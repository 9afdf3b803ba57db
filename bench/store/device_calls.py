"""What the CUDA path asks of a stand-in driver, by device_calls.c."""

import json
import os
import subprocess
import tempfile

from bench.common.figures import Figure
from bench.common.results import ROOT

_PROGRAM = ROOT / "build/release/device_calls"


def measure() -> list[Figure]:
    quiet = {**os.environ, "UC_LOGGER_LEVEL": "warning"}
    with tempfile.TemporaryDirectory() as directory:
        counts = json.loads(subprocess.check_output([_PROGRAM, directory], env=quiet))
    read, calls, waits = (
        counts[name] for name in ("share_read", "calls_while_saving", "waits_per_layer")
    )
    return [
        Figure("Share of a load read during a step", f"{read:.2f}", target=">= 1", met=read >= 1),
        Figure("Driver calls while a save waits", str(calls), target="0", met=calls == 0),
        Figure(
            "Waits for each layer of a layerwise load",
            f"{waits:g}",
            target="<= 1",
            met=waits <= 1,
            detail=f"kernels for each layer: {counts['kernels_per_layer']:g}",
        ),
    ]
