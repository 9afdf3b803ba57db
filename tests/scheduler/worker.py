"""A rank that computes nothing, but keeps block tables and a real KV cache as vLLM's runners do.
Each step checks all the KV that attention would read, so a wrong byte shows at once."""

import copy
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import torch
from vllm.config import CUDAGraphMode
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorRole
from vllm.model_executor.layers import attention
from vllm.v1.outputs import DraftTokenIds, KVConnectorOutput, ModelRunnerOutput
from vllm.v1.worker.gpu import kv_connector
from vllm.v1.worker.utils import allocate_kv_cache

from tests.scheduler import models
from tests.scheduler.script import VOCABULARY

GARBAGE = -1
# Those of vLLM's calls to a worker that concern neither its pages nor its connector.
_CALLS_WITHOUT_WORK = """
    get_supported_tasks reset_encoder_cache reset_mm_cache set_kv_cache_layout
    set_kv_cache_reclaimable set_mamba_block_size synchronize_device
""".split()  # noqa: SIM905


@dataclass
class Running:
    script: object
    tables: list
    computed: int
    known: int  # the prompt's tokens and those sampled
    state_slot: int
    replay_start: int = 0  # where a window starts that is computed again after a hit
    hit_end: int = 0
    is_spoilt: bool = False  # it ran on a load that failed, and all that follows is wrong


class Cache:
    """One layer's pages, as words."""

    def __init__(self, name, number, layer, group, tensor, first_head, config):
        self.name, self.layer, self.group = name, layer, group
        self._own_cache_blurs_drafts = config.cache_config.enable_prefix_caching and not getattr(
            config, "num_hash_lookahead_tokens", 0
        )
        self.words = tensor.view(torch.uint8).numpy().view(np.int64)  # block, head, token, word
        heads = first_head + np.arange(self.words.shape[1])
        parallel = config.parallel_config
        self._shares = (
            1 if layer.kind in ("state", "ring") else parallel.decode_context_parallel_size
        )
        self._share, self._run = parallel.rank % self._shares, parallel.cp_kv_cache_interleave_size
        self.block_tokens = layer.block * self._shares
        self._salt = (number * 100 + heads)[:, None]

    def right(self, script, positions, weights):
        return script.marks[positions + self.layer.draft, None, None] + self._salt + 10**6 * weights

    def holds(self, words, script, positions, weights):
        is_right = words == self.right(script, positions, weights)
        # Unless its hashes look ahead, vLLM shares a block between prompts that go on differently.
        if self.layer.draft and self._own_cache_blurs_drafts:
            is_right[(positions + 1) % self.block_tokens == 0] = True
        return is_right.all()

    def entries(self, first, end):
        """Those of the positions that write an entry on this rank."""
        positions = np.arange(first, end)
        if self.layer.kind != "ring":
            positions = positions[(positions + 1) % self.layer.compression == 0]
        return positions[positions // self._run % self._shares == self._share]

    def places(self, table, positions):
        if self.layer.kind == "ring":
            return np.full_like(positions, table[0]), slice(None), positions % self.words.shape[2]
        blocks = np.array(table)[positions // self.block_tokens]
        assert blocks.all(), "a position that is needed has no block"
        local = positions // (self._run * self._shares) * self._run + positions % self._run
        rows = local % self.layer.block // self.layer.compression
        return blocks, slice(None), 0 if self.layer.kind == "state" else rows


class ScriptedWorker:
    cache_class = Cache

    def __init__(self, vllm_config, rank, engine):
        self.config = copy.copy(vllm_config)
        self.config.parallel_config = copy.copy(vllm_config.parallel_config)
        self.config.parallel_config.rank = rank
        self.engine = engine
        self.connector = None
        self.failed_blocks = set()  # in this step
        self._requests = {}
        parallel = self.config.parallel_config
        self._rank = rank % parallel.tensor_parallel_size
        first, end = vllm_config.model_config.get_layers_start_end_indices(parallel)
        self._is_last_stage = rank >= parallel.world_size - parallel.tensor_parallel_size
        if self._is_last_stage:
            end = len(engine.layers)  # with the drafter
        self._layers = {f"model.layers.{number}.attn": number for number in range(first, end)}

    def __getattr__(self, name):
        if name not in _CALLS_WITHOUT_WORK:
            raise AttributeError(f"vLLM calls {name}: find out whether it matters to a connector")
        return lambda *arguments, **options: None

    def get_kv_cache_spec(self):
        return {
            name: models.cache_spec(self.engine.layers[number], self.config)
            for name, number in self._layers.items()
        }

    get_kv_cache_layer_configs = get_kv_cache_spec

    def get_model(self):
        model = torch.nn.Module()
        model.register_buffer("weights", torch.tensor([self.engine.weights]))
        return model

    def get_draft_model(self):
        """A scripted drafter's layer is the model's."""

    def get_supported_kv_cache_layouts(self):
        return list(self.engine.layouts)

    def determine_available_memory(self):
        return 1 << 30

    def notify_kv_cache_ready(self):
        self.connector.on_kv_cache_ready()

    def compile_or_warm_up_model(self):
        return SimpleNamespace(language_model=0, encoder=0)

    def initialize_from_config(self, kv_cache_configs):
        config = kv_cache_configs[self.config.parallel_config.rank]
        layout = self.config.cache_config.get_resolved_kv_cache_layout()
        tensors = allocate_kv_cache(config, torch.device("cpu"), layout)
        self.caches = [
            self.cache_class(
                name, number, layer, group, tensors[name], self._first_head(layer), self.config
            )
            for group, members in enumerate(config.kv_cache_groups)
            for name in members.layer_names
            for number, layer in [(self._layers[name], self.engine.layers[self._layers[name]])]
        ]
        self.sleep()
        if any(cache.layer.kind == "non-causal" for cache in self.caches):
            layer = object.__new__(attention.PrefillPrefixLMAttention)
            self.config.compilation_config.static_forward_context["prefix"] = layer
        self._connect(config, tensors)

    def _connect(self, config, tensors):
        self.connector = KVConnectorFactory.create_connector(
            self.config, KVConnectorRole.WORKER, config
        )
        self.connector.register_kv_caches(self.engine.registered(tensors))

    def get_kv_connector_handshake_metadata(self):
        parallel = self.config.parallel_config
        place = divmod(parallel.rank, parallel.tensor_parallel_size)
        return {place: self.connector.get_handshake_metadata()}

    def sleep(self, level=1):
        if hasattr(KVConnectorBase_V1, "unregister_kv_caches") and self.connector:
            self.connector.unregister_kv_caches()
        for cache in self.caches:
            cache.words[:] = GARBAGE

    def wake_up(self, tags=None):
        if hasattr(KVConnectorBase_V1, "restore_kv_caches"):
            self.connector.restore_kv_caches()

    def shutdown(self):
        if self.connector:
            self.connector.shutdown()

    def take_draft_token_ids(self):
        if self.config.parallel_config.pipeline_parallel_size > 1:
            return None  # they would reach the scheduler before the token that they follow
        drafts = [0] * self.config.num_speculative_tokens
        return DraftTokenIds(list(self._requests), [drafts] * len(self._requests))

    def execute_model(self, step):
        """The layer hooks are called only as the engine says, and by default never, as under graph
        replay. Like vLLM's V2 runner, it never takes a running request back to an earlier token."""
        self.failed_blocks.clear()
        self._update_requests(step)
        for cache in self.caches:
            if cache.layer.kind != "state":
                cache.words[step.new_block_ids_to_zero or []] = 0
            for source, target in step.kv_cache_block_copies or ():
                cache.words[target] = cache.words[source]
        connector = self.connector
        connector.handle_preemptions(step.kv_connector_metadata)
        connector.bind_connector_metadata(step.kv_connector_metadata)
        mode = self.engine.graph_mode
        context = SimpleNamespace(attn_metadata={}, cudagraph_runtime_mode=mode)
        if step.has_sync_kv_loads:
            connector.start_load_kv(context)
        sampled = self._forward(step, hooks=mode != CUDAGraphMode.FULL)
        if not step.has_sync_kv_loads:
            connector.start_load_kv(context)
        # With a drafter, vLLM takes the step's results first; and its older runner then tells only
        # the last pipeline stage to save.
        saves_late = self.config.speculative_config and step.num_scheduled_tokens
        if not saves_late:
            connector.wait_for_save()
        transfers = self._poll(step.finished_req_ids)
        transfers.kv_connector_stats = connector.get_kv_connector_stats()
        if saves_late and self._is_last_stage:
            connector.wait_for_save()
        connector.clear_connector_metadata()
        names = list(step.num_scheduled_tokens)
        rows = {"req_id_to_index": {name: row for row, name in enumerate(names)}}
        return ModelRunnerOutput(
            req_ids=names,
            sampled_token_ids=sampled,
            kv_connector_output=transfers,
            **(rows if rows.keys() <= ModelRunnerOutput.__annotations__.keys() else {}),
        )

    def report_early(self, earlier, output):
        """From 0.35 on, an unread output takes a later step's results, and a poll's."""
        polls = hasattr(KVConnectorBase_V1, "supports_transfer_polling")
        if (
            polls
            and self.connector.supports_transfer_polling
            and self.config.parallel_config.pipeline_parallel_size == 1
        ):
            for results in (output.kv_connector_output, self._poll(set())):
                kv_connector._merge_transfer_results(earlier.kv_connector_output, results)
            stats = output.kv_connector_output.kv_connector_stats
            output.kv_connector_output = KVConnectorOutput(kv_connector_stats=stats)

    def _poll(self, finished_requests):
        results = self.connector.get_transfer_results(finished_requests)
        return KVConnectorOutput(
            finished_sending=results.finished_sending,
            finished_recving=results.finished_recving,
            failed_recving=results.failed_recving,
            invalid_block_ids=self.connector.get_block_ids_with_load_errors(),
            kv_connector_worker_meta=self.connector.build_connector_worker_meta(),
        )

    def _first_head(self, layer):
        if layer.kind == "state":
            return self._rank
        ranks = self.config.parallel_config.tensor_parallel_size
        return 0 if layer.latent else self._rank * models.HEADS // ranks

    def _update_requests(self, step):
        for name in (*step.finished_req_ids, *(step.preempted_req_ids or ())):
            self._requests.pop(name, None)
        for new in step.scheduled_new_reqs:
            known = len(new.prefill_token_ids or self.engine.scripts[new.req_id].prompt)
            self._admit(new.req_id, new.block_ids, new.num_computed_tokens, known)
            self._note_replay(new.req_id, new.replay_start)
        old = step.scheduled_cached_reqs
        for name, blocks, computed, outputs in zip(
            old.req_ids,
            old.new_block_ids,
            old.num_computed_tokens,
            old.num_output_tokens,
            strict=True,
        ):
            if name in getattr(old, "resumed_req_ids", ()):
                self._admit(name, blocks, computed, len(self.engine.scripts[name].prompt) + outputs)
            elif blocks:
                for table, more in zip(self._requests[name].tables, blocks, strict=True):
                    table += more

    def _admit(self, name, block_ids, computed, known):
        script, tables = self.engine.scripts[name], [list(table) for table in block_ids]
        self._requests[name] = Running(script, tables, computed, known, computed - 1)
        self.engine.first_computed.setdefault(name, computed)

    def _note_replay(self, name, start):
        if windows := [layer.span for layer in self.engine.layers if layer.is_replayed]:
            request = self._requests[name]
            request.replay_start, request.hit_end = start, start and start + windows[0]

    def _forward(self, step, hooks):
        """As in vLLM, a layer's new KV is written before its hook, and read after it."""
        runs = [self._run_of(step, name) for name in step.num_scheduled_tokens]
        for cache in self.caches if runs else ():
            if cache.layer.kind == "state":
                for run in runs:
                    self._recur(cache, *run)
                self._write_checkpoints(cache, step)
                continue
            if cache.layer.kind == "ring":  # it is read first, and no connector fills it
                for run in runs:
                    self._attend(cache, run[0])
                    self._write(cache, *run)
                continue
            for run in runs:
                self._write(cache, *run)
            if hooks and not cache.layer.draft and cache.name not in self.engine.unhooked:
                self.connector.wait_for_layer_load(cache.name)
            self.engine.events.append(("read", cache.name))
            for request, _, _ in runs:
                self._attend(cache, request)
        return [self._sample(*run) for run in runs]

    def _run_of(self, step, name):
        request, tokens = self._requests[name], step.num_scheduled_tokens[name]
        start, drafts = request.computed, len(step.scheduled_spec_decode_tokens.get(name, ()))
        accepted = int(request.script.marks[start] >> 8) % (drafts + 1)
        return request, start + tokens - drafts + accepted, start + tokens

    def _sample(self, request, end, scheduled_end):
        request.computed, request.state_slot = end, scheduled_end - 1
        if end < request.known:
            return []
        sampled, request.known = request.script.tokens[request.known : end + 1], end + 1
        return [token + VOCABULARY * request.is_spoilt for token in sampled]

    def _write(self, cache, request, end, scheduled_end):
        first = request.computed
        if cache.layer.kind == "ring":
            first, scheduled_end = max(first, cache.layer.first_needed(end)), end
        elif not cache.layer.is_replayed:  # a replay leaves the pages that hit as they are
            first = max(first, request.hit_end)
        table, written = request.tables[cache.group], cache.entries(first, end)
        right = cache.right(request.script, written, self.engine.weights)
        cache.words[cache.places(table, cache.entries(end, scheduled_end))] = GARBAGE
        cache.words[cache.places(table, written)] = GARBAGE if request.is_spoilt else right

    def _attend(self, cache, request):
        table, start = request.tables[cache.group], request.computed
        first = max(cache.layer.first_needed(start), request.replay_start * cache.layer.is_replayed)
        read = cache.entries(first, start)
        found = cache.words[cache.places(table, read)]
        if not request.is_spoilt and not cache.holds(
            found, request.script, read, self.engine.weights
        ):
            has_cause = self.failed_blocks.intersection(table) or self.engine.may_read_early
            assert has_cause, "wrong KV"
            request.is_spoilt = True

    def _write_checkpoints(self, cache, step):
        by_group = getattr(step, "mamba_prefill_checkpoints", None) or {}
        for name, (offset, block_id) in by_group.get(cache.group, {}).items():
            request = self._requests[name]
            last = np.array([request.computed + offset - 1])
            cache.words[[block_id], :, 0] = cache.right(request.script, last, self.engine.weights)
            self.engine.counts["checkpoints"] += 1

    def _recur(self, cache, request, end, scheduled_end):
        """The running state lies in the block of the step's last token. Where accepted drafts pass
        the end of a block, that block also gets the state at its end."""
        table, start, block = request.tables[cache.group], request.computed, cache.layer.block

        def place(position):
            return cache.places(table, np.array([position]))

        def state(tokens):
            return cache.right(request.script, np.array([tokens - 1]), self.engine.weights)

        if start:
            assert (cache.words[place(request.state_slot)] == state(start)).all(), "wrong KV"
        cache.words[place(scheduled_end - 1)] = state(end)
        boundary = end - end % block
        if start < boundary and start + 1 >= request.known:
            cache.words[place(boundary - 1)] = state(boundary)
