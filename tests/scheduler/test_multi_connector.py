"""UCM beside a connector that has a handshake and hands prompts off, in either order.

That is a stand-in with the calls of vLLM's NixlConnector. tests/engine has the real one.
"""

from dataclasses import dataclass

import pytest
from vllm.distributed.kv_transfer.kv_connector.v1 import base

from tests.scheduler.script import prompt_of
from tests.scheduler.test_hand_off import REMOTE_DECODE, answer, send

PROMPT = prompt_of("multi", 75)
ITS_PARAMS = {"do_remote_prefill": True, "do_remote_decode": False, "remote_host": "prefiller"}
OTHER = {
    "kv_connector": "NixlStandIn",
    "kv_connector_module_path": __name__,
    "kv_role": "kv_both",
}
pytestmark = pytest.mark.parametrize("order", [[OTHER, None], [None, OTHER]], ids=["last", "first"])


@dataclass
class Address(base.KVConnectorHandshakeMetadata):
    rank: int


class NixlStandIn(base.KVConnectorBase_V1, base.SupportsHMA):
    def get_handshake_metadata(self):
        return Address(self._vllm_config.parallel_config.rank)

    def set_xfer_handshake_metadata_pp_aware(self, metadata):
        self.addresses = list(metadata.values())

    def request_finished_all_groups(self, request, block_ids):
        is_handed_off = (request.kv_transfer_params or {}).get("do_remote_decode")
        return False, dict(ITS_PARAMS) if is_handed_off else None

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        return 0, False

    def build_connector_meta(self, scheduler_output):
        return base.KVConnectorMetadata()

    def _does_nothing(self, *arguments, **options):
        """It moves no KV."""

    start_load_kv = wait_for_layer_load = save_kv_layer = _does_nothing
    wait_for_save = update_state_after_alloc = _does_nothing


@pytest.mark.parametrize("model", ["full", "state hybrid"])
def test_each_gets_its_own_handshake_and_ucm_hits(start, order, model):
    start(model, multi=order, tensor_parallel_size=2).run(PROMPT)
    engine = start(model, multi=order, tensor_parallel_size=2)
    other = engine.scheduler.connector._connectors[order.index(OTHER)]
    assert other.addresses == [Address(0), Address(1)]
    assert engine.run(PROMPT) == 72


def test_a_prefiller_caches_the_prompt_and_leaves_the_hand_off_to_the_other(start, order):
    engine = start(multi=order)
    params = answer(engine, send(engine, PROMPT, dict(REMOTE_DECODE)))
    assert params.items() >= ITS_PARAMS.items()
    assert "ucm_hand_off" not in params
    assert engine.run(PROMPT) == 72
    assert not engine.counts["blocks handed off"]


def test_a_decoders_own_hit_does_not_displace_the_prompt_that_the_other_brings(start, order):
    engine = start(multi=order)
    engine.run(PROMPT[:33])
    assert engine.run(PROMPT, extra_args={"kv_transfer_params": dict(ITS_PARAMS)}) == 0


def test_lossy_compression_is_refused(start, order):
    with pytest.raises(BaseException, match="use UCM alone, or set compression to lossless"):
        start(multi=order, store={"compression": "int8"})
