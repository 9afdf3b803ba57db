"""Lets UCM run beside other connectors in vLLM's MultiConnector."""

import sys
from dataclasses import dataclass
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorHandshakeMetadata

from ucm._hooks import run_around
from ucm.integration.vllm._engine import compat

_MODULE = "vllm.distributed.kv_transfer.kv_connector.v1.multi_connector"
# They answer `do_remote_decode` too, and vLLM ends the engine if two connectors give the same key.
_PREFILL_DECODE_CONNECTORS = ("Nixl", "MoRIIO", "MooncakeConnector", "MooncakePull")


@dataclass
class _Handshakes(KVConnectorHandshakeMetadata):
    by_connector: list[Any]


def wrap() -> None:
    """For a connector that is being made. A process with no MultiConnector is left alone."""
    module = sys.modules.get(_MODULE)
    if module is None:
        return
    multi = module.MultiConnector
    run_around(multi, "bind_kv_cache_manager", _introduce_connectors)
    if not compat.passes_on_each_handshake(module):
        multi.get_handshake_metadata = _collect_handshakes
        multi.set_xfer_handshake_metadata_pp_aware = _deal_handshakes


def _introduce_connectors(bind: Any, multi: Any, kv_cache_manager: Any) -> None:
    bind(multi, kv_cache_manager)
    for connector in multi._connectors if len(multi._connectors) > 1 else ():
        if join := getattr(connector, "_join_other_connectors", None):
            join()
    if other := next(filter(_hands_off, multi._connectors), None):
        for connector in multi._connectors:
            if leave := getattr(connector, "_leave_hand_offs_to", None):
                leave(type(other).__name__)


def _hands_off(connector: Any) -> bool:
    names = (base.__name__ for base in type(connector).__mro__)
    return any(name.startswith(_PREFILL_DECODE_CONNECTORS) for name in names)


def _collect_handshakes(multi: Any) -> _Handshakes:
    return _Handshakes([connector.get_handshake_metadata() for connector in multi._connectors])


def _deal_handshakes(multi: Any, metadata: dict[tuple[int, int], _Handshakes]) -> None:
    for index, connector in enumerate(multi._connectors):
        own = {rank: each.by_connector[index] for rank, each in metadata.items()}
        if own := {rank: each for rank, each in own.items() if each is not None}:
            connector.set_xfer_handshake_metadata_pp_aware(own)
