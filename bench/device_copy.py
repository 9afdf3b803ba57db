"""Scattered pages between a device and Cache, against one pinned copy of the same bytes.

`make gpu-check` runs this on a GPU. UCM_TEST_DEVICE=cpu runs it anywhere.
"""

import os
import random
import time
from collections import defaultdict
from collections.abc import Callable

import torch

from bench.figures import Figure, markdown_table, ratio_figure
from harness.workspace import Workspace, temporary_workspace
from ucm._core import Blocks, Layout
from ucm._store_settings import native_settings
from ucm._transfer.pages import Pages
from ucm._transfer.path import NativePath, Path, Share, Transfer
from ucm._transfer.torch_path import TorchPath

# A 14B model's shape at tensor parallel 2, in 16 bits.
_LAYERS, _HEADS, _HEAD_BYTES = 48, 4, 2 * 128 * 2
_TOKENS, _RECORD_TOKENS = 8192, 128
_BYTES = _LAYERS * _HEADS * _HEAD_BYTES * _TOKENS
_ROUNDS = 7


def _succeed(transfer: Transfer) -> None:
    if (transfer.results() < 0).any():
        raise RuntimeError(f"a transfer failed: {transfer.results().min()}")


def _open_grown(
    kind: type[NativePath] | type[TorchPath], share: Share, workspace: Workspace
) -> Path:
    config = workspace.store_config(
        store_pipeline="Cache", unique_id=kind.name, cache_buffer_capacity_gb=f"{_BYTES * 5 // 4}B"
    )
    path = kind([share], native_settings(config))
    while (stats := path.store.stats()).cache_ready_bytes < stats.cache_capacity_bytes:
        time.sleep(0.05)
    return path


def _measure(device: torch.device, block_tokens: int, workspace: Workspace) -> list[Figure]:
    count = _TOKENS // block_tokens
    shape = (_LAYERS, 2 * count, _HEADS, block_tokens, _HEAD_BYTES)
    memory = torch.randint(256, shape, dtype=torch.uint8, device=device)
    pages = Pages({f"layer.{number}": layer for number, layer in enumerate(memory)}, 2 * count)
    places = random.sample(range(2 * count), 2 * count)
    sources, targets = places[:count], places[count:]
    share = Share(pages, Layout(pages.shards, record_blocks=_RECORD_TOKENS // block_tokens))
    paths = [_open_grown(kind, share, workspace) for kind in (NativePath, TorchPath)]
    flat = torch.ones(_BYTES, dtype=torch.uint8, device=device)
    pinned = torch.ones(_BYTES, dtype=torch.uint8, pin_memory=device.type != "cpu")
    seconds: dict[str, list[float]] = defaultdict(list)

    def timed(name: str, work: Callable[..., object], *arguments: object) -> None:
        torch.get_device_module(device).synchronize()
        started = time.perf_counter()
        work(*arguments)
        torch.get_device_module(device).synchronize()
        seconds[name].append(time.perf_counter() - started)

    for _ in range(_ROUNDS):
        blocks = Blocks(os.urandom(16 * count))
        for name in ("pinned", "control"):
            timed(f"{name} save", pinned.copy_, flat)
            timed(f"{name} load", flat.copy_, pinned)
        for path in paths:
            memory[:, targets] = 0
            timed(
                f"{path.name} save", lambda p, b: _succeed(p.dump(share, b, sources)), path, blocks
            )
            timed(
                f"{path.name} load", lambda p, b: _succeed(p.load(share, b, targets)), path, blocks
            )
            if not torch.equal(memory[:, sources], memory[:, targets]):
                raise RuntimeError(f"the {path.name} path gave back other bytes")
    for path in paths:
        path.close()
    return [
        ratio_figure(
            f"{block_tokens}-token pages, {way}: {path.name} path over one pinned copy",
            seconds[f"pinned {way}"],
            seconds[f"{path.name} {way}"],
            control=(seconds[f"control {way}"], seconds[f"pinned {way}"]),
        )
        for way in ("load", "save")
        for path in paths
    ]


def main() -> None:
    device = torch.device(os.environ.get("UCM_TEST_DEVICE", "cuda"))
    with temporary_workspace() as workspace:
        figures = [figure for tokens in (16, 128) for figure in _measure(device, tokens, workspace)]
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else str(device)
    print(f"{_BYTES >> 20} MiB on {name}, as speed over speed:\n{markdown_table(figures)}")


if __name__ == "__main__":
    main()
