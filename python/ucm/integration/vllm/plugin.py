"""vLLM's general plug-in: it makes `kv_connector_module_path` optional, and does nothing else."""

import contextlib

_CONNECTORS = {
    "UCMConnector": "ucm_connector",
    "UCMDirectConnector": "ucm_connector",
    "UCMLayerWiseConnector": "ucm_connector",
    "UCMBlendConnector": "blend_connector",
}


def register() -> None:
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    for name, module in _CONNECTORS.items():
        with contextlib.suppress(ValueError):  # vLLM-Ascend registers the name itself
            KVConnectorFactory.register_connector(name, f"ucm.integration.vllm.{module}", name)
