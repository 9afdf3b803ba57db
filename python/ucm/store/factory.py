from typing import Any

from ucm.store._registry import Registry
from ucm.store.ucmstore import UcmKVStoreBase

_BUILT_IN = {
    "UcmNfsStore": ("ucm.store.nfsstore.nfsstore_connector", "UcmNfsStore"),
    "UcmPcStore": ("ucm.store.pcstore.pcstore_connector", "UcmPcStore"),
    "UcmMooncakeStore": ("ucm.store.mooncakestore.mooncake_connector", "UcmMooncakeStore"),
}


class UcmConnectorFactory:
    """Makes V0 stores by name."""

    _registry = Registry[UcmKVStoreBase](UcmKVStoreBase, _BUILT_IN)

    @classmethod
    def register_connector(cls, name: str, module_path: str, class_name: str) -> None:
        cls._registry.register(name, module_path, class_name)

    @classmethod
    def create_connector(cls, connector_name: str, config: dict[str, Any]) -> UcmKVStoreBase:
        return cls._registry.create(connector_name, config)
