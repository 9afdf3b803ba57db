"""Carries out the scheduler's plans on one rank. It knows nothing of vLLM."""

import errno
import os
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from ucm._core import Blocks, Results, leading_successes
from ucm._errors import StoreError
from ucm._rate_limit import warn_limited
from ucm._transfer.path import Path, Share, Transfer
from ucm.integration.vllm._messages import FailedLoad, Move, Plan, Report, printable
from ucm.logger import init_logger

logger = init_logger(__name__)

# With nothing to compute, waiting here beats a round of empty steps. It is short, because new
# requests are not scheduled meanwhile.
_IDLE_PATIENCE = 0.03


@dataclass
class _Load:
    transfers: list[tuple[Move, Transfer]]
    started: float = field(default_factory=time.monotonic)

    def wait(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        return all(each.wait(max(0, deadline - time.monotonic())) for _, each in self.transfers)


@dataclass
class _NeverStarted:
    count: int

    def wait(self, seconds: float | None = None) -> bool:
        return True

    def cancel(self) -> None:
        """There is nothing to stop."""

    def results(self) -> Results:
        return np.full(self.count, -errno.EIO, np.int32)


class Worker:
    def __init__(self, path: Path, shares: Mapping[int, Share], to_save: Collection[int]) -> None:
        """`shares` has the groups that this rank has layers of. It saves only some of them, because
        other ranks may hold the same KV."""
        self.path = path
        self._shares = shares
        self._groups_to_save = to_save
        self._loads: dict[str, _Load] = {}
        self._saves: dict[int, Transfer] = {}
        self._report = Report()
        self._bad_blocks: set[int] = set()
        self._plan = Plan()

    def start_loads(self, plan: Plan) -> None:
        # With a drafter, vLLM's older runner tells only the last pipeline stage to save.
        if self._plan.blocks_are_held:
            self.start_saves()
        elif self._plan.saves:
            warn_limited(logger, "this stage saves nothing: unset VLLM_ENABLE_V1_MULTIPROCESSING=0")
        self._plan = plan
        for request_id, moves in plan.loads.items():
            ours = (move for move in moves if move.group in self._shares)
            self._loads[request_id] = _Load(
                [(move, self._start(self.path.load, move)) for move in ours]
            )

    def start_saves(self) -> None:
        """After the step's forward pass, which computes some of the blocks."""
        saves, self._plan.saves = self._plan.saves, {}
        started = {
            number: self._start(self.path.dump, move)
            for number, move in saves.items()
            if move.group in self._groups_to_save
        }
        if self._plan.blocks_are_held:
            self._saves.update(started)
            self._report.saves += saves.keys() - started.keys()
        else:
            for save in started.values():
                self._conclude_save(save)

    def ended_loads(self, finished_requests: Iterable[str]) -> dict[str, bool]:
        """By request, whether the load succeeded."""
        if not self._loads:
            return {}
        for request_id in self._loads.keys() & finished_requests:
            for _, transfer in self._loads[request_id].transfers:
                transfer.cancel()
        if self._plan.engine_is_idle:
            next(iter(self._loads.values())).wait(_IDLE_PATIENCE)
        ended = [request_id for request_id, load in self._loads.items() if load.wait(0)]
        return {each: self._conclude(each, self._loads.pop(each)) for each in ended}

    def take_bad_blocks(self) -> set[int]:
        bad, self._bad_blocks = self._bad_blocks, set()
        return bad

    def take_report(self) -> Report | None:
        for number in [number for number, save in self._saves.items() if save.wait(0)]:
            self._conclude_save(self._saves.pop(number))
            self._report.saves.append(number)
        if not self._report.saves and not self._report.failed_loads:
            return None
        report, self._report = self._report, Report()
        return report

    def close(self) -> None:
        for save in self._saves.values():
            save.wait()
        self.path.close()

    def _start(
        self, start: Callable[[Share, Blocks, Sequence[int]], Transfer], move: Move
    ) -> Transfer:
        """An exception here would end the engine; a failed transfer costs only a recompute."""
        try:
            return start(self._shares[move.group], move.blocks, move.block_ids)
        except StoreError as error:
            warn_limited(logger, "a transfer could not start: %s", error)
            return _NeverStarted(len(move.blocks))

    def _conclude(self, request_id: str, load: _Load) -> bool:
        """The library has warned of the cause of any failure."""
        tiers = self.path.store.tiers
        counts, error = np.zeros(len(tiers), np.int64), 0
        for move, transfer in load.transfers:
            results = transfer.results()
            good = leading_successes(results)
            counts += np.bincount(results[:good], minlength=len(tiers))
            if good < len(results):
                error = -results[good]
                self._bad_blocks.update(move.block_ids[good:])
                failure = FailedLoad(request_id, move.group, move.blocks.position + good)
                self._report.failed_loads.append(failure)
        logger.info(
            "request_id: %s, loaded blocks in %.1f ms: %s%s",
            printable(request_id),
            (time.monotonic() - load.started) * 1000,
            ", ".join(f"{tier} {count}" for tier, count in zip(tiers, counts, strict=True)),
            f"; then failed ({os.strerror(error)})" if error else "",
        )
        return not error

    def _conclude_save(self, save: Transfer) -> None:
        """The library warns of a lower tier's faults, but not of Cache's lack of room."""
        results = save.results()
        errors = results[results < 0]
        if len(errors) and "Cache" in self.path.store.tiers:
            reason = os.strerror(-errors[0])
            warn_limited(logger, "dump kv cache failed: %d blocks (%s)", len(errors), reason)
