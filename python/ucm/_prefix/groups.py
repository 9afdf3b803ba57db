"""An engine's KV-cache groups, and where their records end."""

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ucm._core import Blocks
from ucm._native import ID_BYTES, MAX_RECORD_BLOCKS


class Kind(enum.Enum):
    """What the next token needs of those before it."""

    FULL = "all of them"
    WINDOW = "the last `span`, itself included"
    CHUNK = "those since the last multiple of `span`"
    STATE = "one recurrent state"
    RING = "those of an unfinished compressed entry, and so none at a block's end"


@dataclass(frozen=True)
class Group:
    number: int  # among the groups that are stored, or among the others
    table: int  # the place of its block table among the engine's
    kind: Kind
    block_tokens: int
    span: int = 0
    compressed: bool = False  # several tokens share an entry

    def first_needed(self, tokens: int) -> int:
        """The first block that a request still needs once it has `tokens`."""
        match self.kind:
            case Kind.FULL:
                return 0
            case Kind.WINDOW:
                return max(0, tokens - self.span + 1) // self.block_tokens
            case Kind.CHUNK:
                return (tokens - tokens % self.span) // self.block_tokens
            case Kind.STATE:
                return max(0, tokens - 1) // self.block_tokens
            case Kind.RING:
                return tokens // self.block_tokens


class Geometry:
    def __init__(
        self, groups: Sequence[Group], unstored: Sequence[Group], chunk_tokens: int, lookahead: int
    ) -> None:
        """The engine rebuilds the `unstored` groups after a hit, as it does after one of its own.
        `lookahead` is the tokens past a block that its id covers."""
        self.groups = groups
        self.unstored = unstored
        self.lookahead = lookahead
        sizes = [group.block_tokens for group in groups]
        self.id_tokens = math.gcd(*sizes)  # one chain of ids serves every group
        # Saves and hits end at its multiples.
        self.step_tokens = math.lcm(*sizes, *(group.block_tokens for group in unstored))
        kinds = {group.kind for group in groups}
        self.has_full, self.has_states = Kind.FULL in kinds, Kind.STATE in kinds
        # A state may turn up at any step, and the other groups' records must end there too.
        steps = 1 if self.has_states else chunk_tokens // self.step_tokens
        max_steps = MAX_RECORD_BLOCKS * min(sizes) // self.step_tokens
        # Every group has a record that ends at each multiple of this.
        self.record_tokens = self.step_tokens * max(1, min(steps, max_steps))
        self.record_blocks = [self._record_blocks(group) for group in groups]
        self.keeps_all = kinds == {Kind.FULL}
        # Whether a load that fails can keep its leading blocks. vLLM allows that for one group, and
        # a window that ended sooner would need blocks that were never loaded.
        self.recovers_by_block = self.keeps_all and len(groups) == 1 and not unstored
        # Whether the engine can compute the last token again, in a block that was loaded whole.
        self._rewinds = (
            not (self.has_states or unstored)
            and not any(group.compressed for group in groups)
            and (self.keeps_all or min(sizes) > 1)
        )

    def align(self, tokens: int) -> int:
        return max(0, tokens - tokens % self.step_tokens)

    def reusable(self, tokens: int) -> int:
        """Where the longest load for a prompt of this length ends."""
        return self.align(tokens - max(self.lookahead, 0 if self._rewinds else 1))

    def matched(self, loaded: int, tokens: int) -> int:
        """How many of a prompt's `tokens` count as computed. The engine samples from the last one,
        so it must compute that. Where that token is a whole block, vLLM steps back by itself."""
        return min(loaded, tokens - 1) if self.id_tokens > 1 or not self._rewinds else loaded

    def covered(self, chain: Blocks) -> int:
        return self.align(len(chain) * self.id_tokens)

    def cut(self, chain: Blocks, group: Group, first: int, end: int) -> Blocks:
        """A run of the group's blocks, each named by the last id within it."""
        stride = group.block_tokens // self.id_tokens
        ids = chain.ids[((first + 1) * stride - 1) * ID_BYTES : end * stride * ID_BYTES]
        if stride > 1:
            ids = np.frombuffer(ids, f"V{ID_BYTES}")[::stride].tobytes()
        return Blocks(ids, first, chain.used_at_ns, chain.namespace, tenant=chain.tenant)

    def useful_runs(self, group: Group, first: int, end: int) -> list[range]:
        """The records among these blocks that a hit could need. A window that is shorter than
        `step_tokens` has others."""
        if group.kind is Kind.FULL or group.span >= self.step_tokens:
            return [range(first, end)]
        runs: list[range] = []
        for start in range(first, end, self.record_blocks[group.number]):
            stop = min(start + self.record_blocks[group.number], end)
            next_hit = self.align(start * group.block_tokens) + self.step_tokens
            if group.first_needed(next_hit - 1) < stop:
                joins_last = runs and runs[-1].stop == start
                runs.append(range(runs.pop().start if joins_last else start, stop))
        return runs

    def _record_blocks(self, group: Group) -> int:
        """A record is saved when it fills, so the engine must still have its first block then."""
        if group.kind is Kind.STATE:
            return 1
        whole = self.record_tokens // group.block_tokens
        for blocks in range(min(whole, MAX_RECORD_BLOCKS), 1, -1):
            tokens = blocks * group.block_tokens
            outlives_window = group.kind is Kind.WINDOW and tokens > group.span
            straddles_chunks = group.kind is Kind.CHUNK and group.span % tokens
            if whole % blocks == 0 and not outlives_window and not straddles_chunks:
                return blocks
        return 1
