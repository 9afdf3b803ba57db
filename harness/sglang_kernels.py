"""Stands in for SGLang's `sgl_kernel`, which has no build for a CPU. It is also a plug-in, which
does the copies between the device's and the host's pools with torch."""

import importlib
import os
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

os.environ["SGLANG_USE_CPU_ENGINE"] = "1"


def __getattr__(name: str) -> Callable[..., NoReturn]:
    if name.startswith("__"):
        raise AttributeError(name)

    def missing(*_: object, **__: object) -> NoReturn:
        raise NotImplementedError(f"sgl_kernel.{name} has no stand-in")

    return missing


def _backup(
    src_ptrs: Sequence[Any],
    dst_ptrs: Sequence[Any],
    src_indices: Any,
    dst_indices: Any,
    page_size: int,
) -> None:
    """A host buffer is [page, layer, token, ...], and has an equal share of the device's layers."""
    layers = len(src_ptrs) // len(dst_ptrs)
    for number, layer in enumerate(src_ptrs):
        host = dst_ptrs[number // layers]
        host[dst_indices // page_size, number % layers, dst_indices % page_size] = layer[
            src_indices
        ]


def _restore(
    src_ptrs: Sequence[Any],
    dst_ptrs: Sequence[Any],
    src_indices: Any,
    dst_indices: Any,
    layer_id: int,
    page_size: int,
) -> None:
    for host, layer in zip(src_ptrs, dst_ptrs, strict=True):
        layer[dst_indices] = host[src_indices // page_size, layer_id, src_indices % page_size]


def _unpinned(make: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *given, pin_memory=False, **options: make(*given, **options)


def register() -> None:
    torch: Any = importlib.import_module("torch")
    torch.tensor, torch.zeros = _unpinned(torch.tensor), _unpinned(torch.zeros)
    torch.Tensor.pin_memory = lambda tensor: tensor

    def module(name: str) -> dict[str, Any]:
        return vars(importlib.import_module(f"sglang.srt.mem_cache.pool_host.{name}"))

    module("common")["_cuda_host_register"] = lambda *_, **__: None
    for name in ("mha", "mla", "mamba"):
        module(name).update(
            transfer_kv_all_layer_direct_lf_pf=_backup, transfer_kv_per_layer_direct_pf_lf=_restore
        )

    # torch_native has only the absorbed form of MLA, but SGLang would give it the other.
    mla = importlib.import_module("sglang.srt.models.deepseek_common.attention_backend_handler")
    mla.AttentionBackendRegistry.register("torch_native", lambda *_: mla.AttnForwardMethod.MLA)
