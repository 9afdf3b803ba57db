"""What the connector needs of vLLM's prefix cache, block pool and graphs, beyond its API."""

from collections.abc import Sequence
from typing import Any

from vllm.v1.request import Request


class OwnRequest(Request):
    """One that UCM has queued. Its name would not tell, since clients choose theirs."""


def own_hit(manager: Any, request: Any) -> int:
    """The tokens that vLLM's prefix cache has now. Its public call would also send KV events."""
    find = getattr(getattr(manager, "coordinator", None), "find_longest_cache_hit", None)
    return int(find(request.block_hashes, request.num_tokens - 1)[1]) if find else 0


def calls_layer_hooks(vllm_config: Any, forward_context: Any) -> bool:
    """Whether the coming pass runs attention from Python. A graph that is replayed does not."""
    if getattr(forward_context, "attn_metadata", None) is None:
        return False
    mode = forward_context.cudagraph_runtime_mode.name
    splits = vllm_config.compilation_config.splitting_ops_contain_attention()
    return bool(mode == "NONE" or (mode == "PIECEWISE" and splits))


class HeldBlocks:
    """Keeps blocks from reuse while they are saved, whatever becomes of their request."""

    def __init__(self, block_pool: Any) -> None:
        self._pool = block_pool
        self._holds: dict[int, int] = {}  # however many, they are one reference in the pool

    def hold(self, block_ids: Sequence[int]) -> None:
        holds, blocks = self._holds, self._pool.blocks
        self._pool.touch([blocks[number] for number in block_ids if number not in holds])
        for number in block_ids:
            holds[number] = holds.get(number, 0) + 1

    def release(self, block_ids: Sequence[int]) -> None:
        holds, blocks, free = self._holds, self._pool.blocks, []
        # Tail first, which is the order in which vLLM's own cache then evicts them.
        for number in reversed(block_ids):
            if others := holds.pop(number) - 1:
                holds[number] = others
            else:
                free.append(blocks[number])
        self._pool.free_blocks(free)

    def some_will_be_free(self) -> bool:
        return any(self._pool.blocks[number].ref_cnt == 1 for number in self._holds)
