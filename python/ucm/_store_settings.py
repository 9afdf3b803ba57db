"""From a store's config, in upstream's words, to the C library's settings.

Only the keys are checked here. The C library, or the bridge to Mooncake, parses the values.
"""

import difflib
import itertools
import os
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from ucm import _native
from ucm._bridge.settings import CHECK_ONLY_KEY, MOONCAKE_KEYS, OWN_STORE_KEY, OwnStore
from ucm._core import Settings
from ucm._errors import BadInputError
from ucm.logger import init_logger
from ucm.store.factory_v1 import UcmConnectorFactoryV1

logger = init_logger(__name__)

NFS_STORE_PIPELINE = "Cache|NFS"
MOONCAKE_STORE_PIPELINE = "Cache|Mooncake"

_NATIVE_KEYS = frozenset(
    key.decode() for key in itertools.takewhile(bool, map(_native.setting_key, itertools.count()))
)
_CACHE_KEYS = {key for key in _NATIVE_KEYS if key.startswith("cache_")} | {
    "unique_id",
    "share_with_group",
    "timeout_ms",
    "cpu_affinity_cores",
}
_DIRECTORY_LISTS = {"storage_backends", "nfs_storage_backends", "ds3fs_storage_backends"}
_BUILT_IN_TIERS = {"cache", "posix", "nfs", "ds3fs", "s3", "mooncake", "empty"}
_OLDER_NAMES = {
    "use_direct": "io_direct",
    "stream_number": "posix_data_trans_concurrency",
    "transferStreamNumber": "posix_data_trans_concurrency",
}
UNNEEDED_KEYS = frozenset(
    """
    buffer_number buffer_size data_dir_shard_bytes ior_depth ior_entries load_only_first_rank
    local_rank_size numa_id
    posix_commit_concurrency posix_gc_check_interval_sec posix_gc_concurrency posix_gc_enable
    posix_gc_max_recycle_count_per_shard posix_gc_recycle_percent posix_gc_shard_sample_ratio
    posix_gc_trigger_threshold_ratio posix_io_engine posix_lookup_concurrency
    posix_open_concurrency recycle_enable recycle_threshold_ratio running_queue_depth
    shard_data_dir share_buffer_enable storage_capacity use_scatter_gather use_scatter_gatter
    waiting_queue_depth
    """.split()  # noqa: SIM905
)
STORE_KEYS = _NATIVE_KEYS | MOONCAKE_KEYS | _OLDER_NAMES.keys() | UNNEEDED_KEYS


def unknown_key(key: object, known: Iterable[str], where: str) -> BadInputError:
    nearest = difflib.get_close_matches(str(key), sorted(known), n=1, cutoff=0)[0]
    return BadInputError(
        f"unknown key {str(key)!r:.100} in {where}: the nearest known one is {nearest!r}"
    )


def log_unneeded(keys: Iterable[str]) -> None:
    if names := ", ".join(sorted(keys)):
        logger.info("accepted, but with no effect in this UCM: %s", names)


def _text(key: str, value: object) -> str:
    if isinstance(value, float):
        return f"{value:.12f}"
    if isinstance(value, os.PathLike):
        value = os.fsdecode(value)
    if not isinstance(value, str | int) or "\0" in str(value):
        raise BadInputError(f"{key} cannot be {value!r:.100}: give one number, word or path")
    return str(value).strip()


def _path(key: str, text: str) -> str:
    """Refuses what would otherwise become a directory with that very name."""
    path = os.path.expanduser(text)
    if re.search(r"^[~$]|,\s*[/~]", path):
        raise BadInputError(
            f"{key} is {text!r:.100}: write the path out, and give several as a list"
        )
    return path


def _values(key: str, value: object) -> list[str]:
    many = isinstance(value, list | tuple)
    texts = [_text(key, item) for item in (value if isinstance(value, list | tuple) else [value])]
    if key in _DIRECTORY_LISTS:
        paths = texts if many else [*filter(None, map(str.strip, re.split(":(?!//)", texts[0])))]
        return [_path(key, path) for path in paths or [""]]
    if key == "cpu_affinity_cores":
        return [",".join(texts)] if texts else []
    text = _text(key, value)
    return [_path(key, text) if key in ("cache_directory", "tier_directory") else text]


def _stages(config: Mapping[str, Any]) -> list[str]:
    return [stage.strip() for stage in str(config.get("store_pipeline") or "").split("|")]


def is_registered(name: str) -> bool:
    return name in UcmConnectorFactoryV1._registry


def _third_party_prefixes(config: Mapping[str, Any]) -> tuple[str, ...]:
    """Those tiers check their own keys."""
    tiers = {stage.lower() for stage in _stages(config)}
    return tuple(f"{tier}_" for tier in tiers - _BUILT_IN_TIERS if tier)


def is_third_party_key(key: str) -> bool:
    """Of those that have been translated."""
    return key not in STORE_KEYS and key != OWN_STORE_KEY


def native_settings(config: Mapping[str, Any], callers_keys: Collection[str] = ()) -> Settings:
    """Leaves out `callers_keys`, those that UCM does not need, and those without a value."""
    if not isinstance(config, Mapping):
        raise BadInputError(f"a store's config is a map of settings, not {config!r:.100}")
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
    others = tuple({*_third_party_prefixes(config)} - {f"{name.lower()}_"}) if is_placed else ()
    ours = {key: config[key] for key in config if key in known or str(key).startswith(others)}
    withheld = {*callers_keys, *(["store_pipeline"] if is_placed else [])}
    theirs = {key: config[key] for key in config if key not in withheld}
    placeless = _CACHE_KEYS | ({"device", "device_id"} if is_placed else set())
    return [
        *_translated({"store_pipeline": f"Cache|{name}", **ours}, callers_keys),
        (OWN_STORE_KEY, OwnStore.of(name, module_path, theirs, placeless)),
    ]


def _translated(config: Mapping[str, Any], callers_keys: Collection[str]) -> Settings:
    settings, prefixes = [], _third_party_prefixes(config)
    for key, value in config.items():
        if key not in STORE_KEYS and key not in callers_keys and not str(key).startswith(prefixes):
            raise unknown_key(key, STORE_KEYS | set(callers_keys), "the store's config")
        name = _OLDER_NAMES.get(key, key)
        outranked = name != key and config.get(name) is not None
        if not (value is None or outranked or key in callers_keys or key in UNNEEDED_KEYS):
            settings += [(name, text) for text in _values(name, value)]
    return settings


def only_cache(settings: Settings) -> Settings:
    return [*(each for each in settings if each[0] in _NATIVE_KEYS), ("store_pipeline", "Cache")]


def without_cache(settings: Settings) -> Settings:
    """The same tiers less Cache. Opening them checks the rest without making a pool, or a client
    whose threads a later fork would lose."""
    tiers = dict(settings).get("store_pipeline", "Cache|Posix").split("|")
    if tiers[0].strip().lower() == "cache":
        tiers = tiers[1:] or ["Empty"]
    return [*settings, ("store_pipeline", "|".join(tiers)), (CHECK_ONLY_KEY, "true")]
