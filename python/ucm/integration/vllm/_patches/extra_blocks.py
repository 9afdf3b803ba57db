"""Blocks that a request holds beside those of its table, and blocks of its table that it gives up.

vLLM counts these when it admits or preempts, and frees them with the request's own blocks.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ucm._errors import BadInputError
from ucm._hooks import parameters


@dataclass
class _Extra:
    pages: list[int] = field(default_factory=list)
    blocks: list[Any] = field(default_factory=list)  # of those, and of slots


class ExtraBlocks:
    def __init__(
        self,
        manager: Any,
        pages_wanted: Callable[[str, int], int],
        on_end: Callable[[str, list[int]], None],
    ) -> None:
        """`pages_wanted` gets a request's id and length. `on_end` gets its id and its pages, when
        it ends or is preempted."""
        (group,) = manager.coordinator.single_type_managers
        if (
            parameters(group, "get_num_blocks_to_allocate")[:2] != ["request_id", "num_tokens"]
            or parameters(group, "allocate_new_blocks")[:2] != ["request_id", "num_tokens"]
            or parameters(group, "pop_blocks_for_free") != ["request_id"]
        ):
            raise BadInputError(
                "UCM does not know how this vLLM allocates blocks: use a version that it is tested "
                "on, or remove ucm_sparse_config"
            )
        self._pool = manager.block_pool
        self._tables = group.req_to_blocks
        self.pool_blocks: int = len(self._pool.blocks) - 1  # one is the null block
        self._extra_blocks: dict[str, _Extra] = {}
        count, allocate = group.get_num_blocks_to_allocate, group.allocate_new_blocks
        pop = group.pop_blocks_for_free

        def missing(request_id: str, tokens: int) -> int:
            return max(0, pages_wanted(request_id, tokens) - len(self.pages(request_id)))

        def count_with_extra(request_id: str, num_tokens: int, *more: Any, **named: Any) -> Any:
            return count(request_id, num_tokens, *more, **named) + missing(request_id, num_tokens)

        def allocate_with_extra(request_id: str, num_tokens: int, *more: Any, **named: Any) -> Any:
            blocks = allocate(request_id, num_tokens, *more, **named)
            if wanted := missing(request_id, num_tokens):
                pages = self._allocate(request_id, wanted)
                self._extra_blocks[request_id].pages += pages
            return blocks

        def pop_with_extra(request_id: str) -> Any:
            extra = self._extra_blocks.pop(request_id, _Extra())
            on_end(request_id, extra.pages)
            return pop(request_id) + extra.blocks

        group.get_num_blocks_to_allocate = count_with_extra
        group.allocate_new_blocks = allocate_with_extra
        group.pop_blocks_for_free = pop_with_extra

    def pages(self, request_id: str) -> list[int]:
        return self._extra_blocks[request_id].pages if request_id in self._extra_blocks else []

    def block_ids(self, request_id: str, first: int, end: int) -> list[int]:
        return [block.block_id for block in self._tables[request_id][first:end]]

    def exchange(self, request_id: str, first: int, end: int, slots: int) -> list[int]:
        """Frees those blocks of the table and gives `slots` private ones, if there is room: what
        others hold too does not become free. Workers' tables go on naming the freed blocks."""
        table = self._tables[request_id]
        leaving = table[first:end]
        if self._pool.get_num_free_blocks() + sum(each.ref_cnt == 1 for each in leaving) < slots:
            return []
        table[first:end] = [self._pool.null_block] * len(leaving)
        self._pool.free_blocks(reversed(leaving))
        return self._allocate(request_id, slots)

    def free(self, request_id: str) -> None:
        """Before the request's end."""
        self._pool.free_blocks(self._extra_blocks.pop(request_id, _Extra()).blocks)

    def _allocate(self, request_id: str, count: int) -> list[int]:
        blocks = self._pool.get_new_blocks(count)
        self._extra_blocks.setdefault(request_id, _Extra()).blocks += blocks
        return [block.block_id for block in blocks]
