"""Carries what is known of a request's sender to the engine.

Some of vLLM's routes, and its beam search, drop the fields that would carry it. So it follows the
request's task instead, and is put into whatever that task sends to the engine.
"""

import copy
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from ucm._hooks import run_around
from ucm._ids import engine_salt, tenant_tag
from ucm._settings.clients import Clients
from ucm.integration.vllm._engine.transfer_params import add_options

_SOONEST = {"low": 1, "normal": 0, "high": -1}  # of vLLM's priorities; the lower, the sooner


@dataclass
class Caller:
    tenant: str = field(default="", repr=False)  # these two as for `engine_salt`
    name: str = field(default="", repr=False)
    clients: Clients | None = None  # None for a program's own calls, which have no limits
    is_operator: bool = False
    is_opted_out: bool = False
    retention_seconds: float = 0

    def salt(self, cache_salt: str | None) -> str | None:
        return engine_salt(cache_salt, self.tenant, self.name)

    def tag(self, cache_salt: str | None) -> bytes:
        return tenant_tag(self.salt(cache_salt))

    def max_priority(self, cache_salt: str | None) -> str:
        if self.is_operator or not self.clients:
            return "urgent"
        return self.clients.limits_of(self.tag(cache_salt)).max_priority

    def follow(self, engine: Any) -> None:
        """For the rest of this task, and the tasks that it starts."""
        current.set(self)
        if engine:
            run_around(type(engine.engine_core), "add_request_async", _add_request)


current: ContextVar[Caller | None] = ContextVar("ucm_caller", default=None)


def _add_request(add: Any, client: Any, request: Any) -> Any:
    if caller := current.get():
        request = copy.copy(request)  # vLLM may send it again, and a salt is derived only once
        soonest = _SOONEST.get(caller.max_priority(request.cache_salt), request.priority)
        request.priority = max(request.priority, soonest)
        request.cache_salt = caller.salt(request.cache_salt)
        add_options(
            request,
            opts_out=caller.is_opted_out,
            is_operator=caller.is_operator,
            retention_seconds=caller.retention_seconds,
        )
    return add(client, request)
