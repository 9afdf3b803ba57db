"""Orders of events that a real engine cannot be made to repeat, so the jobs are scripted.
tests/engine has the same promises on vLLM."""

import asyncio
import contextlib
import functools
import random
import threading

import pytest

from ucm._settings.config import read_config
from ucm._settings.serving import ServingSettings
from ucm.serving import (
    CacheOutputProcessor,
    CacheRequestManager,
    Priority,
    QueueFullError,
    RequestCancelledError,
    RequestTimeoutError,
)
from ucm.serving._answers import Answers
from ucm.serving._coalescing import JobResult
from ucm.serving._policy import parse_cache_control, policy_of
from ucm.serving._question import Question


def asynchronous(test):
    @functools.wraps(test)
    def run(**fixtures):
        asyncio.run(asyncio.wait_for(test(**fixtures), 60))

    return run


class Job:
    """Emits what it is told, until it is told None."""

    form = None

    def __init__(self, layer, text, directives):
        self.layer, self.text, self.orders = layer, text, asyncio.Queue()
        self.question = Question("", b"", b"", text)
        directives = parse_cache_control(directives)
        self.policy = policy_of(layer.settings, directives, is_greedy=True, is_seeded=False)

    def replay(self, hit):
        return [hit.answer]

    def may_retry(self, error):
        return isinstance(error, ConnectionError)

    async def generate(self, drafts, emit):
        self.layer.started.append(self.text)
        try:
            while (order := await self.orders.get()) is not None:
                if isinstance(order, Exception):
                    raise order
                emit(order)
        except asyncio.CancelledError:
            self.layer.aborted.append(self.text)
            raise
        return JobResult(["end"], lambda: ("stored", b""))


class UnchangingModel:
    async def still_has(self, identity):
        return True


class Layer:
    def __init__(self, settings):
        self.settings, self.started, self.aborted = settings, [], []
        self.processor = CacheOutputProcessor()
        self.manager = CacheRequestManager(settings, self.processor)
        self.manager._start(Answers(settings, UnchangingModel()), 1, lambda: None)

    async def send(self, text, *orders, priority=Priority.NORMAL, timeout=None, directives=""):
        job = Job(self, text, directives)
        for order in orders:
            job.orders.put_nowait(order)
        collector = await self.manager._submit(job, priority, timeout)
        collector.tell = job.orders.put_nowait
        return collector


@contextlib.asynccontextmanager
async def running(tmp_path, **settings):
    defaults = {"cache_path": tmp_path, "retry_delay_seconds": 0, "lookup_timeout": 30}
    layer = Layer(ServingSettings(**defaults | settings))
    try:
        yield layer
    finally:
        await layer.manager._stop()


async def read(collector):
    pieces = []
    with contextlib.closing(collector):
        while not (news := await collector.get()).finished:
            pieces += news.chunks
    return pieces + news.chunks


@asynchronous
async def test_priority_orders_the_queue_and_arrival_breaks_ties(tmp_path):
    async with running(tmp_path, ageing_seconds=1000) as layer:
        first = await layer.send("first")
        names = ["LOW", "NORMAL", "URGENT", "HIGH", "NORMAL again"]
        rest = [await layer.send(name, None, priority=Priority[name.split()[0]]) for name in names]
        assert (layer.started, layer.manager.get_stats().queued_requests) == (["first"], 5)
        first.tell(None)
        await asyncio.gather(*map(read, rest))
        assert layer.started == ["first", "URGENT", "HIGH", "NORMAL", "NORMAL again", "LOW"]


@asynchronous
async def test_a_request_that_has_waited_goes_before_urgent_ones(tmp_path):
    async with running(tmp_path, ageing_seconds=0.01) as layer:
        first = await layer.send("first")
        await layer.send("old", None, priority=Priority.LOW)
        await asyncio.sleep(0.04)
        urgent = await layer.send("urgent", None, priority=Priority.URGENT)
        first.tell(None)
        await read(urgent)
        assert layer.started == ["first", "old", "urgent"]


@asynchronous
async def test_an_urgent_duplicate_lifts_the_request_that_it_joins(tmp_path):
    async with running(tmp_path, ageing_seconds=1000) as layer:
        first = await layer.send("first")
        normal = await layer.send("normal", None)
        await layer.send("twice", None, priority=Priority.LOW)
        await layer.send("twice", priority=Priority.URGENT)
        first.tell(None)
        await read(normal)
        assert layer.started == ["first", "twice", "normal"]


@asynchronous
async def test_a_full_queue_refuses_but_still_serves_hits_and_duplicates(tmp_path):
    async with running(tmp_path, max_queue_size=1) as layer:
        await read(await layer.send("known", None))
        await layer.send("running")
        waiting = await layer.send("waiting")
        with pytest.raises(QueueFullError, match=r"1 waiting.*max_queue_size"):
            await layer.send("one too many")
        assert await read(await layer.send("known")) == ["stored"]
        assert (await layer.send("running")).metrics["cache"] == "shared"
        waiting.close()
        await layer.send("one too many")
        assert layer.manager.get_stats().rejected_requests == 1


@asynchronous
async def test_duplicates_share_one_generation_until_the_last_leaves(tmp_path):
    async with running(tmp_path) as layer:
        leader = await layer.send("same", "a")
        assert (await leader.get()).chunks == ["a"]
        follower, hasty = await layer.send("same"), await layer.send("same", timeout=0.01)
        with pytest.raises(RequestTimeoutError, match="still running"):
            await read(hasty)
        leader.close()
        leader.tell("b")
        leader.tell(None)
        assert await read(follower) == ["a", "b", "end"]
        assert (layer.started, layer.aborted) == (["same"], [])

        for each in [await layer.send("left", "a") for _ in range(2)]:
            each.close()
        assert await read(await layer.send("left", None)) == ["end"]
        assert layer.aborted == ["left"]


@asynchronous
async def test_requests_that_want_fresh_answers_share_none(tmp_path):
    async with running(tmp_path) as layer:
        first = await layer.send("same", "a", directives="no-cache")
        second = await layer.send("same", "b", None, directives="no-cache")
        first.tell(None)
        assert [await read(first), await read(second)] == [["a", "end"], ["b", "end"]]


@asynchronous
async def test_no_store_leaves_no_answer(tmp_path):
    async with running(tmp_path) as layer:
        await read(await layer.send("same", None, directives="no-store"))
        assert [await read(await layer.send("same", None)) for _ in "12"] == [["end"], ["stored"]]


@asynchronous
async def test_a_deadline_holds_in_the_queue_and_with_nobody_reading(tmp_path):
    async with running(tmp_path, request_timeout=0.5) as layer:
        unread = await layer.send("unread", timeout=1000)
        with pytest.raises(RequestTimeoutError, match=r"still waiting at its deadline of 0\.01 s"):
            await read(await layer.send("queued", timeout=0.01))
        while not layer.aborted:
            await asyncio.sleep(0.01)
        with pytest.raises(TimeoutError):
            await read(unread)
        assert layer.started == ["unread"]
        assert layer.manager.get_stats().timed_out_requests == 2


@pytest.mark.parametrize(
    ("orders", "attempts", "error"),
    [
        ([ConnectionError(), ConnectionError(), None], 3, None),
        ([ConnectionError()] * 3, 3, ConnectionError),
        (["a", ConnectionError()], 1, ConnectionError),
        ([ValueError()], 1, ValueError),
    ],
)
@asynchronous
async def test_retries_come_only_before_the_first_token(tmp_path, orders, attempts, error):
    async with running(tmp_path) as layer:
        with pytest.raises(error) if error else contextlib.nullcontext():
            await read(await layer.send("a", *orders))
        assert len(layer.started) == attempts
        assert (await layer.send("a")).metrics["cache_hit"] == (error is None)


@asynchronous
async def test_an_error_reaches_every_sharer_after_its_pieces(tmp_path):
    async with running(tmp_path) as layer:
        sharers = [await layer.send("same") for _ in range(2)]
        sharers[0].tell("a")
        sharers[0].tell(ValueError("broken"))
        for collector in sharers:
            assert (await collector.get()).chunks == ["a"]
            with pytest.raises(ValueError, match="broken"):
                await collector.get()


@asynchronous
async def test_a_reader_that_never_reads_holds_no_copy_and_no_turn(tmp_path):
    async with running(tmp_path) as layer:
        pieces = [str(n) for n in range(1000)]
        idle = [await layer.send("same") for _ in range(2)]
        for order in [*pieces, None]:
            idle[0].tell(order)
        await read(await layer.send("next", None))
        assert idle[0]._shared.chunks is idle[1]._shared.chunks
        assert (await idle[1].get()).chunks[:1000] == pieces


@asynchronous
async def test_a_verifier_that_hangs_costs_one_deadline(tmp_path):
    released = threading.Event()
    settings = {"verifier": lambda *_: released.wait(), "features": {"enable_similarity_search": 1}}
    async with running(tmp_path, **settings) as layer:
        await read(await layer.send("How do I reset my password?", None))
        layer.settings.lookup_timeout = 0.2
        missed = await layer.send("How can I reset my password", None, directives="no-store")
        assert await read(missed) == ["end"]
        released.set()
        layer.settings.lookup_timeout = 30
        assert await read(await layer.send("How can I reset my password")) == ["stored"]


@asynchronous
async def test_a_deletion_behind_a_hung_write_ends_at_its_deadline_and_is_done_later(tmp_path):
    released = threading.Event()
    async with running(tmp_path, request_timeout=30) as layer:
        await read(await layer.send("a", None))
        answers = layer.manager._answers
        answers._writer.run(lambda: released.wait(20))
        layer.settings.request_timeout = 0.05
        with pytest.raises(RequestTimeoutError, match=r"deadline of 0\.05 s"):
            await answers.delete("", None)
        layer.settings.request_timeout = None
        with pytest.raises(RequestTimeoutError, match=r"deadline of 0\.01 s"):
            await answers.delete("", None, timeout=0.01)
        released.set()
        assert await answers.delete("", None) == 0
        assert await read(await layer.send("a", None)) == ["end"]


@asynchronous
async def test_a_damaged_file_costs_only_the_cache(tmp_path, ucm_log):
    (tmp_path / "answers.sqlite3").write_bytes(b"x" * 5000)
    async with running(tmp_path) as layer:
        assert await read(await layer.send("a", None)) == ["end"]
    assert "no answer is cached" in ucm_log.text


@pytest.mark.parametrize("seed", range(5))
@asynchronous
async def test_any_order_of_events_ends_each_request_once_and_leaks_nothing(tmp_path, seed):
    draw = random.Random(seed)

    async def client(layer):
        await asyncio.sleep(draw.random() / 20)
        orders = [*draw.choices(["a", "a", "a", ConnectionError(), ValueError()], k=2)]
        orders += [None] * (draw.random() < 0.7)
        options = {"timeout": draw.random() / 20 + 1e-6, "priority": draw.choice(list(Priority))}
        options["directives"] = draw.choice(["", "no-store", "no-cache"])
        async with asyncio.timeout(draw.random() / 10):
            await read(await layer.send(str(draw.randrange(20)), *orders, **options))

    async with running(tmp_path, max_concurrent=3, max_queue_size=5) as layer:
        await asyncio.gather(*(client(layer) for _ in range(200)), return_exceptions=True)
        await asyncio.gather(*layer.manager._tasks, return_exceptions=True)
        stats = layer.manager.get_stats()
        ended = stats.completed_requests + stats.failed_requests + stats.cancelled_requests
        assert stats.total_requests == ended == 200
        assert (stats.running_requests, stats.queued_requests) == (0, 0)
        assert (layer.processor.get_stats().active_collectors, layer.manager._joinable) == (0, {})


@asynchronous
async def test_stopping_ends_every_request(tmp_path):
    async with running(tmp_path) as layer:
        collectors = [await layer.send(text) for text in ("running", "waiting")]
    assert layer.started == layer.aborted == ["running"]
    for collector in collectors:
        with pytest.raises(RequestCancelledError, match="stopped"):
            await read(collector)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("on", "give true, or keys"),
        ({"max_concurent": 2}, "nearest known one is 'max_concurrent'"),
        ({"enable_drafts": True}, "enable_drafts belongs under features"),
        ({"features": {"enable_draft": True}}, "nearest known one is 'enable_drafts'"),
        ({"max_concurrent": 0}, "max_concurrent is 0: .*greater than or equal to 1"),
        ({"cache_capacity": "lots"}, "cache_capacity is 'lots'"),
        ({"tenant_header": "a b"}, "tenant_header is 'a b'"),
    ],
)
def test_a_bad_setting_is_named(given, message):
    with pytest.raises(ValueError, match=message):
        read_config({"ucm_serving": given})


def test_the_layer_is_off_unless_its_key_is_there():
    assert read_config({"chunk_tokens": 128}).serving is None
    assert read_config({"ucm_serving": False}).serving is None
    assert read_config({"ucm_serving": None}).serving == ServingSettings()
