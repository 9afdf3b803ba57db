"""Requests that wait behind another, while their prompts are only on disk."""

import threading

import numpy as np
import pytest

from tests.scheduler.engine import eventually
from tests.scheduler.script import prompt_of
from ucm import _core
from ucm._core import Store
from ucm._native import ID_BYTES

PROMPTS = [prompt_of(f"queued {number}", 75) for number in range(4)]


class Queue:
    """An engine that runs one request at a time, and what it has prefetched."""

    def __init__(self, engine, monkeypatch):
        self.engine, self.fetched = engine, []
        self.prefetcher = engine.ucm._side.scheduler.planner.prefetcher
        start_prefetch = Store.start_prefetch

        def watched(store, layout, blocks):
            task = start_prefetch(store, layout, blocks)
            task.wait()
            self.fetched.append(engine.named[blocks.ids[-ID_BYTES:]][0].prompt)
            return task

        monkeypatch.setattr(Store, "start_prefetch", watched)

    def wait_in_line(self, prompts, **sampling):
        if not self.engine.live:
            self.engine.add([1], max_tokens=30)
        names = [self.engine.add(prompt, **sampling) for prompt in prompts]
        self.engine.step()
        return names


@pytest.fixture
def queue(start, monkeypatch, prompt_lookups):
    def start_queue(model="full", settings=None, **options):
        engine = start(model, **options)
        for prompt in PROMPTS:
            engine.run(prompt)
        return Queue(start(model, settings=settings, max_num_seqs=1, **options), monkeypatch)

    return start_queue


@pytest.mark.parametrize("model", ["full", "latent", "window hybrid", "state hybrid"])
def test_every_ranks_records_reach_cache_while_the_engine_is_busy(queue, model, ucm_log):
    line = queue(model, tensor_parallel_size=2)
    name, _ = line.wait_in_line(PROMPTS[:2])
    eventually(lambda: PROMPTS[1] in line.fetched)
    ucm_log.clear()
    line.engine.drain()
    assert line.engine.first_computed[name] == 72
    loads = [each for each in ucm_log.messages if each.startswith(f"request_id: {name}, loaded")]
    assert [each.endswith("Posix 0") for each in loads] == [True, True]


def test_a_request_that_is_admitted_at_once_is_not_prefetched(queue):
    line = queue()
    assert line.engine.run(PROMPTS[0]) == 72
    line.wait_in_line(PROMPTS[1:2])
    eventually(lambda: line.fetched)
    assert line.fetched == PROMPTS[1:2]


def test_later_requests_wait_for_the_room_that_earlier_ones_hold(queue):
    line = queue()
    engine, prefetcher = line.engine, line.prefetcher
    assert prefetcher._room == prefetcher._store.stats().cache_capacity_bytes // 2
    room = prefetcher._room = 40 * engine.workers[0].connector._worker.shares[0].pages.block_bytes
    names = line.wait_in_line(PROMPTS, max_tokens=5)
    eventually(lambda: prefetcher._jobs[names[2]].pieces)
    with prefetcher._changed:
        assert prefetcher._next_job() is None
    assert line.fetched == PROMPTS[:2]
    engine.abort(names[0])
    eventually(lambda: line.fetched == PROMPTS[:3])
    engine.step_until(lambda: names[-1] in engine.first_computed)
    assert prefetcher._room == room
    assert names[-1] in engine.live


def test_an_abort_cancels_a_prefetch_that_hangs_and_no_step_waits_for_it(queue, monkeypatch):
    line, started, cancelled = queue(), threading.Event(), threading.Event()

    class Hung:
        cancel = cancelled.set

        def results(self):
            started.set()
            cancelled.wait()
            return np.array([-1])

    monkeypatch.setattr(Store, "start_prefetch", lambda *_: Hung())
    (name,) = line.wait_in_line(PROMPTS[:1])
    assert started.wait(60)
    line.engine.step()
    assert not cancelled.is_set()
    line.engine.abort(name)
    assert cancelled.is_set()


def test_what_vllm_has_or_will_not_read_is_not_prefetched(queue):
    line = queue()
    line.engine.add(PROMPTS[0], skip_reading_prefix_cache=True)
    line.engine.save_failures = 1  # so that only vLLM's own cache has it
    line.engine.drain()
    line.wait_in_line(PROMPTS[:1])
    line.wait_in_line(PROMPTS[1:2], skip_reading_prefix_cache=True)
    line.wait_in_line(PROMPTS[2:3])
    eventually(lambda: line.fetched)
    assert line.fetched == PROMPTS[2:3]


def test_what_would_be_recomputed_is_not_prefetched(queue):
    line = queue(settings={"recompute_if_faster": True})
    line.engine.slow_down_the_disk()
    _, last = line.wait_in_line(PROMPTS[:2])
    eventually(lambda: line.prefetcher._jobs[last].find is None)
    assert not line.fetched


def test_prefetches_wait_while_a_load_reads_the_disk(queue):
    line = queue()
    line.engine.delays = (10, 10)
    loading = line.engine.add(PROMPTS[0])
    line.engine.step_until(lambda: line.engine.stage(loading) == "WAITING_FOR_REMOTE_KVS")
    line.engine.add([1], max_tokens=30)
    (name,) = line.wait_in_line(PROMPTS[1:2])
    with line.prefetcher._changed:
        assert line.prefetcher._jobs[name].find
        assert line.prefetcher._next_job() is None
    line.engine.step_until(lambda: not line.prefetcher._loading)
    eventually(lambda: line.fetched == PROMPTS[1:2])


def test_all_of_a_requests_batches_are_one_use(queue, monkeypatch):
    line, times, batch = queue(), {}, _core._batch

    def watched(layout, blocks, memory=None):
        if len(blocks):
            times.setdefault(blocks.used_at_ns, []).append(memory is not None)
        return batch(layout, blocks, memory)

    monkeypatch.setattr(_core, "_batch", watched)
    line.wait_in_line([PROMPTS[0] + PROMPTS[1]])
    eventually(lambda: line.fetched)
    line.engine.drain()
    _of_the_request_in_front, moves_bytes = (times[each] for each in sorted(times))
    assert moves_bytes.count(False) >= 3
    assert moves_bytes.count(True) >= 2
