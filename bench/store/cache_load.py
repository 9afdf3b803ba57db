"""Load from Cache against memcpy, by cache_load.c."""

import json
import os
import subprocess

from bench.common.figures import UCM, UCM_AGAIN, Figure, speed_figure
from bench.common.options import Options
from bench.common.results import ROOT
from bench.store.kv_buffer import SHAPES, Shape

_PROGRAM = ROOT / "build/release/cache_load"
_MAX_ROUNDS = 100


def _figure(shape: Shape, rounds: int) -> Figure:
    threads = min(len(os.sched_getaffinity(0)), 8)
    sizes = (shape.blocks, shape.layers, shape.page_bytes, shape.record_blocks, threads, rounds)
    quiet = {**os.environ, "UC_LOGGER_LEVEL": "warning"}
    seconds = json.loads(subprocess.check_output([str(_PROGRAM), *map(str, sizes)], env=quiet))
    samples = {UCM: seconds["load"], UCM_AGAIN: seconds["load_again"], "memcpy": seconds["memcpy"]}
    name, note = f"Load from Cache, {shape}", f"{threads} threads each"
    return speed_figure(name, samples, least=0.95, size=shape.size, note=note)


def measure(options: Options) -> list[Figure]:
    rounds = min(3 * options.rounds, _MAX_ROUNDS)
    return [_figure(SHAPES[name].with_size(options.size), rounds) for name in options.shapes]
