"""vLLM's engine core over scripted workers, with the checks that always hold."""

import copy
import itertools
import pickle
import random
import time
from collections import Counter, defaultdict, deque
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import vllm.envs
from vllm import SamplingParams
from vllm.config import CUDAGraphMode, KVTransferConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor.abstract import Executor
from vllm.v1.request import Request
from vllm.v1.serial_utils import run_method

from harness.paced_worker import LazyOutput
from tests.scheduler import models
from tests.scheduler.late_path import LatePath
from tests.scheduler.script import Script
from tests.scheduler.worker import ScriptedWorker
from ucm._ids import split_ids
from ucm._prefix.messages import Timing
from ucm._prefix.scheduler.policy import LoadOptions, Policy
from ucm.integration.vllm._identity.chains import RequestChain
from ucm.integration.vllm.ucm_connector import UCMDirectConnector

MAX_LENGTH = 160
CHUNK_TOKENS = 16
_MAX_STEPS = 2_000


class Extras(NamedTuple):
    """What shapes a request's KV beside its tokens."""

    arguments: dict  # of vLLM's Request
    marks: dict  # as for a Script


NO_EXTRAS = Extras({}, {})


def _executor_class(engine):
    class ScriptedExecutor(Executor):
        supports_pp = True
        _unread = ()  # the latest step's outputs

        def _init_executor(self):
            ranks = range(self.parallel_config.world_size)
            engine.workers = [engine.worker(self.vllm_config, rank, engine) for rank in ranks]

        def collective_rpc(self, method, timeout=None, args=(), kwargs=None, non_block=False):
            return [run_method(worker, method, args, kwargs or {}) for worker in engine.workers]

        def execute_model(self, scheduler_output, non_block=False):
            message = pickle.dumps(scheduler_output)
            outputs = [worker.execute_model(pickle.loads(message)) for worker in engine.workers]
            # A wrong token is the larger, and one rank's wrong KV is enough for it.
            sampled = zip(*(output.sampled_token_ids for output in outputs), strict=True)
            outputs[0].sampled_token_ids = list(map(max, sampled))
            if self._unread and not scheduler_output.has_sync_kv_loads:
                for worker, *pair in zip(engine.workers, self._unread, outputs, strict=True):
                    worker.report_early(*pair)
            self._unread, self._output = outputs, LazyOutput(lambda: self._read(outputs))
            return self._output

        def _read(self, outputs):
            self._unread = () if outputs is self._unread else self._unread
            return self.kv_output_aggregator.aggregate(outputs)

        def sample_tokens(self, grammar_output, non_block=False):
            return self._output

        def check_health(self):
            """It cannot fail."""

        @classmethod
        def supports_async_scheduling(cls):
            return True

    return ScriptedExecutor


def _transfer(connector, settings, module=None, role="kv_both"):
    return {
        "kv_connector": connector,
        "kv_connector_module_path": module,
        "kv_role": role,
        "kv_connector_extra_config": settings,
    }


def _start_core(config, blocks):
    while True:
        config.cache_config.num_gpu_blocks_override = blocks
        try:
            return EngineCore(config, config.parallel_config.distributed_executor_backend, True)
        except ValueError as error:
            if "KV cache is needed" not in str(error):
                raise
        blocks += 4


def tables_with(request_ids, owner, seen):
    """The names of UCM's dicts and sets, at any depth below `owner`, that hold one of the ids."""
    seen.add(id(owner))
    for name, value in vars(owner).items():
        if isinstance(value, dict | set) and not request_ids.isdisjoint(value):
            yield f"{type(owner).__name__}.{name}"
        elif type(value).__module__.startswith("ucm.") and id(value) not in seen:
            yield from tables_with(request_ids, value, seen) if hasattr(value, "__dict__") else ()


class Engine:
    worker, block, layouts = ScriptedWorker, models.BLOCK, ("LBNHC", "LBHNC")
    models = models.MODELS

    def __init__(
        self,
        workspace,
        model="full",
        *,
        drafter=None,
        pipeline="Cache|Posix",
        connector="UCMConnector",
        module=None,
        multi=None,
        role="kv_both",
        store=None,
        settings=None,
        registered=lambda tensors: tensors,
        cache="32MiB",
        blocks=400,
        seed=0,
        **arguments,
    ):
        """`arguments` are vLLM's. `registered` gives the tensors that the connector is shown.
        `multi` lists a MultiConnector's connectors, with None for UCM. The pool has `blocks`,
        or else little more than the least that vLLM starts with."""
        self.layers = list(self.models[model] if isinstance(model, str) else model)
        self.registered = registered
        self.chance = random.Random(seed)
        self.delays, self.load_failures, self.save_failures = (0, 0), 0, 0
        self.instant_loads = 0  # the share that lands as it starts
        self.drops_ordinary_saves = False
        self.before_load, self.after_save = lambda: None, lambda group: None
        self.graph_mode, self.unhooked, self.may_read_early = CUDAGraphMode.FULL, set(), False
        self.failing_layer, self.events = None, deque(maxlen=1000)
        self.weights = 0
        self.counts = Counter()
        self.scripts, self.requests, self.first_computed, self.named = {}, {}, {}, {}
        self.answers, self.live = defaultdict(list), set()
        self.transfer_params = {}  # of each request's answer
        self.workers = []

        store = workspace.settings(
            store_pipeline=pipeline, cache_buffer_capacity_gb=cache, **(store or {})
        )
        ucm = {
            "chunk_tokens": CHUNK_TOKENS,
            "weights_id": "scripted",
            "lookup_timeout_ms": 60_000,
            "recompute_if_faster": False,  # scripted workers compute in no time
        }
        transfer = _transfer(connector, {**store, **ucm, **(settings or {})}, module, role)
        if multi:
            connectors = [each or transfer for each in multi]
            transfer = _transfer("MultiConnector", {"connectors": connectors})
        transfer = KVTransferConfig(**transfer)
        config = self._configure(workspace, drafter, kv_transfer_config=transfer, **arguments)
        try:
            self.core = _start_core(config, blocks)
        except BaseException:
            for worker in self.workers:
                worker.shutdown()
            raise
        finally:
            vllm.envs.disable_envs_cache()
        self.scheduler = self.core.scheduler
        self.pool = self.scheduler.kv_cache_manager.block_pool
        self.ucm = unwrapped(self.scheduler.connector)
        change = self.ucm._side.tracker._on_change

        def change_and_name(namespace):
            change(namespace)
            for name in self.live:
                self._name_blocks(name)

        self.ucm._side.tracker._on_change = change_and_name
        for worker in self.workers:
            rank = unwrapped(worker.connector)._worker
            rank.path = LatePath(rank, worker)

    def _configure(self, workspace, drafter, drafter_has_kv=True, **arguments):
        folder = models.model_folder(workspace.root, len(self.layers))
        if drafter and not drafter_has_kv:
            drafts = {"method": "ngram", "prompt_lookup_max": 3}
            arguments["speculative_config"] = {**drafts, "num_speculative_tokens": drafter}
        elif drafter:
            last = self.layers[-1]
            drafts = {"method": "eagle", "model": models.model_folder(workspace.root, 1)}
            arguments["speculative_config"] = {**drafts, "num_speculative_tokens": drafter}
            self.layers.append(replace(last if last.kind != "state" else models.FULL, draft=True))
        defaults = {
            "block_size": self.block,
            "max_model_len": MAX_LENGTH,
            "max_num_batched_tokens": 64,
            "max_num_seqs": 8,
            "async_scheduling": False,
            "enable_prefix_caching": True,
        }
        config = EngineArgs(
            model=folder,
            skip_tokenizer_init=True,
            enforce_eager=True,
            dtype="float16",
            distributed_executor_backend=_executor_class(self),
            **{**defaults, **arguments},
        ).create_engine_config()
        if any(layer.kind == "state" for layer in self.layers):  # as vLLM does for a hybrid's class
            cache, ranks = config.cache_config, config.parallel_config.tensor_parallel_size
            caching, latent = cache.enable_prefix_caching, models.LATENT in self.layers
            cache.mamba_cache_mode = "align" if caching else "none"
            cache.mamba_block_size = self.block if caching else MAX_LENGTH
            cache.mamba_page_size_padded = 64 * (1 if latent else max(1, models.HEADS // ranks))
        return config

    def stop(self):
        self.scheduler.shutdown()
        self.core.model_executor.shutdown()

    def add(self, prompt, max_tokens=1, priority=0, extras=NO_EXTRAS, **sampling):
        name = str(len(self.scripts))
        self.scripts[name] = Script(prompt, max_tokens, extras.marks)
        self.live.add(name)
        parameters = SamplingParams(max_tokens=max_tokens, ignore_eos=True, **sampling)
        given = {"prompt_token_ids": list(prompt), "priority": priority, **extras.arguments}
        hasher = self.core.request_block_hasher
        self.requests[name] = Request(
            name, sampling_params=parameters, pooling_params=None, block_hasher=hasher, **given
        )
        self._name_blocks(name)
        self.core.add_request(self.requests[name])
        return name

    def continue_session(self, name, more, max_tokens):
        parameters = SamplingParams(max_tokens=max_tokens, ignore_eos=True)
        self.core.add_request(Request(name, more, parameters, None, resumable=True))
        self.scripts[name] = Script(self.requests[name].prompt_token_ids, max_tokens)
        self.answers[name] = []
        self.live.add(name)
        self._name_blocks(name)

    def abort(self, name):
        self.counts[f"aborts when {self.stage(name)}"] += 1
        self.live.remove(name)
        self.core.abort_requests([name])

    def stage(self, name):
        return self.scheduler.requests[name].status.name

    def step(self):
        preemptions = self._preemptions()
        outputs, executed = self.core.step_fn()
        self.core.post_step(executed)
        self.counts["preemptions"] += self._preemptions() > preemptions
        for output in (each for batch in (outputs or {}).values() for each in batch.outputs):
            name = output.request_id
            assert name in self.live, "a request went on after its end"
            self.answers[name] += output.new_token_ids
            if output.finished:
                self.live.remove(name)
                self.transfer_params[name] = output.kv_transfer_params
                assert self.answers[name] == self.scripts[name].answer

    def step_until(self, condition):
        for _ in range(_MAX_STEPS):
            if condition():
                return
            self.step()
        stages = {name: self.stage(name) for name in self.scheduler.requests}
        raise AssertionError(f"stuck with {stages}, {self.pool.get_num_free_blocks()} free blocks")

    def drain(self):
        """As vLLM's loop, which sleeps once the scheduler says that there is no work."""
        self.step_until(self._is_idle)
        assert not self.live, "a request never ended"
        assert self.pool.get_num_free_blocks() == self.pool.num_gpu_blocks - 1
        assert not [*tables_with(self.scripts.keys(), self.ucm._side, set())]

    def run(self, prompt, max_tokens=1, **sampling):
        """The tokens that the request did not have to compute, without vLLM's own cache."""
        self.drain()
        assert self.core.reset_prefix_cache()
        name = self.add(prompt, max_tokens, **sampling)
        self.drain()
        return self.first_computed[name]

    def sleep_and_wake(self, *, new_weights):
        """As vLLM's loop does it: abort, step until idle, reset all caches, and drop the memory."""
        for name in list(self.live):
            self.abort(name)
        self.scheduler.set_pause_state(PauseState.PAUSED_NEW)
        self.step_until(self._is_idle)
        self.core.sleep()
        self.weights += new_weights
        self.core.wake_up()

    def update_weights(self, by=1):
        """As a trainer does, by a call that UCM does not know."""
        self.core.collective_rpc(lambda _: None)
        self.weights += by

    def assert_no_pins(self):
        store = self.ucm._side.scheduler._store  # writes to the disk pin their records for a moment
        eventually(lambda: not store.stats().cache_pinned_records)

    def slow_down_the_disk(self):
        """In the policy's mind, for which a byte now takes a second."""
        policy = self.ucm._side.scheduler.planner.policy
        Policy.begin_load(policy, "slow", LoadOptions(0, np.array([1]), np.array([[0.0, 1.0]])))
        policy.note_load("slow", Timing([0, 1], 1, 1, was_late=True))
        policy.end_load("slow")

    def _is_idle(self):
        return not self.scheduler.has_requests() and not self.core.batch_queue

    def _preemptions(self):
        return sum(request.num_preemptions for request in self.scheduler.requests.values())

    def _name_blocks(self, name):
        """With the ids that the request will have once it is answered."""
        side, script, request = self.ucm._side, self.scripts[name], copy.copy(self.requests[name])
        known = len(script.prompt)  # vLLM lists zeros for a prompt of embeddings
        request.all_token_ids = [*request.all_token_ids[:known], *script.tokens[known:-1]]
        size, tokens = self.ucm._geometry.id_tokens, len(script.tokens) - 1 - self.layers[-1].draft
        chain = RequestChain(side._chains, side.scheduler.namespace, request)
        eventually(lambda: chain.ids(tokens) is not None)
        for end, block in zip(itertools.count(size, size), split_ids(chain.ids(tokens))):
            self.named[block] = (script, end, self.weights)


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def unwrapped(connector):
    inner = getattr(connector, "_connectors", None) or [getattr(connector, "inner", connector)]
    return next(each for each in inner if isinstance(each, UCMDirectConnector))
