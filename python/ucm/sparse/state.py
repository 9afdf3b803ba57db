"""The sparse method of this process's worker."""

from typing import Any

from ucm._errors import StoreError
from ucm._settings.config import config_of
from ucm.sparse.base import UcmSparseBase, UcmSparseRole
from ucm.sparse.factory import UcmSparseFactory

__all__ = ["ensure_ucm_sparse_initialized", "get_ucm_sparse", "has_ucm_sparse"]

_method: UcmSparseBase | None = None
_config: Any = None


def ensure_ucm_sparse_initialized(
    vllm_config: Any, role: UcmSparseRole = UcmSparseRole.WORKER
) -> None:
    """The connector calls this itself."""
    global _method, _config
    if vllm_config is _config:
        return
    ours = vllm_config.kv_transfer_config and config_of(vllm_config)
    is_wanted = ours and (ours.sparse or ours.blend)
    _method = UcmSparseFactory.create_sparse_method(vllm_config, role) if is_wanted else None
    _config = vllm_config


def has_ucm_sparse() -> bool:
    return _method is not None


def get_ucm_sparse() -> UcmSparseBase:
    if _method is None:
        raise StoreError("this process has no sparse method: set ucm_sparse_config")
    return _method
