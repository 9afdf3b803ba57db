"""Namespaces and block ids (include/ucm/key.h)."""

import ctypes
import enum
import re
import sys
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ucm import _native
from ucm._errors import BadInputError

HASHES = {"sha256": 0, "md5": 1}
_SLICE_TOKENS = 2048
_LAYER_SALT = re.compile("ucm-tenant-([0-9a-f]{32})-[0-9a-f]{32}")


class ExtraKind(enum.IntEnum):
    SALT = 1
    ADAPTER = 2
    MEDIA = 3
    EMBEDDINGS = 4
    TOKEN_MASK = 5


@dataclass(frozen=True)
class Extra:
    """An input other than token ids. An array has a row for each token from `token` on."""

    kind: ExtraKind
    data: bytes | NDArray[np.uint8]
    token: int = 0


def namespace(fields: Mapping[str, bytes], hash_name: str = "sha256") -> bytes:
    entries = [
        _native.Field(name.encode(), data, len(data)) for name, data in sorted(fields.items())
    ]
    digest = ctypes.create_string_buffer(_native.ID_BYTES)
    table = (_native.Field * len(entries))(*entries)
    _native.check(_native.namespace(HASHES[hash_name], table, len(entries), digest))
    return digest.raw


def tenant_tag(cache_salt: str | None) -> bytes:
    """What a tenant's records carry in place of its salt. Zeros stand for no tenant."""
    if not cache_salt:
        return bytes(_native.ID_BYTES)
    if derived := _LAYER_SALT.fullmatch(cache_salt):
        return bytes.fromhex(derived[1])
    return namespace({"cache salt": cache_salt.encode(errors="surrogatepass")})


def layer_tenant_tag(name: str) -> bytes:
    """Of a request-layer tenant: `name` is its `tenant_header`'s value, or else its API key."""
    return namespace({"tenant": name.encode(errors="surrogatepass")})


def engine_salt(cache_salt: str | None, tenant: str = "", name: str = "") -> str | None:
    """The salt that a client's request has in the engine. `tenant` is all that tells a
    request-layer tenant from others, and `name` is as for its tag.

    A client's own salt that looks derived is derived again, so that it reaches no tenant's KV.
    """
    if not tenant and not _LAYER_SALT.fullmatch(cache_salt or ""):
        return cache_salt
    texts = {"tenant": tenant, "cache salt": cache_salt or ""}
    digest = namespace({key: text.encode(errors="surrogatepass") for key, text in texts.items()})
    tag = layer_tenant_tag(name or tenant) if tenant else digest
    return f"ucm-tenant-{tag.hex()}-{digest.hex()}"


def _native_extra(extra: Extra) -> _native.Extra:
    if isinstance(extra.data, bytes):
        data, row_bytes = np.frombuffer(extra.data, np.uint8), 0
    else:
        data, row_bytes = extra.data, extra.data.shape[1]
    if not data.flags.c_contiguous:
        raise BadInputError("an extra's rows must be contiguous")
    return _native.Extra(extra.kind, row_bytes, extra.token, data.ctypes.data, data.nbytes)


def as_words(tokens: Sequence[int], first: int = 0, end: int = sys.maxsize) -> "array[int]":
    """A slice visits each number's object three times, so it is kept within the CPU's cache."""
    words, end = array("I"), min(end, len(tokens))
    try:
        for at in range(first, end, _SLICE_TOKENS):
            part = tokens[at : min(at + _SLICE_TOKENS, end)]
            words.fromlist(part if isinstance(part, list) else list(part))
    except (OverflowError, TypeError) as error:
        raise BadInputError(f"token ids are whole numbers below 2^32: {error}") from None
    return words


def block_ids(
    parent: bytes,
    tokens: Sequence[int],
    block_tokens: int,
    *,
    first_token: int = 0,
    extras: Sequence[Extra] = (),
    lookahead: int = 0,
    hash_name: str = "sha256",
) -> bytes:
    """The ids of the whole blocks in `tokens`, joined."""
    if not 0 < block_tokens < 2**32:
        raise BadInputError(f"a block cannot hold {block_tokens} tokens")
    words = tokens if isinstance(tokens, array) and tokens.typecode == "I" else as_words(tokens)
    here = range(first_token, first_token + len(words))
    extras = [each for each in extras if each.token in here or not isinstance(each.data, bytes)]
    prompt = _native.Prompt(
        size=ctypes.sizeof(_native.Prompt),
        parent=_native.as_id(parent),
        first_token=first_token,
        tokens=words.buffer_info()[0],
        token_count=len(words),
        extras=(_native.Extra * len(extras))(*map(_native_extra, extras)) if extras else None,
        extra_count=len(extras),
        block_tokens=block_tokens,
        lookahead=lookahead,
        hash=HASHES[hash_name],
    )
    capacity = len(words) // block_tokens
    ids = ctypes.create_string_buffer(capacity * _native.ID_BYTES)
    count = _native.check(_native.block_ids(prompt, ids, capacity))
    return ids.raw[: count * _native.ID_BYTES]


def split_ids(ids: bytes) -> list[bytes]:
    return [ids[at : at + _native.ID_BYTES] for at in range(0, len(ids), _native.ID_BYTES)]
