"""A prefiller and a decoder, each with a pool of its own, that share only their last tier."""

import contextlib
import errno
import json
import logging
import random
import tempfile
import time
from collections import Counter

import pytest
import torch

from tests.scheduler.engine import MAX_LENGTH, Engine, eventually
from tests.scheduler.models import MODELS
from tests.scheduler.script import prompt_of
from tests.scheduler.test_random_workloads import work
from tests.scheduler.wrappers import ASCEND
from ucm._core import Blocks, Layout
from ucm._prefix.scheduler import hand_off
from ucm._settings.store import native_settings
from ucm._transfer.pages import Pages
from ucm._transfer.path import Share
from ucm._transfer.torch_path import TorchPath
from ucm.integration.vllm._engine import kv_config
from ucm.integration.vllm._identity.namespaces import Identity

PROMPT = prompt_of("hand-off", 75)
KINDS = pytest.mark.parametrize("model", ["full", "window hybrid", "state hybrid"])
# As vllm-router sends them.
REMOTE_DECODE = {"do_remote_decode": True, "do_remote_prefill": False, "remote_block_ids": None}
NEVER = 10**9


@pytest.fixture
def host(workspace, monkeypatch):
    """Starts engines that run side by side. By default none gives up a wait."""
    monkeypatch.setattr(hand_off, "_MAX_PAUSE", hand_off._MIN_PAUSE)
    engines = []

    def start_engine(*arguments, timeout_ms=600_000, settings=None, store=None, **options):
        settings = {"hand_off_timeout_ms": timeout_ms, **(settings or {})}
        store = {"unique_id": f"host {len(engines)}", **(store or {})}
        engines.append(Engine(workspace, *arguments, settings=settings, store=store, **options))
        return engines[-1]

    yield start_engine
    for engine in engines:
        engine.stop()


def send(engine, prompt, params, max_tokens=1, **sampling):
    extra = None if params is None else {"kv_transfer_params": params}
    return engine.add(prompt, max_tokens, extra_args=extra, **sampling)


def answer(engine, name):
    eventually(lambda: engine.step() or name not in engine.live)
    return json.loads(json.dumps(engine.transfer_params[name]))


def prefill(engine, prompt, params=REMOTE_DECODE):
    """The answer's params. Its saves may still be under way."""
    return answer(engine, send(engine, prompt, params))


def decode(decoder, prompt, params, beside=None, **sampling):
    """The tokens that it did not compute, while another engine runs."""
    name = send(decoder, prompt, params, max_tokens=3, **sampling)
    eventually(lambda: (beside and beside.step()) or decoder.step() or name not in decoder.live)
    return decoder.first_computed[name]


def full_hit(engine, prompt):
    geometry = engine.ucm._geometry
    return geometry.matched(geometry.reusable(len(prompt)), len(prompt))


def empty_the_last_tier(engine, workspace):
    engine.drain()
    engine.workers[0].connector._worker.path.store.flush().wait()
    for record in workspace.records():
        record.unlink()


@pytest.mark.parametrize("model", MODELS)
def test_the_decoder_waits_for_a_full_hit_wherever_the_prefiller_got_its_blocks(
    host, workspace, model
):
    partial_hits = {"prefix_match_unit": 2} if "state hybrid" in model else {}
    prefiller, decoder = host(model, max_num_batched_tokens=24, **partial_hits), host(model)
    prefiller.delays = (10, 20)
    for length in (75, 64, 49):
        for source in ("computed", "vLLM", "vLLM's shorter", "Cache"):
            prompt = prompt_of(f"{length}{source}", length)
            if source != "computed":
                prefiller.run(prompt[:-5] if "shorter" in source else prompt)
                empty_the_last_tier(prefiller, workspace)
            if source == "Cache":
                assert prefiller.core.reset_prefix_cache()
            prefiller.drops_ordinary_saves = True
            params = prefill(prefiller, prompt)
            assert decode(decoder, prompt, params, prefiller) == full_hit(decoder, prompt), source
            prefiller.drops_ordinary_saves = False
    prefiller.drain()
    prefiller.assert_no_pins()
    decoder.drain()


def test_without_the_params_the_decoder_loses_the_race(host):
    prefiller, decoder = host(), host()
    prefiller.delays = (NEVER, NEVER)
    assert prefill(prefiller, PROMPT, None) is None
    assert decode(decoder, PROMPT, None) == 0


@KINDS
def test_what_the_prefiller_has_on_a_local_disk_is_handed_off(host, workspace, model):
    local = {"storage_backends": str(workspace.root / "local")}
    earlier = host(model, pipeline="Posix", store=local)
    earlier.run(PROMPT)
    both = {**local, "nfs_storage_backends": str(workspace.disk)}
    prefiller, decoder = host(model, pipeline="Posix|NFS", store=both), host(model, pipeline="NFS")
    assert decode(decoder, PROMPT, prefill(prefiller, PROMPT), prefiller) == 72
    assert prefiller.first_computed["0"] >= 48


SETUPS = {
    "two ranks to one": ({"tensor_parallel_size": 2, "async_scheduling": True}, {}),
    "pipelines": ({"pipeline_parallel_size": 2}, {"pipeline_parallel_size": 2}),
    "drafters": ({"drafter": 2}, {"drafter": 2}),
    "by layer": ({"settings": {"use_layerwise": True}},) * 2,
    "torch path": ({"settings": {"transfer_path": "torch"}},) * 2,
    "Ascend's wrapper": (ASCEND, ASCEND),
}


@pytest.mark.parametrize(
    ("model", "setup"),
    [
        *(("full", setup) for setup in SETUPS),
        ("window hybrid", "two ranks to one"),
        ("window hybrid", "drafters"),
        ("state hybrid", "drafters"),
    ],
)
def test_a_burst_larger_than_the_prefillers_pool_is_handed_off_in_full(
    host, monkeypatch, model, setup
):
    """Saves are slow, so that the cap would drop most, and requests preempt each other."""
    monkeypatch.setattr(kv_config, "_BACKENDS_BY_HEAD", {"type"})  # scripted layers have none
    of_prefiller, of_decoder = SETUPS[setup]
    prefiller = host(model, blocks=10, max_num_batched_tokens=16, **of_prefiller)
    decoder, chance = host(model, **of_decoder), random.Random(setup)
    prefiller.delays = (5, 40)
    stems = [prompt_of(seed, MAX_LENGTH - 40) for seed in range(5)]
    prompts = [chance.choice(stems)[: chance.randint(20, 120)] for _ in range(12)]
    names = [send(prefiller, prompt, REMOTE_DECODE) for prompt in prompts]
    prefiller.drain()
    for name, prompt in zip(names, prompts, strict=True):
        params = prefiller.transfer_params[name]
        hit = full_hit(decoder, prompt)
        if (model, setup) == ("state hybrid", "drafters"):  # vLLM may keep the last state but one
            assert params["ucm_hand_off"]["tokens"] in (hit, hit - 4)
            hit = params["ucm_hand_off"]["tokens"]
        assert decode(decoder, prompt, params) >= hit


def test_the_hand_off_starts_while_the_prompt_is_computed(host, workspace):
    prefiller = host(max_num_batched_tokens=16)
    send(prefiller, PROMPT, REMOTE_DECODE)
    prefiller.step_until(workspace.records)
    assert prefiller.live
    assert prefiller.counts["blocks handed off"] == 4


def test_of_a_window_only_what_the_decoder_needs_is_handed_off(host):
    prefiller = host("window")
    prefill(prefiller, PROMPT)
    prefiller.drain()
    assert (prefiller.counts["blocks handed off"], prefiller.counts["saved blocks"]) == (4, 18)


def test_a_wait_holds_up_no_other_request_and_can_be_aborted(host):
    prefiller, decoder = host(), host()
    prefiller.delays = (NEVER, NEVER)
    waiting = send(decoder, PROMPT, prefill(prefiller, PROMPT))
    answer(decoder, decoder.add(prompt_of("other", 30), max_tokens=20))
    assert decoder.stage(waiting) == "WAITING"
    decoder.abort(waiting)
    decoder.drain()


def test_at_its_deadline_the_decoder_loads_what_came_and_computes_the_rest(host, ucm_log):
    prefiller, decoder = host(max_num_batched_tokens=32), host(timeout_ms=20)
    name = send(prefiller, PROMPT, REMOTE_DECODE)
    prefiller.step_until(lambda: prefiller.counts["saved blocks"])
    prefiller.delays = (NEVER, NEVER)
    assert decode(decoder, PROMPT, answer(prefiller, name)) == 32
    assert "32 of 72 tokens came" in ucm_log.text
    assert "raise hand_off_timeout_ms" in ucm_log.text


def test_the_deadline_counts_from_the_last_progress(host, monkeypatch):
    prefiller, decoder = host(max_num_batched_tokens=16), host(timeout_ms=100_000)
    prefiller.delays = (NEVER, NEVER)
    name = send(decoder, PROMPT, prefill(prefiller, PROMPT))
    now, skipped = time.monotonic, 0
    monkeypatch.setattr(time, "monotonic", lambda: now() + skipped)

    def look_up_again():
        request = decoder.step() or decoder.ucm._side.scheduler._requests[name]
        hit = request.hit
        eventually(lambda: decoder.step() or request.hit is not hit)

    for save in list(prefiller.workers[0].connector._worker._saves.values()):
        look_up_again()
        look_up_again()  # this one started after the latest save
        skipped += 50
        save.transfer.wait()
    answer(decoder, name)
    assert decoder.first_computed[name] == 72


def test_a_hand_off_is_loaded_even_where_computing_would_be_faster(host):
    prefiller, decoder = host(), host(settings={"recompute_if_faster": True})
    for seed in range(3):
        decoder.run(prompt_of(seed, 64))
    decoder.slow_down_the_disk()
    declined = prompt_of("declined", 75)
    prefill(prefiller, declined)
    prefiller.drain()
    assert decoder.run(declined) == 0
    assert decode(decoder, PROMPT, prefill(prefiller, PROMPT), prefiller) == 72


@pytest.mark.parametrize(
    ("of_prefiller", "advice"),
    [
        ({"settings": {"weights_id": "other"}}, "the same model"),
        ({"settings": {"chunk_tokens": 8}}, "chunk_tokens"),
        ({"pipeline_parallel_size": 2}, "parallel sizes"),
        ({"tensor_parallel_size": 2}, "parallel sizes"),  # scripted pages do not split by head
        ({"pipeline": "Cache"}, "need a tier below Cache"),
    ],
)
def test_the_decoder_does_not_wait_for_what_it_could_never_load(
    host, ucm_log, of_prefiller, advice
):
    prefiller = host(**of_prefiller)
    prefiller.delays = (NEVER, NEVER)
    assert decode(host(), PROMPT, prefill(prefiller, PROMPT)) == 0
    assert advice in ucm_log.text


def test_nor_for_a_request_that_loads_nothing(host, ucm_log):
    prefiller, decoder = host(), host()
    prefiller.delays = (NEVER, NEVER)
    assert decode(decoder, PROMPT[:3], prefill(prefiller, PROMPT[:3])) == 0
    params = prefill(prefiller, PROMPT)
    assert decode(decoder, PROMPT, params, skip_reading_prefix_cache=True) == 0
    assert not [each for each in ucm_log.records if each.levelno >= logging.WARNING]


def test_junk_params_cost_a_deadline_at_most(host):
    prefiller, decoder = host(), host(timeout_ms=5)
    prefiller.delays = (NEVER, NEVER)
    promise = prefill(prefiller, PROMPT)["ucm_hand_off"]
    junk = [None, True, -1, 3, 2**31 - 1, 2**63, 1e400, float("nan"), "", "\ud800\n", [], {}]
    cases = [
        *({key: value} for key in ("ucm_hand_off", "do_remote_decode") for value in junk),
        *({"ucm_hand_off": {**promise, key: value}} for key in promise for value in junk),
    ]
    for seed, params in enumerate(cases):
        assert decode(decoder, prompt_of(seed, 20), params) == 0
    decoder.drain()


def test_each_prompt_of_a_request_is_awaited_though_only_the_first_is_announced(host):
    prefiller, decoder = host(), host()
    prefiller.delays = (30, 30)
    params = prefill(prefiller, prompt_of("first", 2))
    prefill(prefiller, PROMPT)
    assert decode(decoder, PROMPT, params, prefiller) == 72


def test_roles_stand_in_for_the_params(host):
    prefiller, decoder = host(role="kv_producer"), host(role="kv_consumer")
    prefiller.delays = (30, 30)
    assert prefill(prefiller, PROMPT, None) is None
    assert decode(decoder, PROMPT, None, prefiller) == 72
    assert prefiller.counts["blocks handed off"] == 18


def test_a_consumer_without_a_producer_stops_waiting(host, ucm_log, monkeypatch):
    monkeypatch.setattr(hand_off, "_BACKOFF_DEADLINES", NEVER)
    decoder = host(role="kv_consumer", timeout_ms=5)
    assert [decode(decoder, prompt_of(seed, 20), None) for seed in range(3)] == [0, 0, 0]
    assert ucm_log.text.count("for a hand-off") == 1


@pytest.mark.parametrize("options", [{}, ASCEND], ids=["plain", "Ascend's wrapper"])
def test_after_a_failure_no_ticket_is_given_until_a_retry_succeeds(host, ucm_log, options):
    prefiller = host(**options)
    prefiller.save_failures = 1
    prefill(prefiller, PROMPT)
    prefiller.drain()
    assert "did not reach Posix" in ucm_log.text
    prefiller.save_failures, prefiller.counts = 0, Counter()
    assert not prefill(prefiller, prompt_of(0, 20))["ucm_hand_off"]
    prefiller.drain()
    assert (prefiller.counts["blocks handed off"], prefiller.counts["saved blocks"]) == (0, 5)
    prefiller.ucm._side.scheduler.hand_offs._send_backoff._next = 1e-9
    for seed in (1, 2):
        assert prefill(prefiller, prompt_of(seed, 20))["ucm_hand_off"]
        prefiller.drain()


def test_an_engine_that_cannot_hold_blocks_waits_no_longer_than_a_decoder(host, ucm_log):
    prefiller = host(timeout_ms=5, **ASCEND)
    prefiller.delays = (NEVER, NEVER)
    prefill(prefiller, PROMPT[:20])
    assert "did not reach Posix (Operation canceled)" in ucm_log.text


@KINDS
def test_an_abort_or_a_new_namespace_at_any_step_of_a_hand_off_frees_its_blocks(host, model):
    prefiller = host(model, max_num_batched_tokens=32, async_scheduling=True)
    prefiller.delays = (1, 4)
    for steps in range(8):
        prompt = prompt_of(steps, 75)
        prefiller.run(prompt)
        name = send(prefiller, prompt, REMOTE_DECODE, max_tokens=20)
        for _ in range(steps // 2):
            prefiller.step()
        if steps % 2:
            prefiller.abort(name)
        else:
            prefiller.ucm._side.tracker._on_change(Identity(bytes([steps]) * 16))
        prefiller.drain()
    assert prefiller.counts["blocks handed off"]


@pytest.mark.parametrize("model", ["full", "two block sizes", "state hybrid"])
def test_the_invariants_hold_when_every_request_hands_off(model, monkeypatch):
    monkeypatch.setattr(hand_off, "_BACKOFF_DEADLINES", 0)
    counts = work(model, 0, role="kv_producer", async_scheduling=True)
    assert counts["blocks handed off"]
    assert counts["loads"]


def turn_into_file(folder):
    """An open store's first scan may write there, or make it again, at any moment."""
    while not folder.is_file():
        folder.rename(tempfile.mkdtemp(dir=folder.parent))
        with contextlib.suppress(IsADirectoryError):
            folder.touch()


@pytest.fixture
def torch_path_with_no_disk(workspace):
    """Gives a function that dumps a block, on a path whose directory has turned into a file."""
    pages = Pages({"layer": torch.ones(4, 64)}, 4)
    share, paths = Share(pages, Layout(pages.shards)), []

    def open_path(timeout_ms):
        config = workspace.store_config(cache_buffer_capacity_gb="8MiB", timeout_ms=timeout_ms)
        paths.append(TorchPath([share], native_settings(config)))
        turn_into_file(workspace.disk)
        return lambda seed, hand_off: paths[0].dump(
            share, Blocks(bytes([seed]) * 16, hand_off=hand_off), [0]
        )

    yield open_path
    paths[0].close()


def test_on_the_torch_path_a_hand_off_holds_up_no_save(torch_path_with_no_disk, workspace):
    dump = torch_path_with_no_disk(timeout_ms=60_000)
    hand_off = dump(1, hand_off=True)
    assert dump(2, hand_off=False).results().tolist() == [0]
    assert not hand_off.wait(0)
    workspace.disk.unlink()
    assert hand_off.results().tolist() == [1]


def test_on_the_torch_path_queued_hand_offs_share_one_deadline(torch_path_with_no_disk):
    dump = torch_path_with_no_disk(timeout_ms=500)
    outcomes = [each.results()[0] for each in [dump(seed, hand_off=True) for seed in range(20)]]
    assert outcomes[0] == -errno.ETIMEDOUT
    assert outcomes[-1] == -errno.ECANCELED


def test_a_request_that_opts_out_at_the_prefiller_stores_nothing_at_the_decoder(host):
    prefiller, decoder = host(), host()
    params = prefill(prefiller, PROMPT, {**REMOTE_DECODE, "ucm_save": "false"})
    assert decode(decoder, PROMPT, params) == 0
    decoder.drain()
    assert not (prefiller.counts + decoder.counts)["saved blocks"]


@pytest.mark.parametrize("params", [{"blend": False}, {"a client's own key": 1}], ids=str)
def test_a_consumer_waits_whatever_else_its_params_say(host, params):
    prefiller, decoder = host(role="kv_producer"), host(role="kv_consumer")
    prefiller.delays = (30, 30)
    prefill(prefiller, PROMPT, None)
    assert decode(decoder, PROMPT, params, prefiller) == 72
