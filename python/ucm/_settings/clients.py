"""What clients may claim, and the key that tells the operator from them."""

import os
import re
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from ucm._errors import BadInputError, unknown_key
from ucm._ids import layer_tenant_tag
from ucm._settings.serving import MAX_SECONDS, Checked

KEY = "clients"
OPERATOR_KEY_VARIABLE = "UCM_OPERATOR_KEY"
OPERATOR_KEY_HEADER = "X-UCM-Operator-Key"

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
            tag_of(name): self.model_copy(update=own.model_dump(exclude_unset=True))
            for name, own in self.tenants.items()
        }


def tag_of(name: str) -> bytes:
    """From a tag in hex, or from a `tenant_header`'s value, which may look like one."""
    if tag := re.fullmatch("tag:([0-9a-f]{32})", name):
        return bytes.fromhex(tag[1])
    return layer_tenant_tag(name)


def read_clients(value: Any) -> Clients:
    if not isinstance(value, Mapping | None):
        raise BadInputError(f"{KEY} is {value!r:.100}: give keys and values")
    return Clients(**{str(key): item for key, item in (value or {}).items() if item is not None})


def read_operator_key(file: str | Path | None) -> str | None:
    """No message shows it."""
    try:
        text = Path(file).expanduser().read_text("latin-1") if file else None
    except OSError as error:
        raise BadInputError(
            f"cannot read the operator's key from {file} ({error.strerror}): check the path"
        ) from None
    if text is None and not (text := os.environ.get(OPERATOR_KEY_VARIABLE)):
        return None
    if not re.fullmatch("[!-~]{16,1024}", key := text.strip()):
        raise BadInputError(
            f"the operator's key in {file or OPERATOR_KEY_VARIABLE} must be 16 to 1,024 ASCII "
            "characters with no space: make one with `openssl rand -hex 32`"
        )
    return key
