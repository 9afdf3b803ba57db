"""How a store's settings name the backends that it needs bridges to."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from ucm import _native
from ucm._errors import BadInputError

OWN_STORE_KEY = "bridge_tier"
CHECK_ONLY_KEY = "bridge_check_only"

_MIN_SIZES = {"global_segment_size": 0, "local_buffer_size": 1 << 20}


class OwnStore(str):
    """The value of OWN_STORE_KEY: the name of a user's V1 store, and what it is made from."""

    module_path: str | None
    config: dict[str, Any]
    location: str  # those of its settings that may say where its blocks are

    @classmethod
    def of(
        cls,
        name: str,
        module_path: str | None,
        config: Mapping[str, Any],
        not_locating: Collection[str],
    ) -> "OwnStore":
        if not re.fullmatch(r"\w{1,63}", name, re.ASCII):
            raise BadInputError(
                f"a store is named {name!r:.100}: use up to 63 letters, digits and underscores"
            )
        made = cls(name)
        made.module_path, made.config = module_path, dict(config)
        locating = (each for each in config.items() if each[0] not in not_locating)
        made.location = str(sorted(map(repr, locating)))
        return made


def _bytes(key: str, text: str, least: int) -> int:
    bare, unit = ("GiB", 1 << 30) if key.endswith("_gb") else ("bytes", 1)
    size = _native.parse_size(text, unit)
    if not (size == least or 1 << 20 <= size <= 1 << 50):
        raise BadInputError(
            f"{key} is {text!r:.100}: give {bare}, or a size such as 4GiB, from 1MiB to 1024TiB"
        )
    return int(size)


@dataclass(frozen=True)
class MooncakeOptions:
    """Upstream's keys, and its sizes."""

    master_server_address: str = "127.0.0.1:50051"
    metadata_server: str = "P2PHANDSHAKE"
    local_hostname: str = ""  # the address from which the master is reached
    protocol: str = "tcp"
    device_name: str = ""
    global_segment_size: int = 3200 << 20
    local_buffer_size: int = 1 << 30
    replica_num: int = 1

    @classmethod
    def read(cls, settings: Mapping[str, str]) -> "MooncakeOptions":
        given: dict[str, Any] = {key: settings[key] for key in MOONCAKE_KEYS if settings.get(key)}
        for size, least in _MIN_SIZES.items():
            for key in (size, f"{size}_gb"):
                if key in given:
                    given[size] = _bytes(key, given.pop(key), least)
        if not re.fullmatch(r"[1-9]\d?", replicas := given.get("replica_num", "1")):
            raise BadInputError(f"replica_num is {replicas!r:.100}: give a number from 1 to 99")
        given["replica_num"] = int(replicas)
        given["protocol"] = given.get("protocol", cls.protocol).lower()
        # Every process has a client, and each needs a port of its own.
        given["local_hostname"] = re.sub(r"^([^:]*):\d+$", r"\1", given.get("local_hostname", ""))
        options = cls(**given)
        master = options.master_server_address
        if "://" not in master and not endpoints(master):
            raise BadInputError(f"master_server_address is {master!r:.100}: give host:port")
        return options


MOONCAKE_KEYS = frozenset(
    [*(field.name for field in fields(MooncakeOptions)), *(f"{key}_gb" for key in _MIN_SIZES)]
)


def endpoints(address: str) -> Sequence[tuple[str, int]]:
    """Those in `host:port`, or in a URL that lists some, as `etcd://a:2379;b:2379` does."""
    hosts = re.split("[;,]", address.rpartition("://")[2].partition("/")[0])
    found = (re.fullmatch(r"(?:.*@)?\[?([\w.:%-]+?)\]?:(\d{1,5})", each) for each in hosts)
    return [(match[1], int(match[2])) for match in found if match and 0 < int(match[2]) < 65536]
