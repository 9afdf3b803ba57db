"""SGLang's real host pools, and UCM's back end over them with no server. Runs in .venv/sglang."""

import hashlib
from collections.abc import Mapping
from typing import Any

import sgl_kernel
import torch
from sglang.srt.mem_cache import device_pool_info, memory_pool
from sglang.srt.mem_cache.hicache_storage import HiCacheStorageConfig
from sglang.srt.mem_cache.pool_host import dsa, mamba, mha, mla

from ucm._ids import namespace, tenant_tag
from ucm._inspection.model_notes import Note
from ucm._settings.config import read_config
from ucm.integration.sglang import _engine
from ucm.integration.sglang._identity import Identity
from ucm.integration.sglang.unifiedcache_store import UnifiedCacheStore

PAGE = 64
WEIGHTS = b"of no server"

sgl_kernel.register()


def attention_pool(
    layout: str, pages: int, layers: int = 3, heads: int = 2, value_channels: int = 64
) -> Any:
    device = memory_pool.MHATokenToKVPool(
        PAGE, PAGE, torch.bfloat16, heads, 64, layers, "cpu", False, value_channels
    )
    info = device.get_device_pool_infos()[0].buffer_info
    sizes = {"device_capacity_tokens": PAGE, "start_layer": 0, "end_layer": layers}
    return mha.get_mha_host_pool_cls(info)(info, pages, 0, PAGE, layout, False, **sizes)


def latent_pool(layout: str, pages: int) -> Any:
    device = memory_pool.MLATokenToKVPool(PAGE, PAGE, torch.bfloat16, 128, 32, 3, "cpu", False)
    info = device.get_device_pool_infos()[0].buffer_info
    sizes = {"device_capacity_tokens": PAGE, "start_layer": 0, "end_layer": 3}
    return mla.MLATokenToKVPoolHost(
        info, pages, 0, PAGE, layout, False, target_layer_num=3, **sizes
    )


def state_pool(layout: str, pages: int) -> Any:
    info = device_pool_info.MambaStateBufferInfo(
        temporal=torch.zeros(3, 1, 2, 16, 16), conv=(torch.zeros(3, 1, 48, 3).bfloat16(),)
    )
    return mamba.MambaPoolHost(info, pages, 0, device_capacity=1, pin_memory=False, layout=layout)


def indexer_pool(layout: str, pages: int) -> Any:
    keys = device_pool_info.IndexKeyLayout.PAGED_FP8_KEYS_WITH_SCALES
    buffers = tuple(torch.zeros(2, keys.page_bytes(PAGE), dtype=torch.uint8) for _ in range(3))
    return dsa.DSAIndexerPoolHost(
        device_pool_info.IndexKeyBufferInfo(
            page_size=PAGE, buffers=buffers, compress_ratio=1, key_layout=keys
        ),
        layer_mapping={layer: layer for layer in range(3)},
        target_device_layer_num=3,
        num_host_pages=pages + 1,
        transfer_page_size=PAGE,
        layout=layout,
        buffer_device="cpu",
        dtype=torch.bfloat16,
        pin_memory=False,
    )


def slots(pool: Any, pages: list[int]) -> Any:
    return (torch.tensor(pages)[:, None] * pool.page_size + torch.arange(pool.page_size)).flatten()


def chain(name: object, pages: int) -> list[str]:
    return [hashlib.sha256(f"{name} {page}".encode()).hexdigest() for page in range(pages)]


def storage_config(**fields: Any) -> Any:
    ranks = {f"{kind}_rank": 0 for kind in ("tp", "pp", "attn_cp")}
    sizes = {f"{kind}_size": 1 for kind in ("tp", "pp", "attn_cp")}
    flags = {"is_mla_model": False, "enable_storage_metrics": False, "is_page_first_layout": True}
    rest: dict[str, Any] = {"model_name": "model", "extra_config": {}}
    return HiCacheStorageConfig(**ranks | sizes | flags | rest | fields)


def open_backend(settings: Mapping[str, Any], pool: Any, **fields: Any) -> UnifiedCacheStore:
    identity = Identity(namespace({"weights": WEIGHTS}), Note(["model"], "bfloat16", {}))
    _engine._running = _engine.Engine(read_config(settings), identity)
    backend = UnifiedCacheStore(storage_config(**fields))
    backend.register_mem_pool_host(pool)
    return backend


def begin_chain(backend: UnifiedCacheStore, keys: list[str]) -> list[str]:
    """What the server's radix cache would tell it."""
    backend._engine.tenants.note(keys[0], tenant_tag(None))
    return keys
