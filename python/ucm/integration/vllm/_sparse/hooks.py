"""Calls a sparse method's hooks, in the scheduler and in a worker."""

import copy
import inspect
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from vllm.forward_context import get_forward_context

from ucm._errors import BadInputError, StoreError
from ucm._prefix.messages import Report, SparseStep
from ucm.integration.vllm._patches import step_ends, worker_steps
from ucm.integration.vllm._sparse import backends
from ucm.sparse import state
from ucm.sparse.base import INVALID_SLOT, UcmSparseBase, UcmSparseRole
from ucm.sparse.factory import UcmSparseFactory

# Upstream calls these from its own copies of a model's code.
_MODEL_HOOKS = ("layer_begin", "layer_finished", "ffn_begin", "ffn_finished")


def make_method(vllm_config: Any, is_scheduler: bool) -> UcmSparseBase:
    if is_scheduler:
        method = UcmSparseFactory.create_sparse_method(vllm_config, UcmSparseRole.SCHEDULER)
    else:
        state.ensure_ucm_sparse_initialized(vllm_config)
        method = state.get_ucm_sparse()
    if hooks := ", ".join(name for name in _MODEL_HOOKS if hasattr(method, name)):
        raise BadInputError(
            f"{type(method).__name__} has {hooks}, which a compiled model would never call: "
            "use attention_begin and attention_finished"
        )
    return method


def _builds_meta_in_worker(method: UcmSparseBase) -> bool:
    return len(inspect.signature(method.build_sparse_meta).parameters) == 4


class SparseScheduler:
    def __init__(self, method: UcmSparseBase, vllm_config: Any, manager: Any) -> None:
        self.method = method
        self._manager = manager
        self._builds_meta = not _builds_meta_in_worker(method)
        self._requests: dict[str, Any] = {}
        self._finished: list[str] = []
        step_ends.watch_method(vllm_config, manager, method.exact_tokens, self._after_step)
        method.bind_kv_cache_manager(manager)

    def arrive(self, request: Any) -> None:
        self._requests[request.request_id] = request
        prompt = request.prompt_token_ids or [0] * request.num_prompt_tokens  # only embeddings
        self.method.request_begin(request.request_id, prompt)

    def admit(self, request: Any, blocks: Any) -> None:
        self.method.update_state_after_alloc(request, len(blocks.blocks[0]))

    def plan(self, step: Any) -> SparseStep:
        for request_id in step.num_scheduled_tokens:
            request = self._requests[request_id]
            if (slots := self.method.estimate_num_slots_sparsed(request)) != INVALID_SLOT:
                self.method.allocate_slots(self._manager, request, slots)
        finished, self._finished = self._finished, []
        return SparseStep(
            self.method.build_sparse_meta(step) if self._builds_meta else None, finished
        )

    def note(self, reports: Iterable[Report]) -> None:
        if reported := [each.sparse_report for each in reports if each.sparse_report is not None]:
            self.method.update_from_workers(reported)

    def finish(self, request_id: str) -> None:
        if self._requests.pop(request_id, None):
            self._finished.append(request_id)
            self.method.request_finished_in_scheduler(request_id)

    def _after_step(self, scheduler: Any, step: Any, transfers: Any) -> None:
        metadata = transfers and transfers.kv_connector_worker_meta
        # MultiConnector has a tuple of its connectors'.
        for each in getattr(metadata, "metadata", [metadata]):
            for report in getattr(each, "reports", ()):
                for request_id in self._requests.keys() & report.failed_requests:
                    step_ends.discard_output(scheduler, self._requests[request_id])


class SparseWorker:
    def __init__(
        self, method: UcmSparseBase, vllm_config: Any, kv_caches: Mapping[str, Any]
    ) -> None:
        context = vllm_config.compilation_config.static_forward_context
        layers = {name: context[name] for name in kv_caches}
        worker_steps.wrap()
        self.method = method
        self._builds_meta = _builds_meta_in_worker(method)
        self._is_in_step = self._is_in_pass = False
        self._layers = layers.keys()
        self._layers_due: set[str] = set()
        method.register_kv_caches(kv_caches)
        for name, layer in layers.items():
            replan = backends.Replanner(vllm_config, layer)
            layer.impl.forward = self._hooked(name, layer.impl.forward, replan)
        worker_steps.sleep_listeners.add(self)

    def begin_step(self, step: SparseStep) -> None:
        self._is_in_step = True
        scheduled = worker_steps.current.scheduler_output
        self._layers_due = set(self._layers if scheduled.num_scheduled_tokens else ())
        self.method.update_states(scheduled)
        for request_id in step.finished:
            self.method.request_finished_in_worker(request_id)
        if step.metadata is not None:
            self.method.bind_sparse_metadata(step.metadata)

    def end_step(self) -> None:
        # Such a layer would read blocks that a request has given up. A pass that raised ends too.
        if self._layers_due and not sys.exception():
            raise StoreError(
                f"vLLM ran {min(self._layers_due)} without sparse attention's hooks: use "
                "--enforce-eager, or remove ucm_sparse_config"
            )
        if self._is_in_pass:
            self.method.execute_finished(None)
        if self._is_in_step:
            self.method.clear_sparse_metadata()
        self._is_in_step = self._is_in_pass = False

    def take_report(self) -> Report | None:
        failed = list(self.method.take_failed_requests())
        reported = self.method.take_report()
        if not failed and reported is None:
            return None
        return Report(sparse_report=reported, failed_requests=failed)

    def before_sleep(self) -> None:
        self.method.before_sleep()

    def close(self) -> None:
        worker_steps.sleep_listeners.discard(self)

    def _begin_pass(self, attn_metadata: Any) -> None:
        self._is_in_pass = True
        step, runner = worker_steps.current.scheduler_output, worker_steps.current.runner
        if self._builds_meta:
            build: Any = self.method.build_sparse_meta
            requests, batch = (getattr(runner, name, None) for name in ("requests", "input_batch"))
            build(step, requests, batch, attn_metadata)
        self.method.execute_begin(step)

    def _hooked(
        self, name: str, forward: Callable[..., Any], replan: backends.Replanner
    ) -> Callable[..., Any]:
        def attend(
            layer: Any,
            query: Any,
            key: Any,
            value: Any,
            kv_cache: Any,
            shared: Any,
            output: Any,
            **more: Any,
        ) -> Any:
            if shared is None or not self._is_in_step:  # a warm-up
                return forward(layer, query, key, value, kv_cache, shared, output, **more)
            context = get_forward_context()
            self._layers_due.discard(name)
            if not self._is_in_pass:
                self._begin_pass(context.attn_metadata)
            context.attn_metadata[name] = copy.copy(shared)
            query, key, value, target = self.method.attention_begin(
                query, key, value, name, context, output
            )
            own = context.attn_metadata[name]
            if own.seq_lens is not shared.seq_lens:
                replan(layer, own)
            target = output if target is None else target
            if not self.method._attend(name, query, own, target):
                forward(layer, query, key, value, kv_cache, own, target, **more)
            self.method.attention_finished(query, key, value, target, name, context)
            context.attn_metadata[name] = shared
            return output if target is output else output.copy_(target)

        return attend
