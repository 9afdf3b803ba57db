from typing import Any

from ucm._config import read_config


class Config:
    """The settings that a vLLM `KVTransferConfig` gives UCM, checked."""

    def __init__(self, kv_transfer_config: Any) -> None:
        self._config = read_config(getattr(kv_transfer_config, "kv_connector_extra_config", None))

    def get_config(self) -> dict[str, Any]:
        return self._config.given
