"""Finds UCM in vLLM's `--kv-transfer-config`."""

from collections.abc import Mapping
from typing import Any

CONNECTORS = {
    "UCMConnector": "ucm_connector",
    "UCMDirectConnector": "ucm_connector",
    "UCMLayerWiseConnector": "ucm_connector",
    "UCMBlendConnector": "blend_connector",
}


def ucm_settings(transfer_config: Any) -> Mapping[str, Any] | None:
    """Our connector's extra config, also within a MultiConnector. None if it is not in use."""
    given = transfer_config
    fields = given if isinstance(given, Mapping) else getattr(given, "__dict__", {})
    name, settings = fields.get("kv_connector"), fields.get("kv_connector_extra_config") or {}
    if name in CONNECTORS:
        return settings
    children = settings.get("connectors", ()) if name == "MultiConnector" else ()
    return next((found for found in map(ucm_settings, children) if found is not None), None)
