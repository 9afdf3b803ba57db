"""Loads that land a layer at a time, while the forward pass runs."""

import errno
from collections.abc import Callable, Mapping

import numpy as np

from ucm._core import Results
from ucm._prefix.messages import Load, TransferSpec
from ucm._transfer.path import Share, Transfer
from ucm.logger import init_logger

logger = init_logger(__name__)

# The whole batch waits, and a record that has left Cache since its lookup may be on a hung mount.
_LAYER_TIMEOUT = 5.0


class _ByLayer:
    """A spec's transfers as one."""

    def __init__(self) -> None:
        self.layers: list[Transfer] = []
        self.was_read_early = False

    def wait(self, seconds: float | None = None) -> bool:
        return all(layer.wait(seconds) for layer in self.layers)

    def cancel(self) -> None:
        for layer in self.layers:
            layer.cancel()

    def results(self) -> Results:
        results = np.array([layer.results() for layer in self.layers])
        if self.was_read_early:
            results[:] = -errno.EIO
        worst: Results = np.where((results < 0).any(0), results.min(0), results.max(0))
        return worst


class Layers:
    """A layer is left to its hook only if the last pass that called any hook called that one.
    Other layers, such as an indexer's or a drafter's, land before the pass."""

    def __init__(self, share: Share, start: Callable[[TransferSpec, int | None], Transfer]) -> None:
        """`start` loads one of a spec's shards, or all."""
        self._share = share
        self._start = start
        self._hooked: set[int] = set()
        self._called: set[int] = set()
        self._trusts_hooks = True
        self._in_a_pass = False
        self._specs: list[_ByLayer] = []
        self._awaited: set[int] = set()

    def begin_pass(self) -> None:
        self._in_a_pass = True

    def load(
        self, loads: Mapping[str, Load], *, has_hooks: bool
    ) -> dict[str, list[tuple[TransferSpec, Transfer]]]:
        """Returns once the pass may start."""
        left_to_hooks = sorted(self._hooked) if has_hooks and self._trusts_hooks else []
        transfers: dict[str, list[tuple[TransferSpec, Transfer]]] = {name: [] for name in loads}
        whole: list[Transfer] = []
        layered: list[tuple[TransferSpec, _ByLayer]] = []
        for name, load in loads.items():
            for spec in load.specs:
                count = self._layered_blocks(spec, load) if left_to_hooks else 0
                for number, part in enumerate(spec.split(count)):
                    if count and number == 0:
                        layered.append((part, _ByLayer()))
                        transfers[name].append(layered[-1])
                    else:
                        whole.append(self._start(part, None))
                        transfers[name].append((part, whole[-1]))
        shards = range(len(self._share.pages.shards))
        for shard in shards:
            for spec, by_layer in layered:
                by_layer.layers.append(self._start(spec, shard))
        self._specs = [by_layer for _, by_layer in layered]
        self._awaited = set(shards) if layered else set()
        self._finish(whole)
        for shard in self._awaited.difference(left_to_hooks):
            self._wait_for(shard)
        return transfers

    def before_layer(self, name: str) -> None:
        shard = self._share.pages.shard_of.get(name)
        if self._in_a_pass and shard is not None:
            self._called.add(shard)
            if shard in self._awaited:
                self._wait_for(shard)

    def end_pass(self) -> None:
        if self._awaited:
            logger.warning("vLLM skipped a layer's hook: from now on all layers load before a step")
            self._trusts_hooks = False
            for spec in self._specs:
                spec.was_read_early = True
            for shard in sorted(self._awaited):
                self._wait_for(shard)
        self._hooked, self._called = self._called or self._hooked, set()
        self._in_a_pass, self._specs = False, []

    def _layered_blocks(self, spec: TransferSpec, load: Load) -> int:
        """vLLM writes a layer's new KV before it calls the hook. So a record in which the pass
        computes a token must land before the pass."""
        count = len(spec.block_ids)
        if not load.ends_within_a_block:
            return count
        last = spec.blocks.position + count - 1
        return max(0, last - last % self._share.layout.record_blocks - spec.blocks.position)

    def _wait_for(self, shard: int) -> None:
        self._finish([spec.layers[shard] for spec in self._specs])
        self._awaited.discard(shard)

    def _finish(self, transfers: list[Transfer]) -> None:
        if not all(transfer.wait(_LAYER_TIMEOUT) for transfer in transfers):
            for late in (*transfers, *self._specs):
                late.cancel()
            for transfer in transfers:
                transfer.wait()
