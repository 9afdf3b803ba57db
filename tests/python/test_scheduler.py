"""The scheduler and the worker on a real store, driven as an engine drives them.

A block's KV is the running hash of its prefix, so a block that holds another's bytes shows.
"""

import hashlib
import random
from collections import Counter
from dataclasses import dataclass, field

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.workspace import temporary_workspace
from ucm._core import Layout
from ucm._ids import block_ids
from ucm._store_settings import native_settings
from ucm._transfer.pages import Pages
from ucm._transfer.path import NativePath
from ucm.integration.vllm._scheduler import Scheduler
from ucm.integration.vllm._worker import Worker

BLOCK, RECORD_BLOCKS, POOL = 2, 3, 200


def true_kv(tokens):
    return torch.tensor(list(hashlib.sha256(bytes(tokens)).digest()), dtype=torch.uint8)


@dataclass
class Request:
    name: str
    tokens: list[int]
    to_generate: int
    blocks: list[int] = field(default_factory=list)
    computed: int = 0
    state: str = "waiting"
    loaded: int = 0

    def ids(self, tokens):
        return block_ids(bytes(16), self.tokens[:tokens], BLOCK)


class Engine:
    def __init__(self, workspace, max_held_blocks=POOL):
        self.kv = torch.zeros(POOL, 32, dtype=torch.uint8)
        pages = Pages({"layer": self.kv}, POOL)
        layout = Layout(pages.shards, record_blocks=RECORD_BLOCKS)
        self.path = NativePath(
            pages, layout, native_settings(workspace.store_config(store_pipeline="Posix"))
        )
        self.worker = Worker(self.path, saves=True)
        self.scheduler = Scheduler(
            self.path.store,
            layout,
            self,
            namespace=bytes(16),
            block_tokens=BLOCK,
            workers=1,
            max_held_blocks=max_held_blocks,
            lookup_timeout=30,
        )
        self.users = Counter()
        self.held = self.most_held = 0
        self.requests = []
        self.before_loads = lambda: None

    def hold(self, blocks):
        assert all(self.users[block] for block in blocks)
        self.users.update(blocks)
        self.held += len(blocks)
        self.most_held = max(self.most_held, self.held)

    def release(self, blocks):
        self.held -= len(blocks)
        self.free(blocks)

    def free(self, blocks):
        self.users.subtract(blocks)
        self.kv[[block for block in blocks if not self.users[block]]] = 0  # reused at once

    def allocate(self, request, tokens):
        while len(request.blocks) * BLOCK < tokens:
            request.blocks.append(next(block for block in range(POOL) if not self.users[block]))
            self.users[request.blocks[-1]] += 1

    def add(self, tokens, to_generate=1):
        request = Request(str(len(self.requests)), list(tokens), to_generate)
        self.requests.append(request)
        self.scheduler.add(request.name, request, len(tokens))
        return request

    def preempt(self, request):
        self.free(request.blocks)
        request.blocks, request.computed, request.state = [], 0, "waiting"

    def finish(self, request):
        self.scheduler.save_rest(request.name, request.computed, lambda _: request.blocks)
        self.scheduler.forget(request.name)
        if request.state == "loading":
            request.state = "aborted"
        else:
            self.free(request.blocks)
            request.state = "done"

    def having(self, *states):
        return [request for request in self.requests if request.state in states]

    def step(self, budget=5):
        for request in self.having("waiting", "loaded"):
            self.admit(request)
        for request in self.having("running"):
            computed = min(request.computed + budget, len(request.tokens))
            self.allocate(request, computed)
            self.scheduler.advance(
                request.name, computed, lambda name: self.requests[int(name)].blocks
            )
        plan = self.scheduler.take_plan()
        plan.engine_is_idle = not self.having("running")
        if plan.loads:
            self.before_loads()
        self.worker.start_loads(plan)
        for request in self.having("running"):
            self.compute(request, budget)
        self.worker.start_saves(plan)
        self.collect()

    def admit(self, request):
        tokens = (
            0 if request.computed else self.scheduler.match(request.name, len(request.tokens), 0)
        )
        if tokens is not None:
            assert tokens < len(request.tokens)
            self.allocate(request, tokens)
            self.scheduler.admit(request.name, tokens, lambda: request.blocks)
            request.computed += tokens
            request.state = "loading" if tokens else "running"

    def compute(self, request, budget):
        done = request.computed // BLOCK
        for number, block in enumerate(request.blocks[:done]):
            assert torch.equal(self.kv[block], true_kv(request.tokens[: (number + 1) * BLOCK]))
        request.computed = min(request.computed + budget, len(request.tokens))
        for number in range(done, request.computed // BLOCK):
            self.kv[request.blocks[number]] = true_kv(request.tokens[: (number + 1) * BLOCK])
        if request.computed == len(request.tokens):
            request.tokens.append(sum(request.tokens) % 2)
            request.to_generate -= 1
            if request.to_generate == 0:
                self.finish(request)

    def collect(self):
        ended = self.worker.ended_loads({request.name for request in self.having("aborted")})
        bad = self.worker.take_bad_blocks()
        if report := self.worker.take_report():
            self.scheduler.note(report)
        for request in (self.requests[int(name)] for name in ended):
            if request.state == "aborted":
                self.free(request.blocks)
                request.state = "done"
                continue
            assert request.state == "loading"
            failed = [number * BLOCK for number, block in enumerate(request.blocks) if block in bad]
            request.loaded = request.computed = min([request.computed, *failed])
            request.state = "loaded"

    def drain(self):
        for _ in range(200_000):
            if len(self.having("done")) == len(self.requests) and not self.scheduler.has_saves():
                assert not +self.users
                return
            self.step()
        pytest.fail("the engine never came to rest")

    def run(self, tokens, to_generate=1):
        request = self.add(tokens, to_generate)
        self.drain()
        return request


@pytest.fixture
def engine(workspace):
    engine = Engine(workspace)
    yield engine
    engine.worker.close()


@pytest.mark.parametrize("length", range(1, 15))
def test_a_repeated_prompt_computes_its_last_partial_block_or_one_token(engine, length):
    assert engine.run(range(length), to_generate=9).loaded == 0
    assert engine.run(range(length)).loaded == min(length - length % BLOCK, length - 1)


def test_the_next_turn_hits_the_generated_tokens(engine):
    first = engine.run(range(7), to_generate=10)
    assert engine.run([*first.tokens, 1, 2, 3]).loaded == 16


def test_a_record_that_vanishes_is_computed_and_stored_again(engine, workspace):
    engine.run(range(19))
    middle = sorted(workspace.records(), key=lambda file: file.stat().st_mtime_ns)[1]
    engine.before_loads = middle.unlink
    assert engine.run(range(19)).loaded == 6
    engine.before_loads = lambda: None
    assert engine.run(range(19)).loaded == 18


def test_a_store_that_refuses_to_start_tasks_costs_a_recompute(engine):
    engine.run(range(19))
    engine.before_loads = engine.path.store.close
    assert engine.run(range(19)).loaded == 0
    assert engine.run(range(19)).loaded == 0


def test_blocks_that_another_connector_was_loading_are_not_saved(engine, workspace):
    request = engine.add(range(19))
    while engine.scheduler.match(request.name, 19, 0) is None:
        pass
    engine.allocate(request, 18)
    engine.scheduler.admit(request.name, 0, lambda: request.blocks)
    request.computed = 18
    engine.finish(request)
    engine.drain()
    assert not workspace.records()


def test_held_blocks_are_capped(workspace):
    engine = Engine(workspace, max_held_blocks=4)
    for first in range(5):
        engine.add(range(first, first + 30))
    engine.drain()
    engine.worker.close()
    assert 0 < engine.most_held <= 4


def test_a_new_namespace_saves_nothing_of_a_running_request(engine, workspace):
    request = engine.add(range(20))
    while not request.computed:
        engine.step(budget=3)
    engine.scheduler.change_namespace(b"n" * 16)
    engine.drain()
    assert not workspace.records()


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.integers(0, 2**32))
def test_no_block_holds_anothers_bytes_whatever_happens(seed):
    chance = random.Random(seed)
    with temporary_workspace() as workspace:
        engine = Engine(workspace)
        for _ in range(80):
            live = engine.having("waiting", "loading", "loaded", "running")
            event = chance.random()
            if event < 0.3 and len(live) < 4:
                stem = chance.choice([[], *(request.tokens for request in engine.requests)])[:24]
                engine.add(
                    stem + chance.choices((0, 1), k=chance.randint(1, 9)), chance.randint(1, 8)
                )
            elif event < 0.36 and live:
                engine.finish(chance.choice(live))
            elif event < 0.44 and engine.having("running"):
                engine.preempt(chance.choice(engine.having("running")))
            elif event < 0.52 and (records := workspace.records()):
                chance.choice(records).write_bytes(b"damage")
            engine.step(budget=chance.randint(1, 12))
        engine.drain()
        engine.worker.close()
