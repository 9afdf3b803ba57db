"""The connector's settings, from vLLM's `kv_connector_extra_config` or the file that it names."""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import pydantic

from ucm._core import Settings
from ucm._errors import BadInputError, unknown_key
from ucm._paths import cache_home
from ucm._settings.config_file import read_config_file
from ucm._settings.names import check_names
from ucm._settings.serving import KEY as SERVING_KEY
from ucm._settings.serving import Capacity, ServingSettings, read_serving
from ucm._settings.sparse.choice import KEY as SPARSE_KEY
from ucm._settings.sparse.choice import Choice, read_choices
from ucm._settings.store import (
    MOONCAKE_STORE_PIPELINE,
    NFS_STORE_PIPELINE,
    STORE_KEYS,
    is_on,
    is_registered,
    max_age_of,
    native_settings,
    own_store_settings,
    third_party_prefixes,
    unneeded_keys,
    with_our_pipeline,
)
from ucm._settings.upstream import DIAGNOSTICS, UNNEEDED_TOP_KEYS

FILE_KEY = "UCM_CONFIG_FILE"
_NAME, _CONFIG, _MODULE = "ucm_connector_name", "ucm_connector_config", "ucm_connector_module_path"
_PIPELINES = {
    "UcmPipelineStore": "Cache|Posix",
    "UcmNfsStore": NFS_STORE_PIPELINE,
    "UcmMooncakeStore": MOONCAKE_STORE_PIPELINE,
}
_ENTRY_KEYS = {_NAME, _CONFIG, _MODULE}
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


def _in_any_case(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


_ANY_CASE = pydantic.BeforeValidator(_in_any_case)
_Flag = Annotated[bool, _ANY_CASE]


class Options(pydantic.BaseModel):
    """The top-level keys that are ours. docs/reference/settings.md explains each."""

    model_config = pydantic.ConfigDict(frozen=True)

    chunk_tokens: int = pydantic.Field(128, ge=1, le=65536)
    hash: Annotated[Literal["sha256", "md5"], _ANY_CASE] = "sha256"
    weights_id: str | None = pydantic.Field(None, min_length=1)
    static_weights: _Flag = False
    trust_media_uuids: _Flag = False
    lookup_timeout_ms: int = pydantic.Field(2000, ge=1, le=86_400_000)
    hand_off_timeout_ms: int = pydantic.Field(5000, ge=1, le=86_400_000)
    persist_token_threshold: int = pydantic.Field(0, ge=0)
    load_tokens_threshold: int = pydantic.Field(0, ge=0)
    hit_ratio: float = pydantic.Field(1, ge=0, le=1)
    transfer_path: Annotated[Literal["auto", "torch"], _ANY_CASE] = "auto"
    recompute_if_faster: _Flag = True
    use_layerwise: _Flag = False
    enable_record_traces: _Flag = False
    trace_directory: Path = pydantic.Field(default_factory=lambda: cache_home() / "traces")
    trace_capacity: Capacity = pydantic.ByteSize(256 << 20)
    enable_metrics: _Flag = True
    metrics_config_path: str | dict[str, Any] | None = pydantic.Field(
        None, validation_alias=pydantic.AliasChoices("metrics_config", "metrics_config_path")
    )


_TOP_KEYS = {
    "ucm_connectors",
    FILE_KEY,
    SPARSE_KEY,
    SERVING_KEY,
    *Options.model_fields,
    "metrics_config",
    *DIAGNOSTICS,
    *UNNEEDED_TOP_KEYS,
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


def _only_entry(entries: object) -> dict[str, Any]:
    if not entries:
        return {}
    if not (isinstance(entries, list) and len(entries) == 1 and isinstance(entries[0], dict)):
        raise BadInputError(
            f"ucm_connectors must be a list of one entry, which starts '- {_NAME}:'; "
            "for several tiers, use store_pipeline"
        )
    return dict(entries[0])


def _move(keys: Collection[str], source: dict[str, Any], target: dict[str, Any]) -> None:
    for key in [key for key in source if key in keys]:
        value = source.pop(key)
        if target.get(key) is None:
            target[key] = value
        elif value is not None and value != target[key]:
            raise BadInputError(
                f"{key} is given both inside ucm_connectors or {_CONFIG} and outside it, with "
                "different values: keep one"
            )


def _read_entry(entry: Mapping[str, Any]) -> tuple[str, str | None, dict[str, Any]]:
    """The store's name, module and config."""
    name, config = entry.get(_NAME) or "UcmPipelineStore", entry.get(_CONFIG)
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
    return name.strip(), module, dict(config or {})


def _take_store_keys(level: dict[str, Any], store: dict[str, Any]) -> None:
    _move((STORE_KEYS | _FROM_THE_ENGINE) - _TOP_KEYS, level, store)
    prefixes = third_party_prefixes(store)
    _move({key for key in level.keys() - _TOP_KEYS if str(key).startswith(prefixes)}, level, store)


def _check_keys(level: Mapping[str, Any], known: Collection[str], where: str) -> None:
    empty = None
    for key, value in level.items():
        if key not in known:
            error = unknown_key(key, {*known, *STORE_KEYS}, where)
            if empty:
                hint = f"Or it has lost its indentation under {empty}, which is empty"
                raise BadInputError(f"{error}. {hint}")
            raise error
        if value is None:
            empty = key


def _parse_options(top: Mapping[str, Any]) -> Options:
    check_names({key: top.get(key) for key in Options.model_fields})
    try:
        return Options.model_validate({key: top[key] for key in top if top[key] is not None})
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        advice = problem["msg"].removeprefix("Value error, ")
        raise BadInputError(
            f"{problem['loc'][0]} is {problem['input']!r:.100}: {advice[0].lower()}{advice[1:]}"
        ) from None


def read_config(inline: Mapping[str, Any] | None) -> ConnectorConfig:
    if not isinstance(inline, Mapping | None):
        raise BadInputError(f"kv_connector_extra_config is a map of settings, not {inline!r:.100}")
    given = dict(inline or {})
    file = given.pop(FILE_KEY, None if given else os.environ.get(FILE_KEY) or None)
    if file is None:
        return _interpret(given, None, [])
    _check_keys(given, _TOP_KEYS | _ENTRY_KEYS | STORE_KEYS, "kv_connector_extra_config")
    ignored = [f"{file} is the whole config: ignoring the inline {', '.join(given)}"]
    return _interpret(read_config_file(file, FILE_KEY), file, ignored if given else [])


_last_read: dict[str, ConnectorConfig] = {}


def config_of(vllm_config: Any) -> ConnectorConfig:
    """Read once for an engine in each process, so that its parts agree even if the file changes."""
    inline = vllm_config.kv_transfer_config.kv_connector_extra_config
    engine = repr((id(vllm_config), getattr(vllm_config, "instance_id", None), inline))
    if engine not in _last_read:
        _last_read.clear()
        _last_read[engine] = read_config(inline)
    return _last_read[engine]


class _StoreConfig(NamedTuple):
    settings: Settings
    unneeded: set[str]
    warnings: list[str]


def _built_in_store(name: str, given: Mapping[str, Any]) -> _StoreConfig:
    if misplaced := sorted(given.keys() & _TOP_KEYS - STORE_KEYS):
        raise BadInputError(f"{misplaced[0]} belongs at the top level, not under {_CONFIG}")
    stated = {
        key: value for key, value in given.items() if (key, value) != ("store_pipeline", None)
    }
    store, warnings = with_our_pipeline({"store_pipeline": _PIPELINES[name], **stated})
    unneeded = unneeded_keys(store) | (store.keys() & _FROM_THE_ENGINE)
    return _StoreConfig(native_settings(store, _FROM_THE_ENGINE), unneeded, warnings)


def _own_store(name: str, module: str | None, given: Mapping[str, Any]) -> _StoreConfig:
    overwritten = _FROM_THE_ENGINE - {"device", "kv_block_size", "io_size"}
    settings = own_store_settings(name, module, given, overwritten)
    return _StoreConfig(settings, given.keys() & overwritten, [])


def _read_store(given: Mapping[str, Any], where: str) -> _StoreConfig:
    """Its keys may stand in its config, beside that in its entry, or at the top level."""
    top = dict(given)
    listed = _only_entry(top.pop("ucm_connectors", None))
    entry = dict(listed)
    _move(_ENTRY_KEYS, top, entry)
    name, module, config = _read_entry(entry)
    _take_store_keys(entry, config)
    _take_store_keys(top, config)
    is_built_in = name in _PIPELINES and (module or "ucm.").startswith("ucm.")
    store = _built_in_store(name, config) if is_built_in else _own_store(name, module, config)
    _check_keys(listed, _ENTRY_KEYS | (listed.keys() - entry.keys()), "ucm_connectors")
    _check_keys(given, _TOP_KEYS - {FILE_KEY} | _ENTRY_KEYS | (given.keys() - top.keys()), where)
    check_names({key: config.get(key) for key, _ in store.settings})
    return store


def _interpret(given: dict[str, Any], file: str | None, warnings: list[str]) -> ConnectorConfig:
    store = _read_store(given, str(file or "kv_connector_extra_config"))
    diagnostics = {key: DIAGNOSTICS[key] for key in DIAGNOSTICS if is_on(given, key)}
    if diagnostics:
        store = _StoreConfig([("store_pipeline", "Empty")], store.unneeded, [])
    differences = [
        f"{key} is on: no KV is saved or loaded, and {rest}" for key, rest in diagnostics.items()
    ]
    implied = {"enable_record_traces": True} if "use_lite" in diagnostics else {}
    sparse, blend = read_choices(given.get(SPARSE_KEY))
    serving = read_serving(given[SERVING_KEY]) if SERVING_KEY in given else None
    max_age = max_age_of(store.settings)
    if serving and max_age and max_age < serving.cache_ttl_seconds:  # answers reveal more than KV
        serving = serving.model_copy(update={"cache_ttl_seconds": max_age})
    return ConnectorConfig(
        given=given,
        options=_parse_options(given | implied),
        store=store.settings,
        file=file,
        unneeded=sorted(given.keys() & UNNEEDED_TOP_KEYS | store.unneeded),
        warnings=[*warnings, *store.warnings, *differences],
        sparse=sparse,
        blend=blend,
        serving=serving,
    )
