from typing import Any

from ucm._settings.config import FILE_KEY, read_config


class Config:
    """The settings that a vLLM `KVTransferConfig` gives UCM, checked."""

    def __init__(self, kv_transfer_config: Any) -> None:
        self.kv_transfer_config = kv_transfer_config
        inline = getattr(kv_transfer_config, "kv_connector_extra_config", None)
        self.config = read_config(inline).given

    def load_ucm_config_from_yaml(self, file_path: str) -> dict[str, Any]:
        return read_config({FILE_KEY: file_path}).given

    def get_config(self) -> dict[str, Any]:
        return self.config
