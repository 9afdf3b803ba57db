"""The main job, on one store across three lives of a real server.

Blocks hold 32 tokens, so a record has four. The step's budget makes every prefill chunked, and the
pool is small enough for preemption.
"""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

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

FLAGS = [
    *quick_flags(),
    *("--block-size", "32", "--max-num-batched-tokens", "80", "--max-num-seqs", "8"),
    *("--max-model-len", "1024", "--num-gpu-blocks-override", "48"),
    "--enable-prompt-tokens-details",
]
# Each has a length, and the records that it leaves.
PROMPTS = {
    "whole blocks": (320, 3),
    "one short": (319, 4),
    "one over": (321, 3),
    "damaged": (400, 3),
    "partly local": (400, 3),
    "salted": (140, 1),
    "moved": (300, 3),
}
CHAT, REPLY_TOKENS, CHAT_RECORDS = prompt_of("chat", 100), 130, 3


def prompt(name):
    return prompt_of(name, PROMPTS[name][0])


def flags(workspace, **options):
    return [*FLAGS, *ucm_flags(settings_of(workspace, cache_buffer_capacity_gb="256MiB") | options)]


@pytest.fixture(scope="module")
def store(model, cold):
    """A store whose server was killed, and each prompt's files in it, head first."""
    with temporary_workspace() as workspace:
        files = {}
        with serving(model, flags(workspace), workspace) as server:
            for name, (length, records) in PROMPTS.items():
                before = set(workspace.records())
                salt = {"cache_salt": "tenant"} if name == "salted" else {}
                assert_same(complete(server, prompt(name), **salt), cold(prompt(name)))
                assert server.last_lookup() == Lookup(length // 32, 0, 0)
                wait_for_records(workspace, len(before) + records)
                added = set(workspace.records()) - before
                files[name] = sorted(added, key=lambda file: -file.stat().st_mtime_ns)
            count = len(workspace.records()) + CHAT_RECORDS
            complete(server, CHAT, REPLY_TOKENS)
            wait_for_records(workspace, count)
            server.kill()
        assert not list(workspace.pools.iterdir())
        yield workspace, files


@pytest.fixture(scope="class")
def server(model, store):
    with serving(model, flags(store[0]), store[0], forks=True) as server:
        yield server


class TestAfterARestart:
    @pytest.mark.parametrize(
        ("name", "blocks", "cached_tokens"),
        [("whole blocks", 10, 319), ("one short", 9, 288), ("one over", 10, 320)],
    )
    def test_the_disk_and_then_cache_give_the_cold_answer(
        self, server, cold, name, blocks, cached_tokens
    ):
        for tier in ("Posix", "Cache"):
            server.reset_prefix_cache()
            answer = complete(server, prompt(name))
            assert_same(answer, cold(prompt(name)))
            assert answer.cached_tokens == cached_tokens
            assert server.last_lookup() == Lookup(blocks, 0, blocks)
            assert server.last_load() == {tier: blocks}

    def test_the_next_turn_of_a_chat_hits_the_generated_tokens(self, server, cold):
        turn = CHAT + cold(CHAT, max_tokens=REPLY_TOKENS).tokens + prompt_of("question", 40)
        assert_same(complete(server, turn), cold(turn))
        assert server.last_load() == {"Posix": 7}

    def test_a_load_continues_vllms_own_hit_from_inside_a_record(self, server, cold):
        complete(server, prompt("partly local")[:70])
        assert_same(complete(server, prompt("partly local")), cold(prompt("partly local")))
        assert server.last_lookup() == Lookup(12, 2, 10)
        assert server.last_load() == {"Posix": 10}

    def test_only_the_same_salt_hits(self, server):
        for salt, hits in (({}, 0), ({"cache_salt": "other"}, 0), ({"cache_salt": "tenant"}, 4)):
            complete(server, prompt("salted"), **salt)
            assert server.last_lookup() == Lookup(4, 0, hits)

    def test_a_damaged_record_is_computed_and_stored_again(self, server, cold, store):
        record = store[1]["damaged"][1]
        sound = record.read_bytes()
        record.write_bytes(sound[:9000] + bytes(4000) + sound[13000:])
        assert_same(complete(server, prompt("damaged")), cold(prompt("damaged")))
        assert server.last_load() == {"Posix": 4}
        assert "is damaged" in server.log()
        eventually(record.exists)
        server.reset_prefix_cache()
        assert_same(complete(server, prompt("damaged")), cold(prompt("damaged")))
        assert server.last_load() == {"Cache": 12}

    def test_prompt_logprobs_cover_the_whole_prompt(self, server):
        body = {"prompt": prompt("one over"), "max_tokens": 1, "prompt_logprobs": 1}
        (choice,) = server.post("/v1/completions", body)["choices"]
        assert len(choice["prompt_logprobs"]) == 321
        assert server.last_lookup().external == 0

    def test_a_beam_search_that_opts_out_stores_nothing(self, server):
        fresh = prompt_of("beams", 200)
        beams = {"n": 2, "use_beam_search": True, "vllm_xargs": {"ucm_save": 0}}
        server.post("/v1/completions", {"prompt": fresh, "max_tokens": 2, **beams})
        for hits in (0, 6):
            server.reset_prefix_cache()
            complete(server, fresh)
            assert server.last_lookup().external == hits

    def test_requests_that_preempt_each_other_get_the_cold_answers(self, server, cold):
        prompts = [prompt_of(seed, 200) for seed in range(6)]
        expected = [cold(each, max_tokens=150) for each in prompts]
        for _ in range(2):
            lookups = server.log().count("hit external")
            with ThreadPoolExecutor(6) as clients:
                answers = list(clients.map(lambda each: complete(server, each, 150), prompts))
            assert server.log().count("hit external") > lookups + 6  # each resumption looks up
            for answer, cold_answer in zip(answers, expected, strict=True):
                assert_same(answer, cold_answer)
            server.reset_prefix_cache()  # only possible once every held block is back

    def test_a_reset_of_the_connector_keeps_the_cache_of_unchanged_weights(self, server):
        complete(server, prompt("whole blocks"))
        server.reset_prefix_cache()
        assert server.post("/reset_prefix_cache?reset_external=true")["success"]
        complete(server, prompt("whole blocks"))
        assert server.last_lookup().external > 0
        assert "private to this run" not in server.log()


def test_a_copy_of_the_model_hits_through_the_torch_path(model, cold, store, tmp_path):
    copy = shutil.copytree(model, tmp_path / "another name")
    with serving(copy, flags(store[0], transfer_path="torch"), store[0], forks=True) as server:
        assert "by the torch path" in server.log()
        assert_same(complete(server, prompt("moved")), cold(prompt("moved")))
        assert server.last_load() == {"Posix": 9}

        fresh = prompt_of("saved by torch", 200)
        complete(server, fresh)
        server.reset_prefix_cache()
        assert_same(complete(server, fresh), cold(fresh))
        assert server.last_load() == {"Cache": 6}


def test_a_server_with_another_block_size_says_what_it_cannot_hit(model, store):
    arguments = [*flags(store[0]), "--block-size=64"]
    with serving(model, arguments, store[0], forks=True) as server:
        eventually(lambda: "cannot hit" in server.log())
        assert "MiB were stored with block size 32; this server has 64\n" in server.log()
