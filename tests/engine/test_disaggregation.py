"""vllm-router, a prefiller at TP 2 and a decoder at TP 1, which share nothing but a directory.

Blocks hold 32 tokens, so a record has four.
"""

import contextlib
import ipaddress
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import psutil
import pytest

from harness import faults
from harness.router import Router
from harness.server import Lookup, Server, quick_flags, ucm_flags
from harness.workspace import Workspace, temporary_workspace
from tests.engine.support import (
    EAGER,
    FORKING_VLLM,
    assert_same,
    complete,
    eventually,
    prompt_of,
    settings_of,
    wait_for_records,
)

FLAGS = [
    *quick_flags(),
    *("--block-size", "32", "--max-num-batched-tokens", "256", "--max-num-seqs", "8"),
    *("--kv-cache-memory-bytes", str(64 << 20)),
]
TOKENS, BLOCKS = 460, 14  # three records and a short one
SLOW_WRITES = faults.Fault((faults.Call.WRITE,), delay_ms=1000)


@dataclass
class Rig:
    router: Router
    prefiller: Server
    decoder: Server
    workspace: Workspace
    shim: faults.Faults  # under the prefiller alone

    def assert_full_hit(self):
        assert self.decoder.last_lookup() == Lookup(BLOCKS, local=0, external=BLOCKS)
        assert self.decoder.last_load() == {"NFS": BLOCKS}
        assert not self.decoder.loads()[-1].failed


@pytest.fixture(scope="module")
def rig(model):
    def start(name, ranks, path, environment):
        settings = settings_of(
            workspace, store_pipeline="Cache|NFS", cache_buffer_capacity_gb="64MiB", unique_id=name
        ) | {"hand_off_timeout_ms": 8000, "transfer_path": path}
        flags = [*FLAGS, "--tensor-parallel-size", str(ranks), *ucm_flags(settings)]
        log = workspace.root / f"{name}.log"
        environment = {"VLLM_SERVER_DEV_MODE": "1", **EAGER, **environment}
        server = Server(str(model), flags, log, environment, FORKING_VLLM)
        stack.callback(server.kill)
        return server

    with temporary_workspace() as workspace, contextlib.ExitStack() as stack:
        shim = faults.Faults(workspace)
        servers = start("prefiller", 2, "auto", shim.environment), start("decoder", 1, "torch", {})
        for server in servers:
            complete(server.wait_until_serving(), prompt_of("warm-up", 20))
        router = stack.enter_context(Router(*servers, workspace.root / "router.log"))
        yield Rig(router.wait_until_serving(), *servers, workspace, shim)


def test_the_router_listens_on_loopback_alone(rig):
    sockets = psutil.Process(rig.router.pid).net_connections()
    hosts = [each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN]
    assert [ipaddress.ip_address(host).is_loopback for host in hosts] == [True, True]


def test_kv_that_one_tp_size_stored_serves_another(rig, cold):
    prompt, records = prompt_of("ranks", 390), len(rig.workspace.records())
    longer = prompt + prompt_of("more", 256)
    complete(rig.decoder, prompt)
    wait_for_records(rig.workspace, records + 3)
    assert_same(complete(rig.prefiller, longer), cold(longer))
    assert [sum(load.served.values()) for load in rig.prefiller.loads()[-2:]] == [12, 12]
    wait_for_records(rig.workspace, records + 3 + 2 * 2)
    rig.decoder.reset_prefix_cache()
    assert_same(complete(rig.decoder, longer), cold(longer))
    assert rig.decoder.last_load() == {"Cache": 12, "NFS": 8}
    assert len(rig.workspace.records()) == records + 3 + 2 * 2  # nothing was stored twice


def test_an_opt_out_passes_the_router_to_both_engines(rig, cold):
    prompt = prompt_of("private", TOKENS)
    assert_same(complete(rig.router, prompt, vllm_xargs={"ucm_save": False}), cold(prompt))
    for server in (rig.prefiller, rig.decoder):
        server.reset_prefix_cache()
        complete(server, prompt, vllm_xargs={"ucm_save": False})
        assert server.last_lookup() == Lookup(BLOCKS, local=0, external=0)


def test_through_a_slow_store_the_decoder_gets_every_block(rig, cold):
    prompt = prompt_of("slow store", TOKENS)
    with rig.shim.during(SLOW_WRITES):
        answer = complete(rig.router, prompt)
    assert rig.shim.affected(SLOW_WRITES)
    rig.assert_full_hit()
    assert_same(answer, cold(prompt))


def test_a_stream_waits_for_its_blocks_while_the_decoder_serves_others(rig, cold):
    prompt = prompt_of("stream", TOKENS)
    body = {"prompt": prompt, "max_tokens": 4, "temperature": 0, "ignore_eos": True}
    prefilled = rig.prefiller.metric("request_success_total")
    with ThreadPoolExecutor() as threads:
        with rig.shim.during(faults.HUNG_WRITES):
            streamed = threads.submit(rig.router.stream, "/v1/completions", body)
            eventually(lambda: rig.prefiller.metric("request_success_total") > prefilled)
            complete(rig.decoder, prompt_of("other", 20), max_tokens=8)
            assert not streamed.done()
        _, text = streamed.result()
    rig.assert_full_hit()
    assert text.split() == [f"t{token}" for token in cold(prompt).tokens]


def test_a_store_that_hangs_costs_the_decoder_a_recompute(rig, cold):
    prompt = prompt_of("hung store", TOKENS)
    with rig.shim.during(faults.HUNG_WRITES):
        assert_same(complete(rig.router, prompt), cold(prompt))
    assert rig.decoder.last_lookup() == Lookup(BLOCKS, local=0, external=0)
    assert "0 of 448 tokens came" in rig.decoder.log()

    prompt = prompt_of("store is back", TOKENS)
    assert_same(complete(rig.router, prompt), cold(prompt))
    rig.assert_full_hit()
