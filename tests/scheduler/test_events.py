"""KV events, through vLLM's own publisher to a subscriber that keeps a router's index."""

import json
import os
from functools import partial

import msgspec
import pytest
import yaml
import zmq
from vllm.config import KVEventsConfig
from vllm.v1.request import Request

from harness.server import free_port
from tests.manifests import DEPLOY, engine_pods, flags_of
from tests.scheduler.engine import eventually
from tests.scheduler.models import BLOCK
from tests.scheduler.script import prompt_of
from ucm._prefix.scheduler import record_watcher

PROMPT = prompt_of("events", 5 * 16 + BLOCK + 1)
(POD,) = engine_pods("fleet")
PUBLISHER = json.loads(flags_of(POD)["--kv-events-config"].replace("$(POD_IP)", "127.0.0.1"))
LLM_D = yaml.safe_load((DEPLOY / "llm-d.yaml").read_text())["plugins"][0]["parameters"]


class Router:
    """Knows each block by its whole prefix, and is as strict as the strictest real one."""

    def __init__(self):
        self._socket = zmq.Context.instance().socket(zmq.SUB)
        self._socket.subscribe(LLM_D["kvEventsConfig"]["topicFilter"])
        # The publisher connects to an address without a wildcard, so no event can be missed.
        address = f"tcp://127.0.0.1:{free_port()}"
        self._socket.bind(address)
        self.config = KVEventsConfig(**PUBLISHER | {"endpoint": address})
        self.topics = set()
        self.events, self._prefixes = [], {None: ()}
        self._held = {"GPU": set(), "CPU": set(), "STORAGE": set()}

    def close(self):
        self._socket.close(linger=0)

    def tokens(self, medium, prompt):
        """How many of the prompt's the medium holds."""
        self.listen()
        held = {self._prefixes[block] for _, block in self._held[medium]}
        ends = range(BLOCK, len(prompt) + 1, BLOCK)
        gaps = (end for end in ends if tuple(prompt[:end]) not in held)
        return next(gaps, ends[-1] + BLOCK) - BLOCK

    def blocks(self, medium):
        self.listen()
        return len(self._held[medium])

    def listen(self, milliseconds=0):
        while self._socket.poll(milliseconds):
            topic, _, batch = self._socket.recv_multipart()
            self.topics.add(topic.decode())
            _, events, *_ = msgspec.msgpack.decode(batch)
            for event in events:
                self.events.append(event)
                getattr(self, event["type"])(event)

    def BlockStored(self, event):
        if event["medium"] == "GPU":  # ours must stand alone
            return
        prefix, size = self._prefixes[event["parent_block_hash"]], event["block_size"]
        assert len(event["token_ids"]) == size * len(event["block_hashes"])
        for place, block in enumerate(event["block_hashes"]):
            prefix += tuple(event["token_ids"][place * size : (place + 1) * size])
            assert self._prefixes.setdefault(block, prefix) == prefix
            assert (event["group_idx"], block) not in self._held[event["medium"]]
            self._held[event["medium"]].add((event["group_idx"], block))

    def BlockRemoved(self, event):
        for block in event["block_hashes"] if event["medium"] != "GPU" else ():
            self._held[event["medium"]].remove((event["group_idx"], block))

    def AllBlocksCleared(self, event):
        for blocks in self._held.values():
            blocks.clear()


@pytest.fixture
def router(monkeypatch):
    monkeypatch.setattr(record_watcher, "_SWEEP_PERIOD", 0.02)
    monkeypatch.setattr(record_watcher, "_URGENT_SECONDS", 0.0)
    made = Router()
    yield made
    made.close()


@pytest.fixture
def begin(start, router):
    def start_publishing(*arguments, **options):
        engine = start(*arguments, kv_events_config=router.config, **options)

        def is_heard():
            engine.core.reset_prefix_cache()
            serve(engine, [0])
            router.listen(20)
            return router.events

        eventually(is_heard)
        return engine

    return start_publishing


def serve(engine, prompt, max_tokens=1):
    name = engine.add(prompt, max_tokens)
    engine.drain()
    return engine.scripts[name].tokens


def until(engine, condition):
    """An engine publishes only while it steps."""
    eventually(lambda: serve(engine, [0]) and condition())


def fields(events, medium, names):
    stored = (each for each in events if each["type"] == "BlockStored" and each["medium"] == medium)
    return {
        block: (each["extra_keys"][place], *map(each.get, names))
        for each in stored
        for place, block in enumerate(each["block_hashes"])
    }


@pytest.mark.parametrize("model", ["full", "window hybrid", "two block sizes"])
def test_each_tier_tells_of_the_prompt_and_the_answer_by_the_engines_hashes(begin, router, model):
    engine = begin(model)
    chat = serve(engine, PROMPT, 3 * BLOCK)
    stored = len(PROMPT) + 3 * BLOCK - 1
    until(engine, lambda: router.tokens("CPU", chat) == router.tokens("STORAGE", chat) == stored)
    names = ("group_idx", "kv_cache_spec_kind", "block_size")
    ours = fields(router.events, "STORAGE", names)
    full = [each for each in router.events if each.get("kv_cache_spec_kind") == "full_attention"]
    assert ours == fields(full, "GPU", names)


def test_llm_d_knows_the_pod_and_the_model_and_ranks_cache_above_storage(begin, router):
    engine = begin()
    serve(engine, PROMPT)
    until(engine, lambda: router.tokens("CPU", PROMPT) and router.tokens("STORAGE", PROMPT))
    (container,) = POD["spec"]["containers"]
    assert router.topics == {f"kv@127.0.0.1:8000@{container['command'][-1]}"}
    port = LLM_D["kvEventsConfig"]["podDiscoveryConfig"]["socketPort"]
    assert PUBLISHER["endpoint"] == f"tcp://*:{port}"

    listed = LLM_D["indexerConfig"]["kvCacheBackendConfigs"]
    weights = {each["name"]: each["weight"] for each in listed}
    media = {each["medium"] for each in router.events if each["type"] == "BlockStored"}
    scores = {medium: weights.get(medium.lower(), 1) for medium in media}
    assert scores["GPU"] > scores["CPU"] > scores["STORAGE"] > 0


def test_a_salt_is_told_as_the_engine_tells_it(begin, router, monkeypatch):
    engine = begin()
    monkeypatch.setattr("tests.scheduler.engine.Request", partial(Request, cache_salt="ours"))
    serve(engine, PROMPT)
    until(engine, lambda: router.tokens("STORAGE", PROMPT) == len(PROMPT) - 1)
    ours = fields(router.events, "STORAGE", ())
    assert ours == fields(router.events, "GPU", ())
    assert (["ours"],) in ours.values()


def test_an_engine_with_no_more_requests_stays_up_to_tell(begin, router, monkeypatch):
    engine = begin()
    monkeypatch.setattr(record_watcher, "_URGENT_SECONDS", 60.0)
    monkeypatch.setattr(record_watcher, "_FIRST_PAUSE", 0.5)
    engine.delays = (20, 20)  # so that it first looks in vain
    engine.add(PROMPT)
    eventually(lambda: engine.step() or not engine.scheduler.has_requests())
    eventually(lambda: router.tokens("STORAGE", PROMPT) == len(PROMPT) - 1)


def test_a_record_that_leaves_the_disk_is_withdrawn_from_that_tier_alone(begin, router, workspace):
    engine = begin()
    serve(engine, PROMPT)
    until(engine, lambda: router.tokens("STORAGE", PROMPT) == len(PROMPT) - 1)
    for record in workspace.records():
        record.unlink()
    until(engine, lambda: not router.blocks("STORAGE"))
    assert router.tokens("CPU", PROMPT) == len(PROMPT) - 1
    serve(engine, PROMPT)
    until(engine, lambda: router.tokens("STORAGE", PROMPT) == len(PROMPT) - 1)


def test_what_cache_evicts_is_withdrawn(begin, router):
    engine = begin(cache="1MiB")
    serve(engine, PROMPT)
    until(engine, lambda: router.tokens("CPU", PROMPT) == len(PROMPT) - 1)

    def is_pushed_out():
        serve(engine, prompt_of(os.urandom(8), 150))
        return not router.tokens("CPU", PROMPT)

    eventually(is_pushed_out)
    assert router.tokens("STORAGE", PROMPT) == len(PROMPT) - 1


def test_blocks_that_two_records_share_stay_until_both_go(begin, router, workspace):
    engine, short, long = begin(pipeline="Posix"), PROMPT[: BLOCK + 1], PROMPT[:17]
    serve(engine, short)
    until(engine, lambda: router.blocks("STORAGE"))
    (first,) = workspace.records()
    serve(engine, long)
    until(engine, lambda: router.tokens("STORAGE", long) == 16)
    (second,) = set(workspace.records()) - {first}
    second.unlink()
    until(engine, lambda: router.tokens("STORAGE", long) < 16)
    assert router.tokens("STORAGE", long) == BLOCK
    assert not router.blocks("CPU")


def test_what_another_life_stored_is_told_at_its_first_hit(start, begin, router):
    start().run(PROMPT)
    engine = begin()
    serve(engine, PROMPT)
    until(engine, lambda: router.tokens("STORAGE", PROMPT) == len(PROMPT) - 1)


def test_after_a_reset_blocks_are_told_again(begin, router):
    engine = begin()
    for _ in range(2):
        serve(engine, PROMPT)
        until(engine, lambda: router.tokens("STORAGE", PROMPT) == len(PROMPT) - 1)
        assert engine.core.reset_prefix_cache()
        until(engine, lambda: not router.blocks("STORAGE"))


def test_a_prompt_in_the_first_step_after_a_reset_is_told(begin, router):
    engine = begin(max_num_batched_tokens=len(PROMPT))
    assert engine.core.reset_prefix_cache()
    serve(engine, PROMPT)
    until(engine, lambda: router.tokens("STORAGE", PROMPT) == len(PROMPT) - 1)


def test_the_oldest_blocks_past_the_limit_are_withdrawn(begin, router, monkeypatch):
    monkeypatch.setattr(record_watcher, "MAX_BLOCKS", len(PROMPT) // BLOCK)
    engine, newer = begin(pipeline="Posix"), prompt_of("newer", len(PROMPT))
    for prompt in (PROMPT, newer):
        serve(engine, prompt)
        until(engine, lambda prompt=prompt: router.tokens("STORAGE", prompt) == len(PROMPT) - 1)
    until(engine, lambda: router.blocks("STORAGE") == len(PROMPT) // BLOCK)
    assert not router.tokens("STORAGE", PROMPT)
