"""What clients may claim."""

import re
from collections.abc import Mapping
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import Field

from ucm._errors import BadInputError, unknown_key
from ucm._ids import layer_tenant_tag
from ucm._settings.serving import MAX_SECONDS, Checked

KEY = "clients"

_Share = Annotated[float, Field(ge=0, le=0.5)]


class Limits(Checked):
    """One tenant's. docs/reference/settings.md explains each."""

    max_pin_seconds: float = Field(default=3600, ge=0, le=MAX_SECONDS)
    max_pin_share: _Share = 0.1
    max_priority: Literal["low", "normal", "high", "urgent"] = "urgent"

    @classmethod
    def _unknown(cls, key: str) -> BadInputError:
        return unknown_key(key, cls.model_fields, KEY)


class Clients(Limits):
    total_pin_share: _Share = 0.25
    tenants: dict[str, Limits] = Field(default_factory=dict)

    def limits_of(self, tag: bytes) -> Limits:
        return self._by_tag.get(tag, self)

    @cached_property
    def _by_tag(self) -> dict[bytes, Limits]:
        return {
            _tag_of(name): self.model_copy(update=own.model_dump(exclude_unset=True))
            for name, own in self.tenants.items()
        }


def _tag_of(name: str) -> bytes:
    """A `tenant_header`'s value may be any hex, so a tag has a prefix."""
    if not name.startswith("tag:"):
        return layer_tenant_tag(name)
    if not re.fullmatch("tag:[0-9a-fA-F]{32}", name):
        raise BadInputError(f"{KEY}.tenants has {name!r:.60}: a tag is 32 hexadecimal digits")
    return bytes.fromhex(name.removeprefix("tag:"))


def read_clients(value: Any) -> Clients:
    if not isinstance(value, Mapping | None):
        raise BadInputError(f"{KEY} is {value!r:.100}: give keys and values")
    clients = Clients(**{str(key): item for key, item in (value or {}).items() if item is not None})
    for name in clients.tenants:
        _tag_of(name)
    return clients
