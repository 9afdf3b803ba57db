"""A user's own sparse method, and what is refused at start."""

from dataclasses import replace

import pytest
import torch
from vllm.config import CUDAGraphMode, ModelConfig, ParallelConfig
from vllm.v1.core.sched.scheduler import Scheduler

from tests.scheduler import sparse_worker
from tests.scheduler.script import prompt_of
from tests.scheduler.sparse_engine import LAYER, SparseEngine
from tests.scheduler.sparse_worker import BLOCK
from tests.scheduler.wrappers import ASCEND
from ucm._errors import StoreError
from ucm.integration.vllm.ucm_connector import UCMConnector
from ucm.sparse import state
from ucm.sparse.base import UcmSparseBase, UcmSparseMetadata, UcmSparseRole
from ucm.sparse.factory import UcmSparseFactory

PROMPT = prompt_of(0, 10 * BLOCK + 3)
HOOKS = [name for name, hook in vars(UcmSparseBase).items() if callable(hook) and name[0] != "_"]
calls = []


@pytest.fixture
def engine_class():
    calls.clear()
    return SparseEngine


class Plain(UcmSparseBase):
    def request_begin(self, request_id, prompt_token_ids):
        """It keeps nothing."""


class Recorder(Plain):
    def __getattribute__(self, name):
        hook = super().__getattribute__(name)
        if name not in HOOKS or name == "exact_tokens":
            return hook

        def record(*arguments):
            calls.append((self.role.name[0], name, arguments))
            return hook(*arguments)

        record.__wrapped__ = hook
        return record

    def estimate_num_slots_sparsed(self, request):
        return 7

    def build_sparse_meta(self, scheduler_output):
        return UcmSparseMetadata()

    def take_report(self):
        return self.options["news"]


class UpstreamRecorder(Recorder):
    def build_sparse_meta(self, scheduler_output, requests, input_batch, attn_metadata):
        """Upstream's form."""


def take_calls():
    taken, calls[:] = [f"{role} {name}" for role, name, _ in calls], []
    return taken


@pytest.mark.parametrize("in_worker", [False, True], ids=["module:Class", "registered, upstream's"])
@pytest.mark.usefixtures("prompt_lookups")
def test_a_methods_hooks_are_called_in_order(start, in_worker, monkeypatch):
    monkeypatch.setattr(UcmSparseFactory, "_methods", dict(UcmSparseFactory._methods))
    UcmSparseFactory.register_sparse_method("Mine", __name__, "UpstreamRecorder")
    engine = start({"Mine" if in_worker else f"{__name__}:Recorder": {"news": 5}}, [LAYER] * 2)
    assert take_calls() == ["W register_kv_caches", "W bind_store", "S bind_kv_cache_manager"]
    assert state.has_ucm_sparse()
    assert state.get_ucm_sparse().role is UcmSparseRole.WORKER

    name = engine.add(PROMPT)
    engine.step()
    given = {hook: arguments for _, hook, arguments in calls}
    assert given["request_begin"] == (name, PROMPT)
    assert given["update_state_after_alloc"][1] == 11
    assert given["allocate_slots"][::2] == (engine.scheduler.kv_cache_manager, 7)
    assert given["execute_begin"][0].num_scheduled_tokens == {name: len(PROMPT)}
    assert given["build_sparse_meta"][1:3] == (("requests", "batch") if in_worker else ())
    assert given["update_from_workers"] == ([5],)
    planning = [] if in_worker else ["S build_sparse_meta"]
    binding = [] if in_worker else ["W bind_sparse_metadata"]
    ending = ["W clear_sparse_metadata", "W take_failed_requests", "W take_report"]
    assert take_calls() == [
        "S request_begin",
        "S update_state_after_alloc",
        "S estimate_num_slots_sparsed",
        "S allocate_slots",
        *planning,
        "W update_states",
        *(binding or ["W build_sparse_meta"]),
        "W execute_begin",
        *["W attention_begin", "W attention_finished"] * 2,
        "W execute_finished",
        *ending,
        "S request_finished_in_scheduler",
        "S update_from_workers",
    ]

    engine.step()
    finishing = ["W update_states", "W request_finished_in_worker"]
    assert take_calls() == [*planning, *finishing, *binding, *ending, "S update_from_workers"]
    engine.core.sleep()
    assert "W before_sleep" in take_calls()
    start("Sketch")
    assert sorted(take_calls()) == ["S shutdown", "W shutdown"]


def test_a_warm_up_calls_no_hook(start):
    layer = start({f"{__name__}:Recorder": {}}).workers[0].layers["model.layers.0.attn"]
    layer.impl._read, query = lambda _: None, torch.ones(1)
    calls.clear()
    for metadata in (None, "of a dummy run"):
        assert layer.impl.forward(layer, *[query] * 4, metadata, output=torch.zeros(1)) == query
    assert not calls


class OwnOutput(Plain):
    def attention_begin(self, query, key, value, layer_name, forward_context, output):
        return torch.full_like(query, 3), key, value, torch.empty_like(output)


def test_a_method_may_replace_the_query_and_the_output(start):
    engine = start(f"{__name__}:OwnOutput")
    engine.run(PROMPT)
    assert (engine.workers[0].output == 3).all()


def test_nothing_is_cached_for_a_method_that_does_not_say_what_is_exact(start):
    engine = start(f"{__name__}:Plain")
    for _ in range(2):
        name = engine.add(PROMPT, 2)
        engine.drain()
        assert engine.first_computed[name] == 0
    assert not engine.counts["saved blocks"]


def test_the_example_reads_its_sink_and_its_recent_blocks(start, monkeypatch, request):
    monkeypatch.syspath_prepend(request.config.rootpath / "examples")
    engine = start({"sink_and_recent:SinkAndRecent": {"recent_blocks": 2}})
    engine.run(PROMPT, 3)
    assert engine.attended["0", len(PROMPT) + 1, "model.layers.3.attn"] == [0, 9, 10]
    assert engine.run(PROMPT) == 3 * BLOCK


@pytest.mark.parametrize("setup", [{}, {"async_scheduling": True}, {"pipeline_parallel_size": 2}])
def test_the_output_of_a_request_that_a_method_fails_is_dropped(start, setup):
    engine = start(f"{__name__}:Plain", **setup)
    name, other = engine.add(PROMPT, 12), engine.add(PROMPT[:20], 12)
    engine.step_until(lambda: len(engine.answers[name]) == 3)
    requests, worker = dict(engine.scheduler.requests), engine.workers[0]
    failures = iter([[name, "unknown"]])
    worker.method.take_failed_requests = lambda: next(failures, ())
    worker._requests[name].is_spoilt = True
    engine.drain()
    assert (requests[name].num_preemptions, requests[other].num_preemptions) == (1, 0)


def test_a_layer_that_runs_without_its_hooks_stops_the_engine(start):
    engine = start("Sketch")
    engine.unhooked = {"model.layers.2.attn"}
    with pytest.raises(StoreError, match=r"model\.layers\.2\.attn without sparse attention's"):
        engine.run(PROMPT)


class WithModelHooks(Plain):
    def ffn_begin(self, hidden, residual):
        """Upstream's."""


class OtherScheduler(Scheduler):
    def update_from_output(self, *outputs):
        return super().update_from_output(*outputs)


def impl(name="FlashAttentionImpl", **fields):
    return {"impl": type(name, (sparse_worker.FlashAttentionImpl,), fields)}


def write_unevenly(self, layer, key, value, kv_cache, slots):
    key[0] = key[0].flip(-1)
    sparse_worker.FlashAttentionImpl.do_kv_cache_update(self, layer, key, value, kv_cache, slots)


def each_tensor(change):
    return {"registered": lambda tensors: {name: change(each) for name, each in tensors.items()}}


def offloading(**options):
    return {"method": {"Sketch": {"offload": True}}, **options}


def heads_of(size):
    layer = replace(LAYER, page={"head_size": size, "head_size_v": size})
    return {"model": [layer] * 2, "hf_overrides": {"head_dim": size}}


def blocks_of(tokens):
    return {"model": [replace(LAYER, block=tokens)] * 2, "block_size": tokens}


REFUSALS = {
    "sliding windows, recurrent states": {"model": [replace(LAYER, kind="window", span=32), LAYER]},
    "speculative decoding": {"drafter": 2, "drafter_has_kv": False},
    "--kv-cache-dtype fp8": {"kv_cache_dtype": "fp8"},
    "FlashInferImpl": impl("FlashInferImpl"),
    "support sliding windows": impl(sliding_window=(31, 0)),
    "sliding windows:": impl("TritonAttentionImpl", chunk_lookback=1),
    "ALiBi": impl(alibi_slopes=[1]),
    "another's KV": impl(kv_sharing_target_layer_name="model.layers.0.attn"),
    "layers that differ": impl(scale=property(id)),
    "packs KV": impl(do_kv_cache_update=write_unevenly),
    "kernel splits": each_tensor(lambda tensor: tensor.view(-1, 2, BLOCK // 2, 32)),
    "a KV cache of torch.bfloat16": each_tensor(lambda tensor: tensor.view(torch.bfloat16)),
    "this model has 24": heads_of(24),
    "--block-size 32": blocks_of(8),
    "token_merge is 3": {"method": {"KVStarMultiStep": {"blk_repre_inner_token_merge": 3}}},
    "start store_pipeline with Cache": offloading(pipeline="Posix"),
    "vLLM's own scheduler": {"scheduler_cls": OtherScheduler},
    "outside any wrapper": ASCEND,
    "nearest known one is 'Sketch'": {"method": "Skech"},
    "cannot import the sparse method": {"method": "no_such_module:Method"},
    "subclass of UcmSparseBase": {"method": "json:loads"},
    "has ffn_begin": {"method": f"{__name__}:WithModelHooks"},
}


@pytest.mark.parametrize("cause", REFUSALS)
def test_what_is_not_supported_is_refused_by_name(start, cause, ucm_log):
    with pytest.raises(ValueError, match=f"(?i){cause}"):
        start(**{"method": "Sketch", **REFUSALS[cause]})
    assert ucm_log.text.count("UCM cannot start") == 1


def test_settings_that_only_a_gpu_or_another_model_has_are_refused_by_name(start, monkeypatch):
    engine = start("Sketch")
    config = engine.core.vllm_config
    compilation = config.compilation_config

    def connect():
        UCMConnector(config, engine.ucm.role, engine.scheduler.kv_cache_config)

    for owner, name, value, cause in [
        (ModelConfig, "use_mla", True, "MLA"),
        (config.model_config, "is_mm_prefix_lm", True, "images attend"),
        (ParallelConfig, "use_ubatching", True, "--enable-dbo"),
        (config.parallel_config, "decode_context_parallel_size", 2, "context parallelism"),
        (config.cache_config, "prefix_match_unit", 8, "--prefix-match-unit"),
        (compilation, "cudagraph_mode", CUDAGraphMode.FULL_AND_PIECEWISE, "full CUDA graphs"),
        (compilation, "cudagraph_mode", CUDAGraphMode.PIECEWISE, "not split at attention"),
    ]:
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, value)
            with pytest.raises(ValueError, match=cause):
                connect()
    compilation.cudagraph_mode = CUDAGraphMode.PIECEWISE
    compilation.splitting_ops = compilation._attention_ops
    connect()


def test_only_a_sparse_method_asks_for_piecewise_graphs(tmp_path):
    asks = UCMConnector.requires_piecewise_for_cudagraph
    (tmp_path / "ucm.yaml").write_text("ucm_sparse_config:\n  ESA:\n")
    assert asks({"ucm_sparse_config": {"Sketch": {}}})
    assert asks({"UCM_CONFIG_FILE": str(tmp_path / "ucm.yaml")})
    assert not asks({"use_layerwise": True})


def test_a_name_is_not_registered_twice():
    with pytest.raises(ValueError, match="ESA is registered already"):
        UcmSparseFactory.register_sparse_method("ESA", __name__, "Plain")
