"""Faults of the store under two real servers: one with a disk alone, and one on a poor host.

Blocks hold 32 tokens, so a record has four. Every answer is compared with the cold one.
"""

import contextlib
import functools
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from datetime import datetime, timedelta

import pytest

from harness import damage, faults
from harness.server import Lookup, quick_flags, ucm_flags
from harness.workspace import temporary_workspace
from tests.engine.support import (
    assert_same,
    complete,
    eventually,
    prompt_of,
    serving,
    settings_of,
    wait_for_records,
)

MAX_TOKENS = 2048
FLAGS = [
    *quick_flags(),
    *("--block-size", "32", "--max-num-batched-tokens", "512", "--max-num-seqs", "6"),
    *("--max-model-len", str(MAX_TOKENS), "--num-gpu-blocks-override", "66"),
]
DEADLINE_MS = 5000
THREE_RECORDS, WHOLE_POOL = 390, 2040  # tokens
WHOLE_HIT = {"Posix": 12}
FILLER = prompt_of("filler", 130)
LOG_PERIOD = timedelta(seconds=10)


class Rig:
    def __init__(self, server, workspace, shim, cold):
        self.server, self.workspace, self.shim, self.cold = server, workspace, shim, cold
        self._prompts_made = 0
        self.ask(FILLER)
        wait_for_records(workspace, 1)

    def new_prompt(self, length=THREE_RECORDS):
        self._prompts_made += 1
        return prompt_of(self._prompts_made, length)

    def ask(self, prompt):
        """Checks the answer. Gives the blocks that each tier served, or None if none were tried."""
        expected = self.cold(tuple(prompt))
        loads = len(self.server.loads())
        assert_same(complete(self.server, prompt), expected)
        return self.server.last_load() if len(self.server.loads()) > loads else None

    def ask_store(self, prompt):
        self.server.reset_prefix_cache()
        return self.ask(prompt)

    def leave_only_the_disk(self):
        """Cache has room for one record, which it gives up only once that is written."""
        if any(self.workspace.pools.iterdir()):
            eventually(lambda: self.ask_store(FILLER) == {"Cache": 4})
        self.server.reset_prefix_cache()

    def ask_disk(self, prompt):
        self.leave_only_the_disk()
        return self.ask(prompt)

    def store(self, length=THREE_RECORDS):
        """A new prompt that only the disk has, and its files, head first."""
        self.leave_only_the_disk()
        prompt, before = self.new_prompt(length), set(self.workspace.records())
        assert self.ask(prompt) is None
        self.leave_only_the_disk()
        return prompt, sorted(set(self.workspace.records()) - before, key=first_block)

    def assert_recovers(self, prompt):
        eventually(lambda: self.ask_disk(prompt) == WHOLE_HIT)

    @contextlib.contextmanager
    def abandoning(self, prompt):
        """Hangs up on a request for as many tokens as fit, and waits until the engine drops it."""
        others, finished = self._requests(), self.server.metric("request_success_total")
        body = {"prompt": prompt, "max_tokens": MAX_TOKENS - len(prompt), "ignore_eos": True}
        with self.server.abandoning("/v1/completions", body):
            eventually(lambda: self._requests() == others + 1)
            yield
        eventually(lambda: self._requests() == others)
        assert self.server.metric("request_success_total") == finished

    def _requests(self):
        gauges = ("vllm:num_requests_running{", "vllm:num_requests_waiting{")
        return sum(n for name, n in self.server.metrics().items() if name.startswith(gauges))

    def warnings(self):
        """UCM's warnings, counted by their words."""
        lines = re.findall(r"\[UC\]\[[WE]\] (.*)", self.server.log())
        return Counter(re.sub(r"\b[0-9a-f]+\b", "N", line) for line in lines)

    @contextlib.contextmanager
    def warning_sparingly(self, of):
        """The line may be one that an earlier test caused within the same period."""
        before, started = self.warnings(), datetime.now()
        yield
        added = self.warnings() - before
        periods = 1 + (datetime.now() - started) // LOG_PERIOD
        assert max(added.values(), default=0) <= 2 * periods  # the scheduler's and the worker's
        times = re.findall(rf"\[([\d :.-]+)\]\[UC\]\[W\] .*{of}", self.server.log())
        assert datetime.fromisoformat(times[-1]) > started - 1.1 * LOG_PERIOD


@pytest.fixture(scope="module")
def cold(cold):
    return functools.cache(cold)


def first_block(record):
    return int.from_bytes(record.read_bytes()[60:64], "little")


@contextlib.contextmanager
def rigged(model, cold, workspace, shim, **store):
    settings = settings_of(workspace, io_direct=True, timeout_ms=DEADLINE_MS, **store)
    settings |= {"lookup_timeout_ms": DEADLINE_MS, "static_weights": True}
    flags = [*FLAGS, *ucm_flags(settings)]
    with serving(model, flags, workspace, forks=True, **shim.environment) as server:
        yield Rig(server, workspace, shim, cold)


class WhateverThePipeline:
    @pytest.mark.parametrize(
        "spoil",
        [
            pytest.param(lambda files: damage.flip(files[1]), id="flipped"),
            pytest.param(lambda files: damage.flip(files[1], place=0.0002), id="flipped header"),
            pytest.param(lambda files: damage.truncate(files[1]), id="truncated"),
            pytest.param(lambda files: damage.truncate(files[1], place=0), id="emptied"),
            pytest.param(lambda files: damage.swap(files[1], files[2]), id="swapped"),
        ],
    )
    def test_a_damaged_file_costs_one_recompute_and_is_stored_again(self, rig, spoil):
        prompt, files = rig.store()
        spoil(files)
        assert rig.ask(prompt) == {"Posix": 4}
        assert rig.server.last_lookup() == Lookup(12, 0, 12)
        assert rig.ask_disk(prompt) == WHOLE_HIT

    def test_a_deleted_file_is_a_miss_and_is_stored_again(self, rig):
        prompt, files = rig.store()
        files[1].unlink()
        assert rig.ask(prompt) == {"Posix": 4}
        assert rig.server.last_lookup() == Lookup(12, 0, 4)
        assert rig.ask_disk(prompt) == WHOLE_HIT

    def test_a_file_deleted_between_lookup_and_load_is_computed_and_stored_again(self, rig):
        prompt, files = rig.store()
        with ThreadPoolExecutor() as client, rig.shim.during(faults.HUNG_OPENS):
            served = client.submit(rig.ask, prompt)
            eventually(rig.shim.hanging)
            files[1].unlink()
        assert served.result() == {"Posix": 4}
        assert rig.server.last_lookup() == Lookup(12, 0, 12)
        assert rig.ask_disk(prompt) == WHOLE_HIT

    def test_damage_again_and_again_is_logged_sparingly(self, rig):
        prompt, files = rig.store()
        with rig.warning_sparingly(of="is damaged"):
            for _ in range(8):
                for file in files:
                    damage.flip(file)
                assert rig.ask(prompt) == {}
                rig.leave_only_the_disk()

    @pytest.mark.parametrize(
        "fault", [faults.FULL_DISK, faults.READ_ONLY], ids=["full", "read-only"]
    )
    def test_a_disk_that_takes_no_writes_serves_hits_and_later_stores_again(self, rig, fault):
        stored, _ = rig.store()
        before = set(rig.workspace.files())
        with rig.warning_sparingly(of="dump kv cache failed"), rig.shim.during(fault):
            for _ in range(4):
                unsaved = rig.new_prompt()
                assert rig.ask(unsaved) is None
                assert rig.ask_disk(stored) == WHOLE_HIT
        assert set(rig.workspace.files()) == before
        assert rig.ask_disk(unsaved) is None
        assert rig.ask_disk(unsaved) == WHOLE_HIT

    def test_a_damaged_file_that_cannot_be_removed_keeps_no_request_waiting(self, rig):
        prompt, files = rig.store()
        damage.flip(files[1])
        with rig.shim.during(faults.READ_ONLY):
            assert [rig.ask_disk(prompt) for _ in range(2)] == [{"Posix": 4}] * 2
        rig.assert_recovers(prompt)

    @pytest.mark.parametrize(
        ("fault", "warning"),
        [(faults.READ_ERRORS, "load kv cache failed"), (faults.IO_ERRORS, "look up error")],
        ids=["reads", "every call"],
    )
    def test_io_errors_cost_a_recompute_and_no_file(self, rig, fault, warning):
        prompt, _ = rig.store()
        with rig.warning_sparingly(of=warning), rig.shim.during(fault):
            # Only the index can claim a hit while lookups fail, and it may not have heard of this.
            assert rig.ask(prompt) in ([{}] if fault is faults.READ_ERRORS else [{}, None])
            for _ in range(8):
                assert "Posix" not in (rig.ask_store(prompt) or {})
            assert rig.ask(rig.new_prompt()) is None
            rig.server.reset_prefix_cache()
        assert rig.ask_disk(prompt) == WHOLE_HIT

    def test_a_hung_read_times_out_opens_the_breaker_and_later_touches_nothing(self, rig):
        (prompt, _), (other, _) = rig.store(), rig.store()
        bystander = rig.new_prompt(WHOLE_POOL)

        def fails_without_a_read():
            reads = rig.shim.affected(faults.HUNG_READS)
            rig.ask_store(other)
            return rig.server.loads()[-1].failed and rig.shim.affected(faults.HUNG_READS) == reads

        with rig.warning_sparingly(of="has not answered"), rig.shim.during(faults.HUNG_READS):
            assert rig.ask(prompt) == {}
            eventually(fails_without_a_read)
            rig.ask_store(bystander)  # takes the blocks that the hung reads were for
            assert rig.shim.hanging()
        eventually(lambda: not rig.shim.hanging())
        rig.ask(bystander)
        assert rig.server.last_lookup() == Lookup(63, 63, 0)
        assert rig.ask_disk(prompt) == WHOLE_HIT

    def test_requests_are_answered_while_the_whole_mount_hangs(self, rig):
        stored, _ = rig.store()
        prompts = [stored, *(rig.new_prompt() for _ in range(7))]
        logged = len(rig.server.log())
        with rig.warning_sparingly(of="has not answered"), rig.shim.during(faults.HUNG_MOUNT):
            with ThreadPoolExecutor(4) as clients:
                assert not any(list(clients.map(rig.ask, prompts)))
            assert "missed tokens: lookup_timeout" in rig.server.log()[logged:]
            rig.server.reset_prefix_cache()
            assert rig.shim.hanging()
        for prompt in (stored, prompts[-1]):
            rig.assert_recovers(prompt)

    def test_blocks_come_back_after_a_burst_of_saves_that_hang(self, rig):
        prompts = [rig.new_prompt() for _ in range(8)]
        with rig.shim.during(faults.HUNG_WRITES):
            with ThreadPoolExecutor(8) as clients:
                list(clients.map(rig.ask, prompts))
            eventually(lambda: rig.server.metric("kv_cache_usage_perc") == 0)
            rig.server.reset_prefix_cache()
            assert rig.shim.hanging()
        for prompt in prompts:
            rig.assert_recovers(prompt)

    @pytest.mark.parametrize(
        ("fault", "is_stored"),
        [
            pytest.param(faults.HUNG_MOUNT, False, id="looking up"),
            pytest.param(faults.HUNG_READS, True, id="loading"),
            pytest.param(faults.HUNG_WRITES, False, id="saving"),
        ],
    )
    def test_a_client_that_hangs_up_leaves_no_block_held(self, rig, fault, is_stored):
        rig.leave_only_the_disk()
        prompt = rig.store()[0] if is_stored else rig.new_prompt()
        with rig.shim.during(fault):
            with rig.abandoning(prompt):
                eventually(rig.shim.hanging)
            rig.server.reset_prefix_cache()
        rig.assert_recovers(prompt)

    def test_a_client_that_hangs_up_in_the_queue_leaves_no_block_held(self, rig):
        prompt, _ = rig.store(WHOLE_POOL)
        with rig.abandoning(rig.new_prompt()), rig.abandoning(prompt):
            assert rig.server.metric("num_requests_waiting") == 1
        assert rig.ask_disk(prompt) == {"Posix": 63}

    def test_counters_only_rise_while_requests_preempt_each_other_on_a_slow_disk(self, rig):
        prompts = [rig.new_prompt(300) for _ in range(6)]
        with ThreadPoolExecutor(6) as clients:
            expected = list(
                clients.map(lambda each: rig.cold(tuple(each), max_tokens=100), prompts)
            )
            readings = [rig.server.metrics()]
            with rig.shim.during(faults.SLOW_DISK):
                asked = [clients.submit(complete, rig.server, each, 100) for each in prompts]
                while wait(asked, timeout=0.1).not_done:
                    readings.append(rig.server.metrics())
        for answer, cold_answer in zip(asked, expected, strict=True):
            assert_same(answer.result(), cold_answer)
        counters = {name: [each[name] for each in readings] for name in readings[0]}
        for name, values in counters.items():
            assert "_total{" not in name or values == sorted(values), name
        (preemptions,) = (v for name, v in counters.items() if "num_preemptions_total" in name)
        assert preemptions[-1] > preemptions[0]
        rig.server.reset_prefix_cache()

    def test_hits_go_on_after_a_sleep_that_began_while_saves_hung(self, rig):
        prompt, _ = rig.store()
        with rig.shim.during(faults.HUNG_WRITES):
            rig.ask(rig.new_prompt())
            try:
                rig.server.post("/sleep?level=1")
            finally:
                rig.server.post("/wake_up")
        rig.assert_recovers(rig.new_prompt())
        assert rig.ask_disk(prompt) == WHOLE_HIT


class TestWithADiskAlone(WhateverThePipeline):
    @pytest.fixture(scope="class")
    @classmethod
    def rig(cls, model, cold):
        with temporary_workspace() as workspace:
            shim = faults.Faults(workspace)
            with rigged(model, cold, workspace, shim, store_pipeline="Posix") as rig:
                yield rig


class TestOnAPoorHost(WhateverThePipeline):
    """Cache|Posix with hardly any shared memory, no fallocate and no direct I/O."""

    SHARED_MEMORY = 1600 << 10

    @pytest.fixture(scope="class")
    @classmethod
    def rig(cls, model, cold):
        with temporary_workspace() as workspace:
            shim = faults.Faults(workspace)
            shim.report_free_shared_memory(cls.SHARED_MEMORY)
            with (
                shim.during(faults.NO_FALLOCATE),
                shim.during(faults.NO_DIRECT_IO),
                rigged(model, cold, workspace, shim, cache_buffer_capacity_gb=1) as rig,
            ):
                yield rig

    def test_cache_shrinks_to_the_shared_memory_that_there_is_and_says_so(self, rig):
        (pool,) = rig.workspace.pools.iterdir()
        assert pool.stat().st_size <= self.SHARED_MEMORY
        assert rig.shim.affected(faults.NO_FALLOCATE)
        assert rig.server.log().count("cache_buffer_capacity_gb asks for 1.00 GiB") == 1
        prompt = rig.new_prompt(130)
        assert [rig.ask_store(prompt) for _ in range(2)] == [None, {"Cache": 4}]

    def test_a_refusal_of_direct_io_is_met_once_and_costs_no_hit(self, rig):
        assert rig.ask(rig.store()[0]) == WHOLE_HIT
        assert rig.server.log().count("refuses direct I/O") in (1, 2)  # once by each process

    def test_a_prefix_far_larger_than_cache_is_stored_and_loaded_in_full(self, rig):
        prompt, files = rig.store(WHOLE_POOL)
        assert sum(file.stat().st_size for file in files) > 4.5 * self.SHARED_MEMORY
        assert rig.ask(prompt) == {"Posix": 63}
