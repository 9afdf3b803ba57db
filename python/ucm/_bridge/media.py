"""From a store's settings to its bridges."""

import uuid
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace

from ucm._bridge.bridge import Bridge
from ucm._bridge.medium import Medium
from ucm._bridge.mooncake import Mooncake
from ucm._bridge.own_store import PiecesInStore
from ucm._bridge.settings import (
    CHECK_ONLY_KEY,
    MOONCAKE_KEYS,
    OWN_STORE_KEY,
    MooncakeOptions,
    OwnStore,
)


def _media(settings: dict[str, str]) -> Iterable[Medium]:
    stages = [stage.strip().lower() for stage in settings.get("store_pipeline", "").split("|")]
    moves_kv = settings.get("device", "").strip().lower() != "none"
    connects = CHECK_ONLY_KEY not in settings
    if "mooncake" in stages:
        options = MooncakeOptions.read(settings)
        yield Mooncake(options if moves_kv else replace(options, global_segment_size=0), connects)
    own = settings.get(OWN_STORE_KEY)
    if isinstance(own, OwnStore) and own.lower() in stages:
        yield PiecesInStore(own, moves_kv, settings.get("device_id", "0"), connects)


def start_bridges(given: Iterable[tuple[str, str]], ends: ExitStack) -> list[tuple[str, str]]:
    """Returns the settings for the C library."""
    settings, bridge_id = list(given), uuid.uuid4().hex
    for medium in _media(dict(settings)):
        ends.callback(Bridge(bridge_id, medium).end)
    ours = {*MOONCAKE_KEYS, CHECK_ONLY_KEY}
    return [*(each for each in settings if each[0] not in ours), ("bridge_id", bridge_id)]
