"""Blend as a sparse method: the hooks, passed on to `planner`, `loads` and `mixer`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from ucm._errors import BadInputError
from ucm._prefix.messages import TransferSpec
from ucm._settings.config import config_of
from ucm._settings.sparse.blend import BlendSettings
from ucm._transfer.path import Transfer
from ucm.integration.vllm._patches.step_ends import watch_method
from ucm.integration.vllm._sparse import backends, rope
from ucm.integration.vllm._sparse.blend import separators
from ucm.integration.vllm._sparse.blend.chunks import ChunkStore
from ucm.integration.vllm._sparse.blend.loads import Loads
from ucm.integration.vllm._sparse.blend.messages import NewBlend, StepPlan
from ucm.integration.vllm._sparse.blend.mixer import Mixer, Model
from ucm.integration.vllm._sparse.blend.planner import Planner
from ucm.integration.vllm._sparse.own_passes import OwnPasses
from ucm.logger import init_logger
from ucm.sparse._attention import NO_WINDOW
from ucm.sparse.base import UcmSparseBase, UcmSparseMetadata, UcmSparseRole

logger = init_logger(__name__)

_CHECK_LAYER = 1  # the first whose keys depend on the context


def _obstacles(vllm_config: Any) -> Iterator[str]:
    if vllm_config.model_config.runner_type != "generate":
        yield "Blend with pooling models"
    if (role := vllm_config.kv_transfer_config.kv_role) != "kv_both":
        yield f"Blend with the role {role}"


def _sum_over_ranks(own: Tensor) -> Tensor:
    """In one order, so that all ranks get the same bits."""
    from vllm.distributed import tensor_model_parallel_all_gather

    every: Tensor = tensor_model_parallel_all_gather(own[None], 0)
    return every.sum(0)


class Blend(UcmSparseBase):
    _needs_model = True
    planner: Planner
    _model: Model
    _loads: Loads

    def __init__(self, vllm_config: Any, role: UcmSparseRole) -> None:
        super().__init__(vllm_config, role)
        chosen = config_of(vllm_config).blend
        assert chosen
        assert isinstance(chosen.settings, BlendSettings)
        self._settings = chosen.settings
        backends.refuse(_obstacles(vllm_config))
        rope.check_model(vllm_config)
        self._new_blends: dict[str, NewBlend] = {}
        self._mixers: dict[str, Mixer] = {}
        self._ended: list[str] = []
        self._may_wait = False

    def bind_chunk_store(self, manager: Any, chunk_store: ChunkStore) -> None:
        mark, ratio = self._settings.mark, self._settings.recomputed_share
        self.planner = Planner(self._vllm_config, manager, chunk_store, self._finder(mark), ratio)
        watch_method(
            self._vllm_config,
            manager,
            self.exact_tokens,
            lambda scheduler, *_: self.planner.after_step(scheduler),
        )
        logger.info("Blend: chunks end with %r, and %g of their tokens are recomputed", mark, ratio)

    def _finder(self, mark: str | list[int]) -> separators.Finder:
        model = self._vllm_config.model_config
        if isinstance(mark, str):
            from vllm.tokenizers import cached_tokenizer_from_config

            return separators.by_text(mark, cached_tokenizer_from_config(model))
        if max(mark) >= (words := model.get_vocab_size()):
            raise BadInputError(f"Blend's chunks cannot end with {mark}: give ids below {words}")
        return separators.by_tokens(mark)

    def request_begin(self, request_id: str, prompt_token_ids: list[int]) -> None:
        """A prompt is read when its turn comes."""

    def exact_tokens(self, request: Any) -> int:
        return self.planner.exact_tokens(request.request_id)

    def build_sparse_meta(self, scheduler_output: Any) -> UcmSparseMetadata | None:
        return self.planner.take_plan(scheduler_output.total_num_scheduled_tokens)

    def update_from_workers(self, reports: Sequence[Any]) -> None:
        for report in reports:
            self.planner.note_loads(report)

    def request_finished_in_scheduler(self, request_id: str) -> None:
        self.planner.forget(request_id)

    def register_kv_caches(self, kv_caches: Mapping[str, Tensor]) -> None:
        self._layers = rope.Layers(self._vllm_config, kv_caches)
        names, name = list(self._layers.numbers), self._settings.check_layer
        if len(names) <= _CHECK_LAYER:
            backends.refuse(["Blend with a model of one layer"])
        if name and name not in names[_CHECK_LAYER:]:
            raise BadInputError(
                f"Blend's compute_meta has {name!r:.100}: give an attention layer after the first, "
                f"such as {names[_CHECK_LAYER]}"
            )
        self._check_layer = names.index(name) if name else _CHECK_LAYER

    def bind_loader(self, start: Callable[[TransferSpec], Transfer]) -> None:
        self._loads = Loads(start)

    def _bind_model(self, model: Any) -> None:
        passes = OwnPasses(self._vllm_config, model, self._layers.modules)
        attention = self._layers.open_attention(passes, NO_WINDOW)
        self._model = Model(self._layers, passes, attention, self._check_layer, _sum_over_ranks)

    def bind_sparse_metadata(self, sparse_metadata: UcmSparseMetadata) -> None:
        plan = sparse_metadata
        assert isinstance(plan, StepPlan)
        self._may_wait = plan.engine_is_idle
        for request_id in plan.ends:  # first, as its extra blocks may be another's now
            self._loads.abandon(request_id)
        for request_id, new_blend in plan.new_blends.items():
            self._new_blends[request_id] = new_blend
            self._loads.begin(request_id, new_blend)
        for request_id, failed in plan.failures.items():
            new_blend = self._new_blends.pop(request_id)
            loaded = new_blend._replace(spec=new_blend.spec.without(failed))
            self._mixers[request_id] = Mixer(self._model, loaded)
        for request_id, tokens in plan.tokens.items():
            self._mixers[request_id].advance(tokens)
        for request_id in plan.ends:
            self._new_blends.pop(request_id, None)
            self._mixers.pop(request_id, None)
        self._ended += plan.ends

    def take_ended(self) -> list[str]:
        """The requests whose blocks are vLLM's again."""
        ended, self._ended = self._ended, []
        return ended

    def take_report(self) -> object:
        return self._loads.take_ended(may_wait=self._may_wait) or None
