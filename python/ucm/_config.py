"""The connector's settings, from vLLM's `kv_connector_extra_config` or the file that it names."""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import pydantic

from ucm import _config_file
from ucm._core import Settings
from ucm._errors import BadInputError
from ucm._serving_settings import KEY as SERVING_KEY
from ucm._serving_settings import ServingSettings, read_serving
from ucm._sparse_settings.choice import KEY as SPARSE_KEY
from ucm._sparse_settings.choice import Choice, read_choices
from ucm._store_settings import (
    MOONCAKE_STORE_PIPELINE,
    NFS_STORE_PIPELINE,
    STORE_KEYS,
    UNNEEDED_KEYS,
    is_registered,
    native_settings,
    own_store_settings,
    unknown_key,
)

FILE_KEY = "UCM_CONFIG_FILE"
_NAME, _CONFIG, _MODULE = "ucm_connector_name", "ucm_connector_config", "ucm_connector_module_path"
_PIPELINES = {
    "UcmPipelineStore": "Cache|Posix",
    "UcmNfsStore": NFS_STORE_PIPELINE,
    "UcmMooncakeStore": MOONCAKE_STORE_PIPELINE,
}
_UNNEEDED = {"load_only_first_rank", "enable_event_sync"}
_UNSUPPORTED = {"hit_ratio"}
# Upstream's connector overwrites these with what it learns from the engine.
_FROM_THE_ENGINE = {
    "device",
    "device_id",
    "role",
    "tensor_size",
    "tensor_size_list",
    "shard_size",
    "block_size",
    "kv_block_size",
    "io_size",
}


class Options(pydantic.BaseModel):
    """The top-level keys that are ours. docs/settings.md explains each."""

    model_config = pydantic.ConfigDict(frozen=True, coerce_numbers_to_str=True)

    chunk_tokens: int = pydantic.Field(128, ge=1, le=65536)
    hash: Literal["sha256", "md5"] = "sha256"
    weights_id: str | None = pydantic.Field(None, min_length=1)
    static_weights: bool = False
    trust_media_uuids: bool = False
    lookup_timeout_ms: int = pydantic.Field(2000, ge=1, le=86_400_000)
    hand_off_timeout_ms: int = pydantic.Field(5000, ge=1, le=86_400_000)
    persist_token_threshold: int = pydantic.Field(0, ge=0)
    load_tokens_threshold: int = pydantic.Field(0, ge=0)
    transfer_path: Literal["auto", "torch"] = "auto"
    recompute_if_faster: bool = True
    use_layerwise: bool = False
    metrics_config_path: str | None = None

    @pydantic.field_validator(
        "hash",
        "transfer_path",
        "static_weights",
        "trust_media_uuids",
        "recompute_if_faster",
        "use_layerwise",
        mode="before",
    )
    @classmethod
    def _in_any_case(cls, value: object) -> object:
        return value.strip().lower() if isinstance(value, str) else value


_TOP_KEYS = {
    "ucm_connectors",
    FILE_KEY,
    SPARSE_KEY,
    SERVING_KEY,
    *Options.model_fields,
    *_UNNEEDED,
    *_UNSUPPORTED,
}


@dataclass(frozen=True)
class ConnectorConfig:
    given: dict[str, Any]
    options: Options
    store: Settings
    file: str | None
    unneeded: list[str]
    warnings: list[str]
    sparse: Choice | None  # the method that changes attention
    blend: Choice | None
    serving: ServingSettings | None


def is_known_key(key: str) -> bool:
    return key in _TOP_KEYS or key in STORE_KEYS


def _is_flattened(text: bytes) -> bool:
    """Whether a file has keys that nest, and yet no indented line."""
    lines = text.decode(json.detect_encoding(text), errors="replace").splitlines()
    code = [line.partition("#")[0].rstrip() for line in lines]
    nests = any(re.match(r"[-\s]*ucm_\w+_config:$|ucm_connectors:\s*-", line) for line in code)
    return nests and not any(line.startswith((" ", "\t")) for line in code)


def _only_entry(entries: object) -> dict[str, Any]:
    if not entries:
        return {}
    if not (isinstance(entries, list) and len(entries) == 1 and isinstance(entries[0], dict)):
        raise BadInputError(
            f"ucm_connectors must be a list of one entry, which starts '- {_NAME}:'; "
            "for several tiers, use store_pipeline"
        )
    return dict(entries[0])


def _take_store(top: dict[str, Any], warnings: list[str]) -> tuple[str, str | None, dict[str, Any]]:
    """Removes the store's name, module and config from `top`."""
    entry = _only_entry(top.pop("ucm_connectors", None))
    # Upstream's guides also show these at the top.
    entry_keys = {_NAME, _CONFIG, _MODULE}
    entry.update({key: top.pop(key) for key in entry_keys if key in top and key not in entry})
    config = entry.get(_CONFIG)
    if _CONFIG in entry and config is None:
        config = {
            key: level.pop(key)
            for level in (entry, top)
            for key in list(level)
            if key in STORE_KEYS - _UNNEEDED
        }
        if config:
            warnings.append(
                f"the config has lost its indentation: reading {', '.join(config)} "
                f"as if indented under {_CONFIG}"
            )
    _check_keys(entry, entry_keys, "ucm_connectors")
    name = entry.get(_NAME) or "UcmPipelineStore"
    module = entry.get(_MODULE) or None
    if module and not (isinstance(module, str) and all(map(str.isidentifier, module.split(".")))):
        raise BadInputError(f"{_MODULE} is {module!r:.100}: give a name such as my_package.store")
    if not isinstance(name, str) or not (module or is_registered(name.strip())):
        raise BadInputError(
            f"{_NAME} is {name!r:.100}: give {' or '.join(_PIPELINES)}, or for a store of your "
            f"own also {_MODULE}"
        )
    if not isinstance(config, dict | None):
        raise BadInputError(f"{_CONFIG} must hold keys and values, not {config!r:.100}")
    return name.strip(), module, config or {}


def _check_keys(level: Mapping[str, Any], known: set[str], where: str) -> None:
    for key, value in level.items():
        if key not in known and key in STORE_KEYS:
            raise BadInputError(
                f"the store's key {key} has lost its indentation: indent it under {_CONFIG}"
            )
        if key not in known:
            raise unknown_key(key, known | STORE_KEYS, where)
        if key in _UNSUPPORTED and value not in (None, {}, ""):
            raise BadInputError(f"{key} is not supported by this UCM: remove it")


def _parse_options(top: Mapping[str, Any]) -> Options:
    try:
        return Options.model_validate({key: top[key] for key in top if top[key] is not None})
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        raise BadInputError(
            f"{problem['loc'][0]} is {problem['input']!r:.100}: {problem['msg'].lower()}"
        ) from None


def read_config(inline: Mapping[str, Any] | None) -> ConnectorConfig:
    if not isinstance(inline, Mapping | None):
        raise BadInputError(f"kv_connector_extra_config is a map of settings, not {inline!r:.100}")
    given = dict(inline or {})
    file = given.pop(FILE_KEY, None if given else os.environ.get(FILE_KEY) or None)
    if file is None:
        return _interpret(given, None, [])
    _check_keys(given, _TOP_KEYS, "kv_connector_extra_config")
    ignored = [f"{file} is the whole config: ignoring the inline {', '.join(given)}"]
    text = _config_file.read_bytes(file, FILE_KEY)
    try:
        return _interpret(_config_file.parse(file, text), file, ignored if given else [])
    except BadInputError as error:
        if _is_flattened(text):
            raise BadInputError(f"{file} seems to have lost its indentation: {error}") from None
        raise


def _interpret(given: dict[str, Any], file: str | None, warnings: list[str]) -> ConnectorConfig:
    top = dict(given)
    name, module, store = _take_store(top, warnings)
    _check_keys(top, _TOP_KEYS - {FILE_KEY}, str(file or "kv_connector_extra_config"))
    if name in _PIPELINES and (module or "ucm.").startswith("ucm."):
        if misplaced := sorted(store.keys() & Options.model_fields.keys()):
            raise BadInputError(f"{misplaced[0]} belongs at the top level, not under {_CONFIG}")
        settings = [("store_pipeline", _PIPELINES[name]), *native_settings(store, _FROM_THE_ENGINE)]
        unneeded = UNNEEDED_KEYS | _FROM_THE_ENGINE
    else:
        overwritten = _FROM_THE_ENGINE - {"device", "kv_block_size", "io_size"}
        settings = [*own_store_settings(name, module, store, overwritten)]
        unneeded = frozenset(overwritten)
    sparse, blend = read_choices(top.get(SPARSE_KEY))
    return ConnectorConfig(
        given=given,
        options=_parse_options(top),
        store=settings,
        file=file,
        unneeded=[*(top.keys() & _UNNEEDED), *(store.keys() & unneeded)],
        warnings=warnings,
        sparse=sparse,
        blend=blend,
        serving=read_serving(top[SERVING_KEY]) if SERVING_KEY in top else None,
    )
