"""A connector's sparse methods, of which it may have none: one that changes attention, and Blend.

Blend works before a request runs and needs no hook in attention, so alone it costs no CUDA graph.
A method's code is imported only if it is configured.
"""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from ucm._core import Store
from ucm._prefix.groups import Geometry
from ucm._prefix.messages import Plan, Report, SparseStep
from ucm._prefix.worker.worker import Worker
from ucm._settings.config import ConnectorConfig
from ucm.integration.vllm._connector.scheduler_side import SchedulerSide
from ucm.integration.vllm._engine.start_up import stopping_start_up
from ucm.integration.vllm._patches import model_access

if TYPE_CHECKING:
    from ucm.integration.vllm._sparse.blend.method import Blend
    from ucm.integration.vllm._sparse.hooks import SparseScheduler, SparseWorker
    from ucm.sparse.base import UcmSparseBase
    from ucm.store.ucmstore_v1 import UcmKVStoreBaseV1


def _blend_beside(method: "UcmSparseBase", vllm_config: Any) -> "Blend":
    from ucm.integration.vllm._sparse.blend.method import Blend

    return method if isinstance(method, Blend) else Blend(vllm_config, method.role)


class SparseMethods:
    def __init__(
        self, vllm_config: Any, config: ConnectorConfig, geometry: Geometry, is_scheduler: bool
    ) -> None:
        self._vllm_config = vllm_config
        self._options = config.options
        self._geometry = geometry
        self.sparse: UcmSparseBase | None = None
        self.blend: Blend | None = None
        if config.sparse or config.blend:
            from ucm.integration.vllm._sparse import backends, hooks

            backends.check_engine(vllm_config, geometry)
            method = hooks.make_method(vllm_config, is_scheduler)
            if config.sparse:
                backends.check_graphs(vllm_config)
                self.sparse = method
            if config.blend:
                self.blend = _blend_beside(method, vllm_config)
        self.all = [method for method in (self.sparse, self.blend) if method]
        self._scheduler: SparseScheduler | None = None
        self._worker: SparseWorker | None = None

    def close(self) -> None:
        if self._worker:
            self._worker.close()
        for method in self.all:
            method.shutdown()

    # In the scheduler.

    def bind_scheduler(self, manager: Any, side: SchedulerSide, store: Store) -> None:
        if self.sparse:
            from ucm.integration.vllm._sparse.hooks import SparseScheduler

            self._scheduler = SparseScheduler(self.sparse, self._vllm_config, manager)
        if self.blend:
            from ucm.integration.vllm._sparse.blend.chunks import ChunkStore

            chunk_store = ChunkStore(
                store,
                side.layouts[0],
                self._geometry.id_tokens,
                self._options.hash,
                self._options.lookup_timeout_ms / 1000,
                lambda: side.scheduler.namespace,
                side.scheduler.saves.mark,
            )
            self.blend.bind_chunk_store(manager, chunk_store)

    def arrive(self, request: Any) -> None:
        if self._scheduler:
            self._scheduler.arrive(request)

    def match(self, request: Any, local_tokens: int, prefix_tokens: int) -> int | None:
        return self.blend.planner.match(request, local_tokens, prefix_tokens) if self.blend else 0

    def admit(self, request: Any, blocks: Any, external_tokens: int) -> bool:
        """Whether Blend gives those."""
        if self._scheduler:
            self._scheduler.admit(request, blocks)
        return bool(self.blend and self.blend.planner.admit(request, external_tokens, blocks))

    def plan(self, step: Any) -> tuple[SparseStep | None, object]:
        return (
            self._scheduler.plan(step) if self._scheduler else None,
            self.blend.build_sparse_meta(step) if self.blend else None,
        )

    def note(self, reports: Iterable[Report]) -> None:
        if self._scheduler:
            self._scheduler.note(reports)
        if self.blend:
            self.blend.update_from_workers(
                [each.blend_report for each in reports if each.blend_report]
            )

    def finish(self, request_id: str) -> None:
        if self._scheduler:
            self._scheduler.finish(request_id)
        if self.blend:
            self.blend.request_finished_in_scheduler(request_id)

    # In a worker.

    def bind_caches(
        self, kv_caches: Mapping[str, Any], blocks: int, worker: Worker, store: "UcmKVStoreBaseV1"
    ) -> None:
        if not self.all:
            return
        from ucm.integration.vllm._sparse import backends, hooks

        layers = self._vllm_config.compilation_config.static_forward_context
        backends.check_layers(layers[name] for name in kv_caches)
        backends.check_whole_blocks(kv_caches.values(), blocks)
        if self.sparse:
            self._worker = hooks.SparseWorker(self.sparse, self._vllm_config, kv_caches)
            self.sparse.bind_store(store)
        if self.blend:
            self.blend.register_kv_caches(kv_caches)
            self.blend.bind_loader(worker.start_load)
        if any(method._needs_model for method in self.all):
            model_access.show_at_handshake(self._vllm_config, self._bind_model)

    def _bind_model(self, model: Any) -> None:
        with stopping_start_up():
            for method in self.all:
                method._bind_model(model)

    def begin_step(self, plan: Plan) -> None:
        """Blend comes last, since the other may clear blocks that it is about to load into."""
        if self._worker and plan.sparse:
            self._worker.begin_step(plan.sparse)
        if self.blend and plan.blend:
            self.blend.bind_sparse_metadata(plan.blend)

    def end_step(self) -> None:
        if self._worker:
            self._worker.end_step()

    def take_ended_blends(self) -> list[str]:
        return self.blend.take_ended() if self.blend else []

    def take_reports(self) -> list[Report | None]:
        reported = self.blend.take_report() if self.blend else None
        return [
            self._worker.take_report() if self._worker else None,
            Report(blend_report=reported) if reported else None,
        ]
