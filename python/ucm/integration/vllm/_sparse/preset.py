"""The presets, as one sparse method: the hooks, passed on to `planner` and `selector`."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ucm._errors import BadInputError
from ucm._settings.config import config_of
from ucm._settings.sparse.presets import Settings
from ucm._settings.store import log_unneeded
from ucm._transfer.pages import Pages
from ucm._transfer.path import NativePath
from ucm.integration.vllm._sparse import backends
from ucm.integration.vllm._sparse.planner import Planner
from ucm.integration.vllm._sparse.selector import Selector
from ucm.logger import init_logger
from ucm.sparse._kernels import HostKernels, Kernels
from ucm.sparse._messages import OffloadReport, StepPlan
from ucm.sparse._model import measure
from ucm.sparse._offload import Offload
from ucm.sparse.base import INVALID_SLOT, UcmSparseBase, UcmSparseMetadata, UcmSparseRole

logger = init_logger(__name__)


class _Report(NamedTuple):
    copies: list[OffloadReport]
    failures: list[str]


def _kernels_for(device: Any) -> type[Kernels]:
    if device.type == "cpu":
        return HostKernels
    if not NativePath.reaches(device):
        raise BadInputError(
            "the sparse presets need a CPU or an NVIDIA GPU: remove ucm_sparse_config"
        )
    from ucm.sparse._cuda_kernels import CudaKernels

    return CudaKernels


class Preset(UcmSparseBase):
    _planner: Planner
    _selector: Selector

    def __init__(self, vllm_config: Any, role: UcmSparseRole) -> None:
        super().__init__(vllm_config, role)
        chosen = config_of(vllm_config).sparse
        assert chosen
        assert isinstance(chosen.settings, Settings)
        self._name, self._settings = chosen.name, chosen.settings
        self._failures: list[str] = []
        if role is UcmSparseRole.SCHEDULER:
            log_unneeded(chosen.unneeded_keys)

    def _measure(self, block_tokens: int) -> Any:
        model = self._vllm_config.model_config
        return measure(self._settings, model.dtype, block_tokens, model.get_head_size())

    def shutdown(self) -> None:
        if hasattr(self, "_selector"):
            self._selector.close()

    def bind_kv_cache_manager(self, kv_cache_manager: Any) -> None:
        model = self._measure(backends.block_tokens(kv_cache_manager))
        workers = self._vllm_config.parallel_config.world_size
        self._planner = Planner(self._settings, model, kv_cache_manager, workers)
        logger.info(
            "sparse attention: %s, with a block of summaries for every %d of a long request",
            self._name,
            model.page_summaries,
        )

    def request_begin(self, request_id: str, prompt_token_ids: list[int]) -> None:
        self._planner.add(request_id, len(prompt_token_ids))

    def exact_tokens(self, request: Any) -> int:
        return self._planner.exact_tokens(request)

    def update_state_after_alloc(self, request: Any, num_blocks: int) -> None:
        self._planner.note_admission(request)

    def estimate_num_slots_sparsed(self, request: Any) -> int:
        return self._planner.attended_tokens(request) or INVALID_SLOT

    def allocate_slots(self, kv_cache_manager: Any, request: Any, num_slots_sparsed: int) -> None:
        self._planner.make_sparse(request)

    def build_sparse_meta(self, scheduler_output: Any) -> UcmSparseMetadata | None:
        plan = self._planner.take_plan(has_pass=bool(scheduler_output.num_scheduled_tokens))
        return None if plan == StepPlan() else plan

    def update_from_workers(self, reports: Sequence[object]) -> None:
        for report in reports:
            assert isinstance(report, _Report)
            self._planner.note_copies(report.copies)
            self._planner.note_failures(report.failures)

    def request_finished_in_scheduler(self, request_id: str) -> None:
        self._planner.forget(request_id)

    def register_kv_caches(self, kv_caches: Mapping[str, Tensor]) -> None:
        self._pages = Pages(kv_caches, len(next(iter(kv_caches.values()))))
        names = list(self._pages.shard_of)
        shape = backends.shape_of(self._vllm_config, kv_caches, self._pages)
        model = self._measure(shape.block_tokens)
        model.kv_heads, model.query_heads, model.scale = shape[1:]
        layout = backends.learn_packing(self._vllm_config, names[0], kv_caches[names[0]])
        kernels = _kernels_for(self._pages.device)(model, [kv_caches[n] for n in names], layout)
        self._selector = Selector(self._settings, kernels, self._pages, self._sources(len(names)))

    def _sources(self, layers: int) -> list[int | None]:
        """A layer whose source is in an earlier stage of a pipeline selects for itself."""
        config = self._vllm_config
        first, _ = config.model_config.get_layers_start_end_indices(config.parallel_config)
        sources = (self._settings.source_layer(first + layer) for layer in range(layers))
        return [
            None if source is None else source - first if source >= first else layer
            for layer, source in enumerate(sources)
        ]

    def bind_store(self, store: Any) -> None:
        if not self._settings.offload:
            return
        view = store._view
        if "Cache" not in view.store.tiers:
            raise BadInputError("offload keeps blocks in Cache: start store_pipeline with Cache")
        if (view.device == "host") != (self._pages.device.type == "cpu"):
            raise BadInputError("offload needs the native path: remove offload or transfer_path")
        self._selector.offload = Offload(view.store, self._pages)

    def bind_sparse_metadata(self, sparse_metadata: UcmSparseMetadata) -> None:
        assert isinstance(sparse_metadata, StepPlan)
        self._selector.begin_step(sparse_metadata)

    def attention_begin(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        layer_name: str,
        forward_context: Any,
        output: Tensor | None = None,
        *_: Any,
        **__: Any,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        layer = self._pages.shard_of[layer_name]
        self._selector.shorten(layer, query, forward_context.attn_metadata[layer_name])
        return query, key, value, output

    def execute_finished(self, logits_indices: None) -> None:
        self._selector.end_step()

    def before_sleep(self) -> None:
        self._selector.leave_memory()

    def take_failed_requests(self) -> Collection[str]:
        self._failures = self._selector.take_failures()
        return self._failures

    def take_report(self) -> object:
        copies = self._selector.offload.take_reports() if self._selector.offload else []
        return _Report(copies, self._failures) if copies or self._failures else None
