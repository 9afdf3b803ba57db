"""The room that Cache's pools have, and leave to the engine (src/tier/cache/headroom.h)."""

import os
from collections.abc import Iterable

from ucm import _native


def pool_directory(settings: Iterable[tuple[str, str]]) -> str:
    return dict(settings).get("cache_directory", "/dev/shm")


def room_for_a_pool(directory: str) -> int:
    return int(_native.cache_room(os.fsencode(directory)))


def reclaim_pools(directory: str) -> None:
    _native.cache_reclaim(os.fsencode(directory))
