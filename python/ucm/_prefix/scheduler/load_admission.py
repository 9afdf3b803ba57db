"""Keeps loads from deadlocking the engine's block pool.

From the start of its load until it runs, a request holds blocks and cannot be preempted. vLLM
reserves what loading requests still need, but too little for groups that drop blocks, and nothing
for a load that fails. So they could fill the pool with none able to go on.
"""

from dataclasses import dataclass

from ucm._prefix.groups import Geometry, Kind

_RUNNING_STATES = 4  # the last step's, this step's, a checkpoint and a copy


@dataclass(frozen=True)
class BlockNeeds:
    """In blocks, at most."""

    loading: int
    computing: int  # all of its prompt


class LoadAdmission:
    def __init__(
        self, geometry: Geometry, pool_blocks: int, in_flight_tokens: int, draft_tokens: int
    ) -> None:
        self._groups = [*geometry.groups, *geometry.unstored]
        self._keeps_all = all(group.kind in (Kind.FULL, Kind.RING) for group in self._groups)
        self._pool_blocks = pool_blocks
        self._in_flight_tokens = in_flight_tokens
        self._draft_tokens = draft_tokens
        self._loading: dict[str, BlockNeeds] = {}
        self._one_is_waiting = False

    def needs(self, tokens: int, loaded: int) -> BlockNeeds:
        loading = computing = 0
        for group in self._groups:
            if group.kind is Kind.RING:
                loading, computing = loading + 1, computing + 1
                continue
            if group.kind is Kind.STATE:
                loading += 1 + self._draft_tokens
                computing += _RUNNING_STATES + self._draft_tokens
                continue
            kept = tokens + 2 * self._draft_tokens + 1
            if group.kind is not Kind.FULL:
                kept = min(kept, group.span + self._in_flight_tokens)
            loading += loaded // group.block_tokens + 1 - group.first_needed(loaded)
            computing += kept // group.block_tokens + 2
        return BlockNeeds(loading, computing)

    def has_room(self, needs: BlockNeeds) -> bool:
        """Whether each loading request could then run, while the others keep their blocks."""
        if self._keeps_all or not self._loading:
            return True
        everyone = [*self._loading.values(), needs]
        most = max(each.computing - each.loading for each in everyone)
        # Later ones in this step wait too, or small loads could keep a large one out for ever.
        self._one_is_waiting |= sum(each.loading for each in everyone) + most > self._pool_blocks
        return not self._one_is_waiting

    def add(self, request_id: str, needs: BlockNeeds) -> None:
        self._loading[request_id] = needs

    def remove(self, request_id: str) -> None:
        self._loading.pop(request_id, None)

    def end_step(self) -> None:
        self._one_is_waiting = False
