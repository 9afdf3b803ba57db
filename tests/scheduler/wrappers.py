"""Connectors that pass on just the calls that vLLM-Ascend's UCMConnectorV1 does."""

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, SupportsHMA

from ucm.integration.vllm.ucm_connector import UCMConnector

_OLDER_CALLS = """
    register_kv_caches start_load_kv wait_for_layer_load save_kv_layer wait_for_save
    bind_connector_metadata clear_connector_metadata get_block_ids_with_load_errors
    get_num_new_matched_tokens update_state_after_alloc build_connector_meta request_finished
"""
_NEWER_CALLS = """
    has_connector_metadata request_finished_all_groups get_finished update_connector_output
    shutdown set_host_xfer_buffer_ops handle_preemptions build_connector_worker_meta take_events
    get_kv_connector_stats get_kv_connector_kv_cache_events get_handshake_metadata
    set_xfer_handshake_metadata get_finished_count reset_cache
"""


def _wrapper(name, bases, calls, constructor_arguments):
    def construct(self, vllm_config, role, kv_cache_config):
        KVConnectorBase_V1.__init__(self, vllm_config, role, kv_cache_config)
        self.inner = UCMConnector(*(vllm_config, role, kv_cache_config)[:constructor_arguments])

    def passing_on(call):
        return lambda self, *arguments, **options: getattr(self.inner, call)(*arguments, **options)

    return type(name, bases, {"__init__": construct, **{n: passing_on(n) for n in calls.split()}})


OlderAscend = _wrapper("OlderAscend", (KVConnectorBase_V1,), _OLDER_CALLS, 2)
Ascend = _wrapper("Ascend", (KVConnectorBase_V1, SupportsHMA), _OLDER_CALLS + _NEWER_CALLS, 3)

ASCEND = {"connector": "Ascend", "module": __name__}
OLDER_ASCEND = {"connector": "OlderAscend", "module": __name__}
