"""An engine's settings: as bytes for its namespace, and as words for its note."""

import dataclasses
import hashlib
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

_PROVENANCE = {"_name_or_path", "name_or_path", "_commit_hash", "transformers_version"}
# An engine may size or choose these kinds of RoPE by the length that it serves.
_LENGTH_DEPENDENT_ROPE = ('"longrope"', '"su"', '"dynamic"')
# Any other text may be a path, an address or a secret, and is noted as a digest.
_HARMLESS_TEXT = re.compile(r".*(dtype|_type|_impl|layout|method|quantization|hidden_act)")
_MAX_ENTRIES, _MAX_KEYS, _MAX_DEPTH = 300, 128, 4  # keep a note small, whatever the config
_NAMES = {"cache_dtype": "KV cache dtype"}


def _plain(value: Any) -> Any:
    """As JSON that is the same in every process; or else its repr, which at worst misses."""
    if hasattr(value, "to_dict"):
        return _plain(value.to_dict())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return _plain(vars(value))
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items() if key not in _PROVENANCE}
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if hasattr(value, "tolist"):  # an array's repr leaves values out
        return _plain(value.tolist())
    return value if isinstance(value, str | int | float | None) else repr(value)


def as_json(value: Any) -> bytes:
    return json.dumps(_plain(value), sort_keys=True).encode()


def pick(config: Any, names: Iterable[str]) -> dict[str, Any]:
    return {name: getattr(config, name, None) for name in names}


def has_length_dependent_rope(hf_config: Any) -> bool:
    described = as_json(hf_config)
    return any(kind.encode() in described for kind in _LENGTH_DEPENDENT_ROPE)


def short_digest(value: bytes) -> str:
    return f"#{hashlib.sha256(value).hexdigest()[:8]}"


def _entries(name: str, value: Any, depth: int = 0) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict) and len(value) <= _MAX_KEYS and depth < _MAX_DEPTH:
        for key, item in value.items():
            word = (
                key
                if re.fullmatch(r"\w{1,40}", key, re.ASCII)
                else short_digest(ascii(key).encode())
            )
            yield from _entries(f"{name}.{word}".lstrip("."), item, depth + 1)
    elif isinstance(value, int | float):
        yield name, json.dumps(value)[:40]
    elif isinstance(value, str) and _HARMLESS_TEXT.fullmatch(name):
        yield _NAMES.get(name, name), ascii(value.removeprefix("torch."))[1:-1][:40]
    elif value is not None:
        yield name, short_digest(json.dumps(value).encode())


def flatten(field: bytes, prefix: str = "") -> dict[str, str]:
    facts = json.loads(field)
    if facts.get("text_config") == facts.get("config"):
        facts.pop("text_config", None)
    facts = dict(sorted(facts.items(), key=lambda each: isinstance(each[1], dict)))  # flags first
    return dict(itertools.islice(_entries(prefix, facts), _MAX_ENTRIES))
