"""The hooks of a sparse method. One object of its class lives in the scheduler, and one in each
worker. docs/reference/sparse-methods.md gives the order of the calls."""
# ruff: noqa: B027

import enum
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

if TYPE_CHECKING:
    from torch import Tensor

    from ucm.store.ucmstore_v1 import UcmKVStoreBaseV1

__all__ = ["INVALID_SLOT", "UcmSparseBase", "UcmSparseMetadata", "UcmSparseRole"]

INVALID_SLOT = -1


class UcmSparseRole(enum.Enum):
    SCHEDULER = 0
    WORKER = 1


class UcmSparseMetadata:
    """What the scheduler's object tells the workers' of a step. It is pickled."""


class UcmSparseBase(ABC):
    def __init__(self, vllm_config: Any, role: UcmSparseRole) -> None:
        self._vllm_config = vllm_config
        self._role = role
        self._sparse_metadata: UcmSparseMetadata | None = None

    @property
    def role(self) -> UcmSparseRole:
        return self._role

    @property
    def options(self) -> dict[str, Any]:
        """Those under the method's name in `ucm_sparse_config`, inline or in a file."""
        from ucm._settings.config import config_of

        chosen = config_of(self._vllm_config).sparse
        return dict(chosen.options) if chosen else {}

    def shutdown(self) -> None:
        """In either role."""

    # In the scheduler.

    def bind_kv_cache_manager(self, kv_cache_manager: Any) -> None:
        """Once, before any request."""

    @abstractmethod
    def request_begin(self, request_id: str, prompt_token_ids: list[int]) -> None: ...

    def exact_tokens(self, request: Any) -> int:
        """How many of the request's leading tokens get the KV that dense attention would give them.
        No cache keeps the rest. The answer must never fall."""
        return 0

    def update_state_after_alloc(self, request: Any, num_blocks: int) -> None:
        """The request was admitted, for the first time or after a preemption."""

    def estimate_num_slots_sparsed(self, request: Any) -> int:
        """For each request in each step: the tokens that it attends to, or INVALID_SLOT for all."""
        return INVALID_SLOT

    def allocate_slots(self, kv_cache_manager: Any, request: Any, num_slots_sparsed: int) -> None:
        """If that gave a length. vLLM has made its own allocation for the step by then."""

    def build_sparse_meta(self, scheduler_output: Any) -> UcmSparseMetadata | None:
        """If it also takes `requests`, `input_batch` and `attn_metadata`, as upstream's does, it
        is called in the workers instead, before the pass."""
        return None

    def update_from_workers(self, reports: Sequence[object]) -> None:
        """What each `take_report` gave after a step, unless that was None."""

    def request_finished_in_scheduler(self, request_id: str) -> None: ...

    # In a worker.

    def register_kv_caches(self, kv_caches: Mapping[str, "Tensor"]) -> None: ...

    def bind_store(self, store: "UcmKVStoreBaseV1") -> None:
        """Once, after the caches are registered."""

    def update_states(self, scheduler_output: Any) -> None: ...

    def request_finished_in_worker(self, request_id: str) -> None: ...

    def bind_sparse_metadata(self, sparse_metadata: UcmSparseMetadata) -> None:
        """Before the step writes or loads any KV, even if it has no pass."""
        self._sparse_metadata = sparse_metadata

    def execute_begin(self, scheduler_output: Any) -> None: ...

    def attention_begin(
        self,
        query: "Tensor",
        key: "Tensor",
        value: "Tensor",
        layer_name: str,
        forward_context: Any,
        output: "Tensor | None" = None,
        phase: str | None = None,
        k_hash: "Tensor | None" = None,
        decode_ql_nope: "Tensor | None" = None,
        decode_q_pe: "Tensor | None" = None,
    ) -> tuple["Tensor", "Tensor", "Tensor", "Tensor | None"]:
        """The step's keys and values are in the cache already.

        `forward_context.attn_metadata[layer_name]` is this layer's own shallow copy. To attend to
        fewer blocks, give it a new `block_table` and new `seq_lens`, with a row's partly filled
        block last. Other layers share the old tensors, so never write to those.
        """
        return query, key, value, output

    def attention_finished(
        self,
        query: "Tensor",
        key: "Tensor",
        value: "Tensor",
        attn_output: "Tensor",
        layer_name: str,
        forward_context: Any,
        phase: str | None = None,
    ) -> None: ...

    def execute_finished(self, logits_indices: None) -> None:
        """A method cannot change which rows are sampled, so it is given none."""
        return logits_indices

    def clear_sparse_metadata(self) -> None:
        self._sparse_metadata = None

    def take_failed_requests(self) -> Collection[str]:
        """Their output of this step is discarded, and they are preempted and computed again."""
        return ()

    def take_report(self) -> object:
        """For the scheduler's object. It is pickled."""
        return None

    def before_sleep(self) -> None:
        """The KV caches are about to be unmapped: wait for any work that uses them."""

    # For UCM's own methods.

    _needs_model: ClassVar[bool] = False

    def _kv_variant(self) -> bytes:
        """Names how its attention differs from the model's, for the namespace."""
        return b""

    def _bind_model(self, model: Any) -> None:
        """Once, before any request."""

    def _attend(self, layer_name: str, query: "Tensor", metadata: Any, output: "Tensor") -> bool:
        """Whether it has filled `output` in place of vLLM's kernel."""
        return False
