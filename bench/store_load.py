"""Load from Cache against memcpy, by cache_load.c."""

import json
import os
import subprocess
from pathlib import Path

from bench.figures import Figure, ratio_figure

_PROGRAM = Path(__file__).parent.parent / "build/release/cache_load"
_ROUNDS = 30
# Blocks, layers and a page's bytes. The first is the 2,064-token prompt of the other figures.
_SHAPES = ((16, 30, 192 << 10), (1456, 30, 24 << 10), (42, 48, 512 << 10))


def measure() -> list[Figure]:
    threads = min(len(os.sched_getaffinity(0)), 8)
    figures = []
    for blocks, layers, page in _SHAPES:
        command = [str(part) for part in (_PROGRAM, blocks, layers, page, threads, _ROUNDS)]
        quiet = {**os.environ, "UC_LOGGER_LEVEL": "warning"}
        seconds = json.loads(subprocess.check_output(command, env=quiet))
        shape = f"{blocks} x {layers} x {page >> 10} KiB"
        figures.append(
            ratio_figure(
                f"Load from Cache over memcpy, {threads} threads: {shape}",
                seconds["memcpy"],
                seconds["load"],
                control=(seconds["memcpy_again"], seconds["memcpy"]),
                least=0.8,
            )
        )
    return figures
