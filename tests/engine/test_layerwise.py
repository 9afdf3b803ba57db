"""`use_layerwise` under vLLM's own runner and attention layers."""

import sys

from vllm.distributed.kv_transfer import get_kv_transfer_group

from tests.engine.offline import running
from tests.engine.support import assert_answer, assert_same, prompt_of
from ucm._core import Blocks

PROMPT, STORED = prompt_of("layerwise", 390), 384
LONGER = PROMPT + prompt_of("more", 130)


class Watched:
    """Mixed into vLLM's worker."""

    def watch_layers(self, failing=None):
        """Returns the layers that were awaited in their hooks since the last call."""
        worker = get_kv_transfer_group()._worker
        path, layers = worker.path, worker.layers
        awaited, self._awaited = getattr(self, "_awaited", []), []

        def load(share, blocks, block_ids, shard=None):
            if shard is not None and shard == failing:
                for segment in share.pages.segments[share.pages.segments_of(shard)]:
                    segment[block_ids] = 60
                blocks = Blocks(bytes(len(blocks.ids)))
            return type(path).load(path, share, blocks, block_ids, shard)

        def wait_for(shard):
            if sys._getframe(1).f_code.co_name == "before_layer":
                self._awaited.append(shard)
            type(layers)._wait_for(layers, shard)

        path.load, layers._wait_for = load, wait_for
        return awaited


def watch_layers(llm, failing=None):
    return llm.collective_rpc("watch_layers", args=(failing,))[0]


def test_layers_land_in_their_hooks_and_one_that_fails_is_recomputed(model, workspace, cold):
    arguments = {"settings": {"use_layerwise": True}, "worker_extension_cls": f"{__name__}.Watched"}
    with running(model, workspace, apart=True, **arguments) as engine:
        engine.complete(PROMPT)
        engine.run(watch_layers)
        assert_answer(engine.complete(PROMPT), cold(PROMPT), STORED)
        assert engine.run(watch_layers, 2) == [0, 1, 2, 3]
        assert_same(engine.complete(LONGER), cold(LONGER))
        assert "then failed" in engine.log()
        engine.run(watch_layers)
        assert_answer(engine.complete(LONGER), cold(LONGER), 512)
