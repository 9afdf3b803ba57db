"""vLLM's general plug-in: it makes `kv_connector_module_path` optional, and does nothing else."""

import contextlib


def register() -> None:
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    for name in ("UCMConnector", "UCMDirectConnector", "UCMLayerWiseConnector"):
        with contextlib.suppress(ValueError):  # vLLM-Ascend registers the name itself
            KVConnectorFactory.register_connector(name, "ucm.integration.vllm.ucm_connector", name)
