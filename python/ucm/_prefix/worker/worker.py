"""Carries out the scheduler's plans on one rank."""

import errno
import os
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from ucm._core import Blocks, Results, leading_successes
from ucm._errors import StoreError
from ucm._metrics import registry
from ucm._prefix.messages import FailedLoad, Load, Plan, Report, Timing, TransferSpec, printable
from ucm._prefix.worker.layers import Layers
from ucm._prefix.worker.loads import RunningLoad, with_a_quarter_first
from ucm._rate_limit import warn_limited
from ucm._transfer.path import Path, Share, Transfer
from ucm._weights.file_digests import has_changed
from ucm.logger import init_logger

logger = init_logger(__name__)

# With nothing to compute, waiting here beats a round of empty steps. It is short, because new
# requests are not scheduled meanwhile.
_IDLE_WAIT_SECONDS = 0.03
_EMPTY_REPORT = Report()


@dataclass
class _FailedTransfer:
    count: int

    def wait(self, seconds: float | None = None) -> bool:
        return True

    def cancel(self) -> None:
        """There is nothing to stop."""

    def results(self) -> Results:
        return np.full(self.count, -errno.EIO, np.int32)


class _Save(NamedTuple):
    transfer: Transfer
    is_hand_off: bool


class Worker:
    def __init__(
        self,
        path: Path,
        shares: Mapping[int, Share],
        to_save: Collection[int],
        *,
        by_layer: bool,
        hand_off_timeout: float,
    ) -> None:
        """`shares` has the groups that this rank has layers of. It saves only some of them, because
        other ranks may hold the same KV."""
        self.path = path
        self.shares = shares
        self.layers = Layers(shares[0], self.start_load) if by_layer else None
        self._groups_to_save = to_save
        self._hand_off_timeout = hand_off_timeout
        self._loads_of_the_pass: dict[str, RunningLoad] = {}
        self._loads: dict[str, RunningLoad] = {}
        self._saves: dict[int, _Save] = {}
        self._report = Report()
        self._bad_blocks: set[int] = set()
        self._plan = Plan()

    def start_loads(self, plan: Plan) -> None:
        """Before the step's forward pass, which they would otherwise have to follow."""
        # With a drafter, vLLM's older runner tells only the last pipeline stage to save.
        if self._plan.blocks_are_held:
            self.start_saves()
        elif self._plan.saves:
            warn_limited(logger, "this stage saves nothing: unset VLLM_ENABLE_V1_MULTIPROCESSING=0")
        self._plan = plan
        if plan.loads:
            registry.update("load_requests_num", len(plan.loads))
        for request_id, load in plan.loads.items():
            if not load.by_layer:
                self._loads[request_id] = self._begin(load)

    def load_by_layer(self, loads: Mapping[str, Load], *, has_hooks: bool) -> None:
        """Before the forward pass that needs them."""
        assert self.layers
        started = time.monotonic()
        for request_id, transfers in self.layers.load(loads, has_hooks=has_hooks).items():
            self._loads_of_the_pass[request_id] = RunningLoad(transfers, started=started)

    def end_pass(self) -> None:
        if self.layers:
            self.layers.end_pass()
            while self._loads_of_the_pass:
                self._finish_load(*self._loads_of_the_pass.popitem())

    def start_saves(self) -> None:
        """After the step's forward pass, which computes some of the blocks."""
        if not (saves := self._plan.saves):
            return
        self._plan.saves = {}
        is_in_doubt = any(has_changed(*each) for each in self._plan.adapter_files.items())
        started = {
            number: _Save(self._start(self.path.dump, spec), spec.blocks.hand_off)
            for number, spec in saves.items()
            if spec.group in self._groups_to_save and not is_in_doubt
        }
        if started:  # a request's batches all have its time
            requests = {saves[number].blocks.used_at_ns for number in started}
            registry.update("save_requests_num", len(requests))
        if self._plan.blocks_are_held:
            self._saves.update(started)
            self._report.saves += saves.keys() - started.keys()
        else:
            for save in started.values():
                # The whole engine waits here, so for no longer than a decoder would.
                if save.is_hand_off and not save.transfer.wait(self._hand_off_timeout):
                    for each in started.values():
                        if each.is_hand_off:
                            each.transfer.cancel()
                self._finish_save(save)

    def ended_loads(self, finished_requests: Iterable[str]) -> dict[str, bool]:
        """By request, whether the load succeeded."""
        if not self._loads:
            return {}
        for request_id in self._loads.keys() & finished_requests:
            self._loads[request_id].is_abandoned = True
            self._loads[request_id].cancel()
        if self._plan.engine_is_idle:
            self._plan.engine_is_idle = False  # a poll between steps must not wait
            next(iter(self._loads.values())).wait(_IDLE_WAIT_SECONDS)
        now = time.monotonic()
        ended = [request_id for request_id, load in self._loads.items() if load.wait(0)]
        succeeded = {each: self._finish_load(each, self._loads.pop(each)) for each in ended}
        if oldest := self._oldest_timed_load():
            oldest.check_deadlines(now)
        return succeeded

    def take_bad_blocks(self) -> set[int]:
        bad, self._bad_blocks = self._bad_blocks, set()
        return bad

    def take_report(self) -> Report | None:
        for number in [number for number, save in self._saves.items() if save.transfer.wait(0)]:
            self._finish_save(self._saves.pop(number))
            self._report.saves.append(number)
        if self._report == _EMPTY_REPORT:
            return None
        report, self._report = self._report, Report()
        return report

    def drain(self) -> None:
        """Until the next plan, nothing then touches the engine's memory."""
        for load in self._loads.values():
            load.cancel()
        transfers = [transfer for load in self._loads.values() for _, transfer in load.transfers]
        for transfer in (*transfers, *(save.transfer for save in self._saves.values())):
            transfer.wait()

    def close(self) -> None:
        self.drain()
        self.path.close()

    def _begin(self, load: Load) -> RunningLoad:
        specs = [spec for spec in load.specs if spec.group in self.shares]
        running = RunningLoad([], load.deadlines if specs else None)
        if running.deadlines:
            sizes = {group: share.layout.record_blocks for group, share in self.shares.items()}
            specs = with_a_quarter_first(specs, sizes)
            running.may_land = self.path.mark()
            if running.may_land() and not self._oldest_timed_load():
                running.turn = running.started
        running.transfers = [(spec, self.start_load(spec)) for spec in specs]
        return running

    def _oldest_timed_load(self) -> RunningLoad | None:
        return next((load for load in self._loads.values() if load.deadlines), None)

    def start_load(self, spec: TransferSpec, shard: int | None = None) -> Transfer:
        return self._start(partial(self.path.load, shard=shard), spec)

    def _start(
        self, start: Callable[[Share, Blocks, Sequence[int]], Transfer], spec: TransferSpec
    ) -> Transfer:
        """An exception here would end the engine; a failed transfer costs only a recompute."""
        try:
            return start(self.shares[spec.group], spec.blocks, spec.block_ids)
        except StoreError as error:
            warn_limited(logger, "a transfer could not start: %s", error)
            return _FailedTransfer(len(spec.blocks))

    def _finish_load(self, request_id: str, load: RunningLoad) -> bool:
        """The library has warned of the cause of any failure."""
        tiers = self.path.store.tiers
        counts, error = np.zeros(len(tiers), np.int64), 0
        sizes = np.zeros(len(tiers))
        for spec, transfer in load.transfers:
            results = transfer.results()
            good = leading_successes(results)
            counts += np.bincount(results[:good], minlength=len(tiers))
            landed = np.bincount(results[results >= 0], minlength=len(tiers))
            sizes += landed * self.shares[spec.group].pages.block_bytes
            if good < len(results):
                error = -results[good]
                self._bad_blocks.update(spec.block_ids[good:])
                failure = FailedLoad(request_id, spec.group, spec.blocks.position + good)
                self._report.failed_loads.append(failure)
        seconds, was_late = time.monotonic() - load.started, load.is_late and bool(error)
        cause = "a record is damaged" if error == errno.EBADMSG else os.strerror(error)
        cause = "cancelled, as computing is faster" if was_late else cause
        registry.update("failed_loads", bool(error) and not load.is_abandoned)
        if load.deadlines and (was_late or not error):
            timing = Timing(sizes.tolist(), load.ran_for, seconds, was_late)
            self._report.timings[request_id] = timing
        logger.info(
            "request_id: %s, loaded blocks in %.1f ms: %s%s",
            printable(request_id),
            seconds * 1000,
            ", ".join(f"{tier} {count}" for tier, count in zip(tiers, counts, strict=True)),
            f"; then failed ({cause})" if error else "",
        )
        return not error

    def _finish_save(self, save: _Save) -> None:
        """The library warns of a lower tier's faults, but not of Cache's lack of room."""
        results = save.transfer.results()
        errors = results[results < 0]
        registry.update("failed_save_blocks", len(errors))
        if save.is_hand_off:
            self._report.hand_offs.append(not len(errors))
        if len(errors) and save.is_hand_off:
            warn_limited(
                logger,
                "a hand-off did not reach %s (%s): decoders compute their prompts until one does",
                self.path.store.tiers[-1],
                os.strerror(-errors[0]),
            )
        elif len(errors) and "Cache" in self.path.store.tiers:
            reason = os.strerror(-errors[0])
            warn_limited(logger, "dump kv cache failed: %d blocks (%s)", len(errors), reason)
