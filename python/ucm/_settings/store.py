"""From a store's config, in upstream's words, to the C library's settings.

Only the keys are checked here. The C library, or the bridge to Mooncake, parses the values.
"""

import ctypes
import itertools
import os
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from ucm import _native
from ucm._bridge.settings import CHECK_ONLY_KEY, MOONCAKE_KEYS, OWN_STORE_KEY, OwnStore
from ucm._core import Settings
from ucm._errors import BadInputError, unknown_key
from ucm._settings.upstream import (
    HEALTH_KEYS,
    SUBSTITUTES,
    UNNEEDED_STORE_KEYS,
    UNSUPPORTED_PIPELINES,
)
from ucm.logger import init_logger
from ucm.store.factory_v1 import UcmConnectorFactoryV1

logger = init_logger(__name__)

NFS_STORE_PIPELINE = "Cache|NFS"
MOONCAKE_STORE_PIPELINE = "Cache|Mooncake"

_NATIVE_KEYS = frozenset(
    key.decode() for key in itertools.takewhile(bool, map(_native.setting_key, itertools.count()))
)
_CACHE_KEYS = {key for key in _NATIVE_KEYS if key.startswith("cache_")} | {
    "encryption_key_file",
    "max_age",
    "tenant_quota",
    "unique_id",
    "share_with_group",
    "timeout_ms",
    "cpu_affinity_cores",
}
_DIRECTORY_LISTS = {"storage_backends", "nfs_storage_backends", "ds3fs_storage_backends"}
_PATHS = {key for key in _NATIVE_KEYS if key.endswith(("_directory", "_file"))}
_SAFEGUARDS = {"encryption_key_file", "max_age", "tenant_quota"}  # a blank must not turn one off
_CODECS = ("none", "lossless", "int8", "k6v4")
_BUILT_IN_TIERS = {"cache", "posix", "nfs", "ds3fs", "s3", "valkey", "mooncake", "empty"}
_OLDER_NAMES = {
    "use_direct": "io_direct",
    "stream_number": "posix_data_trans_concurrency",
    "transferStreamNumber": "posix_data_trans_concurrency",
}
_BYPASS_KEY = "cache_load_backend_only"
STORE_KEYS = _NATIVE_KEYS | MOONCAKE_KEYS | {*_OLDER_NAMES, _BYPASS_KEY} | UNNEEDED_STORE_KEYS


def log_unneeded(keys: Iterable[str]) -> None:
    if names := ", ".join(sorted(keys)):
        logger.info("accepted, but with no effect in this UCM: %s", names)


def _shown(key: str, value: object) -> str:
    may_be_secret = key in ("valkey_url", "valkey_password_file")
    return f"that {type(value).__name__}" if may_be_secret else f"{value!r:.100}"


def _text(key: str, value: object) -> str:
    if isinstance(value, float):
        return f"{value:.12f}"
    if isinstance(value, os.PathLike):
        value = os.fsdecode(value)
    if not isinstance(value, str | int) or "\0" in str(value):
        raise BadInputError(f"{key} cannot be {_shown(key, value)}: give one number, word or path")
    return str(value).strip()


def is_on(config: Mapping[str, Any], key: str) -> bool:
    word = "false" if config.get(key) is None else _text(key, config[key]).lower()
    if word not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise BadInputError(f"{key} is {config[key]!r:.100}: give true or false")
    return word in ("true", "yes", "on", "1")


def _path(key: str, text: str) -> str:
    """Refuses what would otherwise become a directory with that very name."""
    path = os.path.expanduser(text)
    if re.search(r"^[~$]|,\s*[/~]", path):
        raise BadInputError(
            f"{key} is {_shown(key, text)}: write the path out, and give several as a list"
        )
    return path


def _values(key: str, value: object) -> list[str]:
    many = isinstance(value, list | tuple)
    texts = [_text(key, item) for item in (value if isinstance(value, list | tuple) else [value])]
    if key in _DIRECTORY_LISTS:
        if any(re.match("(valkey|redis)s?://", text, re.IGNORECASE) for text in texts):
            raise BadInputError(f"{key} has a server's address: give that in valkey_url")
        paths = texts if many else [*filter(None, map(str.strip, re.split(":(?!//)", texts[0])))]
        return [_path(key, path) for path in paths or [""]]
    if key == "cpu_affinity_cores":
        return [",".join(texts)] if texts else []
    text = _text(key, value)
    return [_path(key, text) if key in _PATHS else text]


def _stages(config: Mapping[str, Any]) -> list[str]:
    return [stage.strip() for stage in str(config.get("store_pipeline") or "").split("|")]


def is_registered(name: str) -> bool:
    return name in UcmConnectorFactoryV1._registry


def with_our_pipeline(config: Mapping[str, Any]) -> tuple[Mapping[str, Any], list[str]]:
    """Replaces a pipeline that only upstream has, and gives a warning of what differs."""
    stages = _stages(config)
    names = {name.lower(): name for name in (*SUBSTITUTES, *UNSUPPORTED_PIPELINES)}
    name = names.get("|".join(stages).lower())
    may_be_users_own = config.get("tier_directory") or any(map(is_registered, stages))
    if not name or may_be_users_own:
        return config, []
    if name not in SUBSTITUTES:
        raise BadInputError(
            f"store_pipeline is {name}, which this UCM does not have: give Cache|Mooncake for "
            "memory that hosts share, Cache|NFS or Cache|S3 for storage, or Cache for one host"
        )
    ours, difference = SUBSTITUTES[name]
    replaced = {**config, "store_pipeline": ours}
    if "Compress" in name:
        is_exact = str(replaced.pop("compress_ratio", None)) == "32"  # upstream's for none
        if replaced.get("compression") is None:
            replaced["compression"] = "lossless" if is_exact else "int8"
        difference = difference.format(compression=replaced["compression"])
    return replaced, [f"store_pipeline {name} runs as {ours}: {difference}"]


def lossy_codec(settings: Settings) -> str | None:
    codec = str(dict(settings).get("compression")).lower()
    return codec if codec in _CODECS[2:] else None


def max_age_of(settings: Settings) -> float | None:
    """In seconds. None too for a value that the store will refuse."""
    seconds: float = _native.parse_seconds(os.fsencode(dict(settings).get("max_age", "")))
    return seconds if seconds >= 1 else None


def key_ids(settings: Settings) -> list[str]:
    """Of the encryption keys, the current one first. None for a file that the store will refuse."""
    ids = (ctypes.c_uint64 * 2)()
    count = _native.key_ids(os.fsencode(dict(settings).get("encryption_key_file", "")), ids)
    return [each.to_bytes(6, "little").hex() for each in ids[: max(count, 0)]]


def third_party_prefixes(config: Mapping[str, Any]) -> tuple[str, ...]:
    """Those tiers check their own keys."""
    tiers = {stage.lower() for stage in _stages(config)}
    return tuple(f"{tier}_" for tier in tiers - _BUILT_IN_TIERS if tier)


def is_third_party_key(key: str) -> bool:
    """Of those that have been translated."""
    return key not in _NATIVE_KEYS | MOONCAKE_KEYS and key != OWN_STORE_KEY


def unneeded_keys(config: Mapping[str, Any]) -> set[str]:
    prefixes = third_party_prefixes(config)
    return {key for key in config.keys() & UNNEEDED_STORE_KEYS if not key.startswith(prefixes)}


def native_settings(config: Mapping[str, Any], callers_keys: Collection[str] = ()) -> Settings:
    """Leaves out `callers_keys`, those that UCM does not need, and those without a value."""
    for stage in _stages(config):
        if stage.lower() not in _BUILT_IN_TIERS and is_registered(stage):
            return own_store_settings(stage, None, config, callers_keys)
    return _translated(config, callers_keys)


def own_store_settings(
    name: str, module_path: str | None, config: Mapping[str, Any], callers_keys: Collection[str]
) -> Settings:
    """For a user's V1 store, which gets every key and checks its own. Only Cache's are ours too,
    unless `store_pipeline` gives it a place among other tiers."""
    if name.lower() in _BUILT_IN_TIERS:
        raise BadInputError(f"{name} is the name of a built-in tier: give the store another")
    is_placed = name in _stages(config)
    known = STORE_KEYS if is_placed else _CACHE_KEYS
    others = tuple({*third_party_prefixes(config)} - {f"{name.lower()}_"}) if is_placed else ()
    ours = {key: config[key] for key in config if key in known or str(key).startswith(others)}
    if config.get("compression") in _CODECS:  # or else it is the store's own key
        ours["compression"] = config["compression"]
    withheld = {*callers_keys, *(["store_pipeline"] if is_placed else [])}
    theirs = {key: config[key] for key in config if key not in withheld}
    not_locating = _CACHE_KEYS | ({"device", "device_id"} if is_placed else set())
    return [
        *_translated({"store_pipeline": f"Cache|{name}", **ours}, callers_keys),
        (OWN_STORE_KEY, OwnStore.of(name, module_path, theirs, not_locating)),
    ]


def _check_health(given: object) -> None:
    if not isinstance(given, Mapping | None):
        raise BadInputError(f"store_health is {given!r:.100}: give keys and values, or remove it")
    for key in given or ():
        if key not in HEALTH_KEYS:
            raise unknown_key(key, HEALTH_KEYS, "store_health")


def _translated(config: Mapping[str, Any], callers_keys: Collection[str]) -> Settings:
    _check_health(config.get("store_health"))
    settings, prefixes = [], third_party_prefixes(config)
    left_out = {*callers_keys, *unneeded_keys(config), _BYPASS_KEY}
    for key, value in config.items():
        if key not in STORE_KEYS and key not in callers_keys and not str(key).startswith(prefixes):
            raise unknown_key(key, STORE_KEYS | set(callers_keys), "the store's config")
        name = _OLDER_NAMES.get(key, key)
        if key in _SAFEGUARDS and value is None:
            raise BadInputError(f"{key} is empty: give a value, or remove the key to do without it")
        outranked = name != key and config.get(name) is not None
        if not (value is None or outranked or key in left_out):
            settings += [(name, text) for text in _values(name, value)]
    if is_on(config, _BYPASS_KEY):
        settings.append(("store_pipeline", _below_cache(settings)))
    return settings


def _below_cache(settings: Settings) -> str:
    tiers = dict(settings).get("store_pipeline", "Cache|Posix").split("|")
    if tiers[0].strip().lower() == "cache":
        tiers = tiers[1:] or ["Empty"]
    return "|".join(tiers)


def only_cache(settings: Settings) -> Settings:
    return [*(each for each in settings if each[0] in _NATIVE_KEYS), ("store_pipeline", "Cache")]


def without_cache(settings: Settings) -> Settings:
    """The same tiers less Cache. Opening them checks the rest without making a pool, or a client
    whose threads a later fork would lose."""
    return [*settings, ("store_pipeline", _below_cache(settings)), (CHECK_ONLY_KEY, "true")]
