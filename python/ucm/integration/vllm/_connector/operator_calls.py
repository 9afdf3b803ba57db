"""What an API server's routes for the operator ask of an engine."""

import math
import time
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

import msgspec
import numpy as np
from vllm import SamplingParams
from vllm.lora.request import LoRARequest
from vllm.v1.engine.core import EngineCore
from vllm.v1.request import Request

from ucm._background import in_background
from ucm._prefix.groups import Kind
from ucm._prefix.scheduler.pins import Pin
from ucm._prefix.scheduler.scheduler import Scheduler
from ucm._prefix.scheduler.search import Search
from ucm.integration.vllm._engine import internals
from ucm.integration.vllm._identity.chains import Chains, RequestChain

CALL = "ucm_operator_call"  # an API server may call any method of the engine core by name

Reply = dict[str, Any]

_latest: list["weakref.ref[OperatorCalls]"] = []  # a server's process has one engine


def _call(core: Any, name: str, arguments: Any) -> Reply | Future[Reply]:
    method: Callable[..., Reply] = getattr(_latest[0](), name)
    return method(core, **arguments)


def _described(pin: Pin) -> Reply:
    seconds = max(0, pin.until - time.monotonic())
    return {
        "id": pin.id,
        "tag": pin.holder.tag.hex(),
        "by": "operator" if pin.holder.is_operator else "client",
        "tokens": pin.tokens,
        "bytes": sum(record.size for record in pin.records),
        "seconds_left": None if math.isinf(seconds) else round(seconds, 1),
    }


class OperatorCalls:
    """They run on the scheduler's thread, between steps."""

    def __init__(self, scheduler: Scheduler, chains: Chains, tiers: Sequence[str]) -> None:
        self._scheduler, self._chains, self._tiers = scheduler, chains, tiers
        _latest[:] = [weakref.ref(self)]
        setattr(EngineCore, CALL, _call)

    def list_pins(self, _core: Any) -> Reply:
        return {"pins": list(map(_described, self._scheduler.pins.all()))}

    def drop_pins(self, _core: Any, pin_id: str | None, tag: str | None) -> Reply:
        def is_chosen(pin: Pin) -> bool:
            return pin_id in (None, pin.id) and tag in (None, pin.holder.tag.hex())

        return {"dropped": self._scheduler.pins.release_if(is_chosen)}

    def look_up(
        self, core: Any, tokens: list[int], cache_salt: str | None, adapter: object
    ) -> Reply | Future[Reply]:
        lora = msgspec.convert(adapter, LoRARequest) if adapter else None
        request = Request(
            "ucm-lookup",
            tokens,
            SamplingParams(),
            None,
            lora_request=lora,
            cache_salt=cache_salt,
            block_hasher=core.request_block_hasher,
        )
        namespace, ids = self._scheduler.namespace, None
        if not lora or self._chains.adapters.knows(lora):
            ids = RequestChain(self._chains, namespace, request).ids(len(tokens))
        if ids is None:
            return {"error": "the engine has not read this adapter yet: send it a request first"}
        own = internals.own_hit(core.scheduler.kv_cache_manager, request)
        search = self._scheduler.search_for(ids, len(tokens))
        return in_background(lambda: {"vllm_tokens": own, **self._found_by(search)})

    def _found_by(self, search: Search) -> Reply:
        """A block counts for the lowest tier that any group needs for it."""
        hit = search.finish(self._chains.options.lookup_timeout_ms / 1000)
        lowest = np.zeros(hit.tokens, np.int32)
        for group, run in self._scheduler.planner.cost.runs(hit, 0):
            tiers = hit.tiers[group.number][run.start : run.stop].repeat(group.block_tokens)
            is_paged = group.kind is Kind.FULL
            lowest = np.maximum(lowest, tiers if is_paged else tiers.max(initial=0))
        counts = np.bincount(lowest, minlength=len(self._tiers)).tolist()
        return {
            "ucm_tokens": hit.tokens,
            "tiers": dict(zip(self._tiers, counts, strict=True)),
            "timed_out": bool(hit.gap.is_unanswered),
        }
