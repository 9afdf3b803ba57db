"""SGLang's storage interface over UCM's store. docs/guides/sglang.md says how to use it."""

import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from sglang.srt.mem_cache.hicache_storage import (
    HiCacheStorage,
    PoolHitPolicy,
    PoolName,
    PoolTransferResult,
)
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost

from ucm._core import Blocks, Results, Store, Task, leading_successes
from ucm._errors import BadInputError, StoreError
from ucm._ids import namespace
from ucm._inspection.descriptions import as_json, pick
from ucm._inspection.erasure_logs import ErasureWatch
from ucm._inspection.lost_hits import leave_note
from ucm._inspection.model_notes import OR
from ucm._inspection.purges import purge_namespace
from ucm._inspection.reports import timeout_of
from ucm._inspection.upkeep import Upkeep
from ucm._metrics import registry
from ucm._native import ID_BYTES
from ucm._rate_limit import warn_limited
from ucm._settings.store import key_ids
from ucm.integration.sglang._chains import UseTimes
from ucm.integration.sglang._engine import running
from ucm.integration.sglang._metrics import HitStats, publish_until
from ucm.integration.sglang._pools import Pages, pages_of
from ucm.logger import init_logger

__all__ = ["UnifiedCacheStore"]

logger = init_logger(__name__)

T = TypeVar("T")

_KV = str(PoolName.KV)
_SMALL_PAGE_TOKENS = 16
_RANK_FIELDS = ("pp_rank", "pp_size", "attn_cp_rank", "attn_cp_size", "dcp_rank", "dcp_size")
_POOL_FIELDS = (
    "layout",
    "dtype",
    "page_size",
    "start_layer",
    "end_layer",
    "head_group_num",
    "storage_format_tag",
)


class _Pool(NamedTuple):
    pages: Pages
    mask: NDArray[np.uint8]  # makes a key into the id of this rank's page of this pool


def _or_else(miss: T, call: Callable[[], T]) -> T:
    """An exception would end one of SGLang's threads, and the other ranks would wait for it."""
    try:
        return call()
    except Exception as error:
        warn_limited(logger, "a call from SGLang failed, and counts as a miss: %r", error)
        return miss


def _prefix(extra_info: Any) -> list[str]:
    return getattr(extra_info, "prefix_keys", None) or []


def _restorable(found: NDArray[np.bool_], transfer: Any) -> set[int]:
    """The lengths of prefix at which a side pool has all that it needs."""
    if transfer.hit_policy == PoolHitPolicy.TRAILING_PAGES:
        ends, missing = np.arange(1, len(found) + 1), np.cumsum([0, *~found])
        starts = np.maximum(ends - max(len(transfer.keys or ()), 1), 0)
        return set(ends[missing[ends] == missing[starts]].tolist())
    step = max(transfer.block_pages, 1) if transfer.hit_policy == PoolHitPolicy.BLOCK_GROUPS else 1
    whole = int(np.cumprod(found[step - 1 :: step]).sum())
    return set(range(step, whole * step + 1, step))


class UnifiedCacheStore(HiCacheStorage):
    """Each page of each host pool is one record."""

    rank_keyed_mha_drafts = True

    def __init__(self, storage_config: Any, context: object = None) -> None:
        self._engine, self._ranks = running(), storage_config
        self._pools: dict[str, _Pool | None] = {}
        self._times = UseTimes()
        self._is_first_rank = not any(
            pick(storage_config, ("tp_rank", "pp_rank", "attn_cp_rank")).values()
        )
        storage_config.extra_config["interface_v1"] = 1  # SGLang reads it once this returns
        config = self._engine.config
        with ExitStack() as cleanup:
            upkeep = Upkeep(config)
            cleanup.callback(upkeep.close)
            self._store = Store([*config.store, ("device", "host")])
            cleanup.callback(self._store.close)
            (upkeep.start if self._engine.is_first_on_host else upkeep.close)()
            watch = ErasureWatch(config.store, self._engine.tenants.note_erasures, at_home=True)
            cleanup.callback(watch.close)
            self._cleanup = cleanup.pop_all()

    def close(self) -> None:
        self._cleanup.close()

    def register_mem_pool_host(self, mem_pool_host: Any) -> None:
        self.register_mem_host_pool_v2(mem_pool_host, _KV)
        tokens, engine, ranks = mem_pool_host.page_size, self._engine, self._ranks
        self._stats = HitStats(self._store, tokens * self._is_first_rank)
        closed = threading.Event()
        self._cleanup.callback(closed.set)
        worker = (ranks.dp_rank * ranks.pp_size + ranks.pp_rank) * ranks.tp_size + ranks.tp_rank
        publish_until(closed, engine.config.options, engine.served_name, str(worker))
        if self._is_first_rank and tokens < _SMALL_PAGE_TOKENS:
            logger.warning("each page is a record, so small pages are slow: add --page-size 64")
        if self._is_first_rank and engine.identity:
            keying = {
                "page size": str(tokens),
                "host layout": mem_pool_host.layout,
                "tensor-parallel size": str(1 if ranks.is_rank_replicated else ranks.tp_size),
                "pipeline-parallel size": str(ranks.pp_size),
                "encryption": OR.join(f"key {id}" for id in key_ids(engine.config.store)) or "off",
            }
            note = replace(engine.identity.note, keying=keying)
            leave_note(engine.config.store, engine.identity.namespace, note, explains=True)

    def register_mem_host_pool_v2(self, host_pool: Any, host_pool_name: str) -> None:
        name, ranks, identity = str(host_pool_name), self._ranks, self._engine.identity
        if not (pages := pages_of(host_pool)):
            self._pools[name] = None
            return
        is_draft = name in (PoolName.DRAFT, PoolName.DRAFT_SWA)
        is_split = name == PoolName.MAMBA or (
            is_draft and isinstance(host_pool, MHATokenToKVPoolHost)
        )
        share = ("tp_rank", "tp_size") if is_split or not ranks.is_rank_replicated else ()
        facts = {
            "pool": [name, type(host_pool).__qualname__, pages.format],
            "stored as": ranks.model_name.rpartition("dtype_")[2],
            **pick(host_pool, _POOL_FIELDS),
            **pick(ranks, (*share, *_RANK_FIELDS)),
        }
        mask = namespace({"engine": identity.namespace if identity else b"", "": as_json(facts)})
        self._pools[name] = _Pool(pages, np.frombuffer(mask, np.uint8))

    def _blocks(self, pool: _Pool, keys: Sequence[str], used_at_ns: int, at: int = 0) -> Blocks:
        digests = np.frombuffer(bytes.fromhex("".join(keys)), np.uint8).reshape(-1, 32)
        return Blocks((digests[:, :ID_BYTES] ^ pool.mask).tobytes(), at, used_at_ns)

    def _in_time(self, lookup: Task) -> tuple[Results, bool]:
        if is_late := not lookup.wait(self._engine.config.options.lookup_timeout_ms / 1000):
            lookup.cancel()
        return lookup.results(), is_late

    def _exists(self, keys: list[str], transfers: Sequence[Any], info: Any) -> Any:
        request = (getattr(info, "extra_info", None) or {}).get("request_id")
        query, prefix = f"{request} {keys[-1]}", _prefix(info)
        earlier = self._times.find(query)  # SGLang asks again while a request waits
        used_at_ns, hits = self._times.note([*keys, query], earlier), len(keys)
        if not self._engine.identity:
            self._stats.miss("unusable", len(keys) * (not earlier))
            return PoolTransferResult(0, {}, [])
        if pool := self._pools[_KV]:
            # The prefix that SGLang has itself is in use too, and must outlast what follows it.
            chain = self._blocks(pool, prefix + keys, used_at_ns)
            results, is_late = self._in_time(self._store.lookup_prefix(pool.pages.layout, chain))
            if (hits := leading_successes(results) - len(prefix)) < 0 and not is_late:
                rest = chain.cut(len(prefix), len(chain))
                results, is_late = self._in_time(self._store.lookup_prefix(pool.pages.layout, rest))
                hits = leading_successes(results)
            hits = max(hits, 0)
            if not earlier:
                self._stats.note_lookup(chain, len(prefix) + hits, is_late)
        by_pool, lengths = {_KV: hits}, set(range(1, hits + 1))
        for transfer in transfers if hits else ():
            if pool := self._pools[transfer.name]:
                chain = self._blocks(pool, prefix + keys[:hits], used_at_ns)
                results, _ = self._in_time(self._store.lookup(pool.pages.layout, chain))
                own = _restorable(results[len(prefix) :] >= 0, transfer)
                by_pool[transfer.name] = max(own, default=0)
                lengths &= own
        usable = max(lengths, default=0)
        self._stats.miss("no_state", (hits - usable) * (not earlier))
        return PoolTransferResult(usable, by_pool, sorted(lengths))

    def _move(self, name: str, keys: list[str], indices: Any, info: Any, saves: bool) -> list[bool]:
        identity, prefix, pool = self._engine.identity, _prefix(info), self._pools[name]
        tenant = self._engine.tenants.of((prefix or keys)[0])
        if not identity or not pool or (saves and tenant is None):
            return [saves or bool(identity)] * len(keys)  # SGLang logs each save that fails
        if len(indices) != len(keys) * pool.pages.span:
            raise BadInputError(f"{len(keys)} pages of {name} came with {len(indices)} slots")
        earlier = self._times.find(keys[0], *prefix[-1:])
        used_at_ns = self._times.note(keys[-1:] if earlier else keys, earlier)
        if saves and prefix and not earlier:  # SGLang had so much of it that it asked for none
            chain = self._blocks(pool, prefix + keys, used_at_ns)
            self._in_time(self._store.lookup_prefix(pool.pages.layout, chain))
        blocks = replace(
            self._blocks(pool, keys, used_at_ns, len(prefix)),
            namespace=identity.namespace,
            tenant=tenant or bytes(ID_BYTES),
        )
        start, move = (
            (self._store.dump, pool.pages.save) if saves else (self._store.load, pool.pages.load)
        )
        results = move(lambda layout, memory: start(layout, blocks, memory), indices)
        if failed := int((results < 0).sum()):
            registry.update(*(("failed_save_blocks", failed) if saves else ("failed_loads", 1)))
        if name == _KV and not saves:
            self._stats.note_load(results)
        succeeded: list[bool] = (results >= 0).tolist()
        return succeeded

    def _try(self, name: str, keys: list[str], indices: Any, info: Any, saves: bool) -> list[bool]:
        if not keys:
            return []
        return _or_else([False] * len(keys), lambda: self._move(name, keys, indices, info, saves))

    def _try_each(self, transfers: Sequence[Any], info: Any, saves: bool) -> dict[str, list[bool]]:
        results: dict[str, list[bool]] = {each.name: [] for each in transfers}
        for each in transfers:
            results[each.name] += self._try(each.name, each.keys, each.host_indices, info, saves)
        return results

    def batch_exists_v2(
        self, keys: list[str], pool_transfers: list[Any] | None = None, extra_info: Any = None
    ) -> Any:
        miss, transfers = PoolTransferResult(0, {}, []), pool_transfers or ()
        return _or_else(miss, lambda: self._exists(keys, transfers, extra_info)) if keys else miss

    def batch_exists(self, keys: list[str], extra_info: Any = None) -> int:
        return int(self.batch_exists_v2(keys, None, extra_info).kv_hit_pages)

    def exists(self, key: str) -> bool:
        return self.batch_exists([key]) == 1

    def batch_get_v1(
        self, keys: list[str], host_indices: torch.Tensor, extra_info: Any = None
    ) -> list[bool]:
        return self._try(_KV, keys, host_indices, extra_info, saves=False)

    def batch_set_v1(
        self, keys: list[str], host_indices: torch.Tensor, extra_info: Any = None
    ) -> list[bool]:
        return self._try(_KV, keys, host_indices, extra_info, saves=True)

    def batch_get_v2(self, transfers: list[Any], extra_info: Any = None) -> dict[str, list[bool]]:
        return self._try_each(transfers, extra_info, saves=False)

    def batch_set_v2(self, transfers: list[Any], extra_info: Any = None) -> dict[str, list[bool]]:
        return self._try_each(transfers, extra_info, saves=True)

    def clear(self) -> None:
        """SGLang reports success whatever happens here, so refusing would mislead."""
        settings, identity = self._engine.config.store, self._engine.identity
        if not identity:
            raise StoreError("UCM no longer knows which model's KV to remove: run `ucm purge`")
        self._store.flush().wait(timeout_of(settings))
        if self._engine.is_first_on_host:
            purge_namespace(settings, identity.namespace)

    def _copying(self, *_: object, **__: object) -> NoReturn:
        raise NotImplementedError("UCM has only the zero-copy calls, which end in _v1 and _v2")

    get = set = batch_get = batch_set = _copying
