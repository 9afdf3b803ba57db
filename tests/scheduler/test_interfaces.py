"""UCM knows each hook and cache manager of this vLLM, and refuses a vLLM that it does not know."""

import importlib
import re
import subprocess
import sys
from abc import abstractmethod
from pathlib import Path

import pytest
import vllm
from vllm.distributed.kv_transfer.kv_connector.v1 import base
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.sched import output
from vllm.v1.request import Request

from tests.scheduler.script import prompt_of
from ucm import _vllm_versions
from ucm.integration.vllm._engine import kv_config
from ucm.integration.vllm.ucm_connector import UCMConnector, UCMDirectConnector

PROMPT = prompt_of("interfaces", 75)
NO_RANGES = "supports_load_range is false"
NOTHING_REGISTERED = "no device or peer knows of the pages between transfers"
LEFT_AT_DEFAULT = {
    "bind_gpu_block_pool": "the cache manager has the pool",
    "bind_kv_cache_manager": "it keeps the manager for us",
    "checkpoint_prepare": "supports_checkpoint is false",
    "checkpoint_restore": "supports_checkpoint is false",
    "clear_connector_metadata": "nothing else holds it",
    "get_finished_count": "every rank reports",
    "get_kv_connector_kv_cache_events": "the scheduler's side sends the events",
    "get_loadable_window_group_ids": NO_RANGES,
    "get_loaded_kv_cache_group_ids": "a load fills the groups that vLLM's own cache keeps",
    "get_loaded_kv_cache_group_ids_for_prefix": "the same groups, wherever it ends",
    "get_mem_pool_context": "any allocation will do",
    "handle_preemptions": "saves hold their blocks",
    "has_connector_metadata": "it only reads the base's field",
    "kv_cache_access": "copies run in the worker's process",
    "load_range_alignment": NO_RANGES,
    "on_kv_cache_ready": "the pages have their final size when they are registered",
    "register_finished_partial_tail": "parts of blocks are not stored",
    "reset_capture_state": "no hook runs while graphs are captured",
    "restore_kv_caches": NOTHING_REGISTERED,
    "role": "it only reads the base's field",
    "set_host_xfer_buffer_ops": "UCM has copy paths of its own",
    "supports_checkpoint": "a restored process would hold a dead member's place in the pool",
    "supports_divergent_local_hybrid_hits": "a load starts where every group's own hit ends",
    "supports_lookahead_block_hashes": "ids cover the lookahead too",
    "update_state_after_alloc_for_range": NO_RANGES,
}


def test_each_hook_is_answered_or_left_at_its_default_for_a_reason():
    hooks = {name for name in vars(base.KVConnectorBase_V1) if not name.startswith("_")}
    assert hooks - vars(UCMDirectConnector).keys() - LEFT_AT_DEFAULT.keys() == set()
    assert vars(UCMDirectConnector).keys().isdisjoint(LEFT_AT_DEFAULT)


def cache_managers():
    """From vLLM's source, since a model may bring its own. Private ones are only bases."""
    pattern = re.compile(r"^class (\w+)\(([^)]*Manager\b[^)]*)\)", re.M)
    files = Path(vllm.__file__).parent.rglob("*.py")
    classes = [found for file in files for found in pattern.findall(file.read_text())]
    names = {"SingleTypeKVCacheManager"}
    while more := {name for name, bases in classes if names & {*re.findall(r"\w+", bases)}} - names:
        names |= more
    return {name for name in names if not name.startswith(("_", "SingleType"))}


def test_each_cache_manager_is_served_or_refused_with_a_reason():
    found = cache_managers()
    assert {"FullAttentionManager", "RSWAManager"} <= found
    # These have specs that UCM knows under the names of later versions.
    found -= {"KpoolTailManager", "HiSparseResidentManager"}
    assert found - kv_config.SERVED.keys() - kv_config.REFUSED.keys() == set()


def test_pages_are_canonical_unless_a_sparse_method_writes_them(start):
    transfer = start().core.vllm_config.kv_transfer_config
    assert UCMConnector.only_restores_canonical_kv(transfer)
    transfer.kv_connector_extra_config = {"ucm_sparse_config": {"Blend": {"separator": "#"}}}
    assert not UCMConnector.only_restores_canonical_kv(transfer)


def test_no_transfer_outlives_the_pages_that_vllm_unmaps(start):
    engine = start()
    engine.delays = (10**6, 10**6)
    name = engine.add(PROMPT)
    engine.step_until(lambda: name not in engine.live)
    assert not engine.counts["saved blocks"]
    engine.workers[0].connector.unregister_kv_caches()
    assert engine.counts["saved blocks"] == 18


@pytest.mark.skipif(
    not hasattr(base.KVConnectorBase_V1, "get_external_cache_hit_sources"), reason="from 0.32 on"
)
def test_vllm_is_told_which_tier_a_hit_lay_in(start, monkeypatch):
    told, sources = [], UCMDirectConnector.get_external_cache_hit_sources

    def watched(*arguments):
        told.append({source.value: tokens for source, tokens in sources(*arguments).items()})
        return sources(*arguments)

    monkeypatch.setattr(UCMDirectConnector, "get_external_cache_hit_sources", watched)
    start().run(PROMPT)
    engine = start()
    assert [engine.run(PROMPT[:33]), engine.run(PROMPT), engine.run(PROMPT)] == [32, 72, 72]
    assert told == [{"disk": 32}, {"host": 32, "disk": 40}, {"host": 72}]


def renamed_in_constructor(kind, name):
    def change(patch):
        code = kind.__init__.__code__
        names = tuple(f"{each}_now" if each == name else each for each in code.co_names)
        patch.setattr(kind.__init__, "__code__", code.replace(co_names=names))

    return change


def with_another_argument(patch):
    def hook(self, request, num_computed_tokens, budget): ...

    patch.setattr(base.KVConnectorBase_V1, "get_num_new_matched_tokens", hook)


def with_a_new_hook(patch):
    patch.setattr(base.KVConnectorBase_V1, "plan", abstractmethod(lambda _: None), raising=False)
    required = {*base.KVConnectorBase_V1.__abstractmethods__, "plan"}
    patch.setattr(base.KVConnectorBase_V1, "__abstractmethods__", required)


CHANGES = {
    "a class is gone": lambda patch: patch.delattr(base, "KVConnectorTransferResults"),
    "a module is gone": lambda patch: patch.setitem(sys.modules, output.__name__, None),
    "a method is gone": lambda patch: patch.delattr(BlockPool, "touch"),
    "a request's field is renamed": renamed_in_constructor(Request, "num_in_flight_tokens"),
    "a hook takes more": with_another_argument,
    "a new hook is required": with_a_new_hook,
    "it is too old": lambda patch: patch.setattr(vllm, "__version__", "0.30.2"),
}


def assert_one_line_names_the_versions(log):
    (line,) = [message for message in log.messages if "UCM cannot start:" in message]
    assert _vllm_versions.RANGE in line


@pytest.mark.parametrize("change", CHANGES)
def test_a_vllm_that_is_not_recognised_is_refused_on_import(start, change, monkeypatch, ucm_log):
    for module in ("ucm_connector", "_connector.connector"):
        package, _, name = f"ucm.integration.vllm.{module}".rpartition(".")
        monkeypatch.delitem(sys.modules, f"{package}.{name}")
        monkeypatch.delattr(importlib.import_module(package), name)
    CHANGES[change](monkeypatch)
    with pytest.raises(ValueError, match="UCM works with vLLM"):
        start()
    assert_one_line_names_the_versions(ucm_log)


def test_a_config_that_is_not_recognised_is_refused_at_start(start, monkeypatch, ucm_log):
    engine = start()
    config = engine.core.vllm_config
    monkeypatch.delattr(type(config), "num_prefill_lookahead_tokens")
    with pytest.raises(ValueError, match="num_prefill_lookahead_tokens"):
        UCMConnector(config, engine.ucm.role, engine.scheduler.kv_cache_config)
    assert_one_line_names_the_versions(ucm_log)


def test_only_an_untested_vllm_gets_a_warning(start, monkeypatch, ucm_log):
    monkeypatch.setattr(vllm, "__version__", _vllm_versions.TESTED_VERSIONS[-1] + ".1")
    start()
    assert "tested on" not in ucm_log.text
    monkeypatch.setattr(vllm, "__version__", "0.99.0")
    start()
    assert "not on 0.99" in ucm_log.text


def test_the_plain_prefix_cache_imports_no_sparse_method():
    program = """
import sys
import tests.scheduler.conftest
from harness.workspace import temporary_workspace
from tests.scheduler.engine import Engine

with temporary_workspace() as workspace:
    engine = Engine(workspace)
    assert [engine.run(list(range(75))) for _ in range(2)] == [0, 72]
    engine.stop()
print(*sys.modules)
"""
    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    methods = ("ucm.sparse", "ucm.integration.vllm._sparse")
    assert "ucm.integration.vllm._connector.connector" in modules
    assert [each for each in modules if each.startswith(methods)] == []
