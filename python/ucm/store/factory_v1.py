from typing import Any

from ucm.store._registry import Registry
from ucm.store.ucmstore_v1 import UcmKVStoreBaseV1

__all__ = ["UcmConnectorFactoryV1", "UcmKVStoreBaseV1"]

_BUILT_IN = {
    "UcmPipelineStore": ("ucm.store.pipeline.connector", "UcmPipelineStore"),
    "UcmNfsStore": ("ucm.store.pcstore.pcstore_connector_v1", "UcmPcStoreV1"),
    "UcmMooncakeStore": ("ucm.store.mooncakestore.mooncake_connector_v1", "UcmMooncakeStoreV1"),
}


class UcmConnectorFactoryV1:
    """Makes V1 stores by name."""

    _registry = Registry[UcmKVStoreBaseV1](UcmKVStoreBaseV1, _BUILT_IN)

    @classmethod
    def register_connector(cls, name: str, module_path: str, class_name: str) -> None:
        cls._registry.register(name, module_path, class_name)

    @classmethod
    def create_connector(
        cls, connector_name: str, config: dict[str, Any], module_path: str | None = None
    ) -> UcmKVStoreBaseV1:
        """With `module_path`, the name is that of a class in that module."""
        return cls._registry.create(connector_name, config, module_path)
