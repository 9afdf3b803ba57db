"""Carries out the scheduler's plans on one rank. It knows nothing of vLLM."""

import errno
import os
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from ucm._core import Blocks, Results, leading_successes
from ucm._errors import StoreError
from ucm._transfer.path import Path, Transfer
from ucm.integration.vllm._messages import Move, Plan, Report, printable
from ucm.logger import init_logger

logger = init_logger(__name__)

# With nothing to compute, waiting here beats a round of empty steps. It is short, because new
# requests are not scheduled meanwhile.
_IDLE_PATIENCE = 0.03
_WARNING_PERIOD = 10.0


@dataclass
class _Load:
    move: Move
    transfer: Transfer
    started: float


@dataclass
class _NeverStarted:
    count: int

    def wait(self, seconds: float | None = None) -> bool:
        return True

    def cancel(self) -> None:
        """There is nothing to stop."""

    def results(self) -> Results:
        return np.full(self.count, -errno.EIO, np.int32)


def _start(start: Callable[[Blocks, Sequence[int]], Transfer], move: Move) -> Transfer:
    """An exception here would end the engine, where a failed transfer costs only a recompute."""
    try:
        return start(move.blocks, move.block_ids)
    except StoreError as error:
        logger.warning("a transfer could not start: %s", error)
        return _NeverStarted(len(move.blocks))


class Worker:
    def __init__(self, path: Path, *, saves: bool, within_step: bool = False) -> None:
        """Of the ranks that hold the same KV, only one `saves`. With `within_step`, a step waits
        for its saves."""
        self.path = path
        self._is_saver = saves
        self._within_step = within_step
        self._loads: dict[str, _Load] = {}
        self._saves: dict[int, Transfer] = {}
        self._report = Report()
        self._bad_blocks: set[int] = set()
        self._engine_is_idle = False
        self._next_warning = 0.0

    def start_loads(self, plan: Plan) -> None:
        self._engine_is_idle = plan.engine_is_idle
        if self._within_step or not self._is_saver:
            # Already now: with a drafter, vLLM takes the step's report before its saves start.
            self._report.saves += plan.saves
        for request_id, move in plan.loads.items():
            transfer = _start(self.path.load, move)
            self._loads[request_id] = _Load(move, transfer, time.monotonic())

    def start_saves(self, plan: Plan) -> None:
        """After the step's forward pass, which computes some of the blocks."""
        if not self._is_saver:
            return
        started = {number: _start(self.path.dump, move) for number, move in plan.saves.items()}
        if self._within_step:
            for save in started.values():
                self._warn_of_failure("dump kv cache failed", save.results())
        else:
            self._saves.update(started)

    def ended_loads(self, finished_requests: Iterable[str]) -> set[str]:
        if not self._loads:
            return set()
        for request_id in self._loads.keys() & finished_requests:
            self._loads[request_id].transfer.cancel()
        if self._engine_is_idle:
            next(iter(self._loads.values())).transfer.wait(_IDLE_PATIENCE)
        ended = {request_id for request_id, load in self._loads.items() if load.transfer.wait(0)}
        for request_id in ended:
            self._conclude(request_id, self._loads.pop(request_id))
        return ended

    def take_bad_blocks(self) -> set[int]:
        bad, self._bad_blocks = self._bad_blocks, set()
        return bad

    def take_report(self) -> Report | None:
        for number in [number for number, save in self._saves.items() if save.wait(0)]:
            self._warn_of_failure("dump kv cache failed", self._saves.pop(number).results())
            self._report.saves.append(number)
        if not self._report.saves and not self._report.failed_loads:
            return None
        report, self._report = self._report, Report()
        return report

    def close(self) -> None:
        for save in self._saves.values():
            save.wait()
        self.path.close()

    def _conclude(self, request_id: str, load: _Load) -> None:
        results = load.transfer.results()
        good = leading_successes(results)
        if good < len(results):
            self._warn_of_failure("load kv cache failed, so computing it", results)
            self._bad_blocks.update(load.move.block_ids[good:])
            self._report.failed_loads.append((request_id, load.move.blocks.position + good))
        counts = np.bincount(results[:good], minlength=len(self.path.store.tiers))
        logger.info(
            "request_id: %s, loaded blocks in %.1f ms: %s",
            printable(request_id),
            (time.monotonic() - load.started) * 1000,
            ", ".join(
                f"{tier} {count}" for tier, count in zip(self.path.store.tiers, counts, strict=True)
            ),
        )

    def _warn_of_failure(self, what: str, results: Results) -> None:
        errors = results[(results < 0) & (results != -errno.ECANCELED)]
        if len(errors) and time.monotonic() >= self._next_warning:
            self._next_warning = time.monotonic() + _WARNING_PERIOD
            logger.warning("%s: %d blocks (%s)", what, len(errors), os.strerror(-errors[0]))
