"""Finds UCM in vLLM's `--kv-transfer-config`."""

from collections.abc import Mapping
from typing import Any

CONNECTORS = {
    "UCMConnector": "ucm_connector",
    "UCMDirectConnector": "ucm_connector",
    "UCMLayerWiseConnector": "ucm_connector",
    "UCMBlendConnector": "blend_connector",
}


def fields_of(transfer_config: Any) -> dict[str, Any]:
    """It is vLLM's dataclass, a plain map as a program or a MultiConnector gives it, or None."""
    given = transfer_config
    return given if isinstance(given, dict) else getattr(given, "__dict__", {})


def ucm_settings(transfer_config: Any) -> Mapping[str, Any] | None:
    """Our connector's extra config, also within a MultiConnector. None if it is not in use."""
    fields = fields_of(transfer_config)
    name, settings = fields.get("kv_connector"), fields.get("kv_connector_extra_config") or {}
    if name in CONNECTORS:
        return settings
    children = settings.get("connectors", ()) if name == "MultiConnector" else ()
    return next((found for found in map(ucm_settings, children) if found is not None), None)
