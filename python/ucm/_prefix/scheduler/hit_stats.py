"""Logs and counts where a prompt's tokens came from, and why the rest missed."""

from dataclasses import dataclass

import numpy as np

from ucm._core import Store
from ucm._metrics import registry
from ucm._metrics.catalogue import MISS_REASONS
from ucm._prefix.groups import Geometry, Kind
from ucm._prefix.messages import FailedLoad, printable
from ucm._prefix.scheduler.savings import Savings
from ucm._prefix.scheduler.search import Hit
from ucm.logger import init_logger

logger = init_logger(__name__)

_OWN_CACHE = "vLLM"


@dataclass
class _Loading:
    """Its tokens are counted once it is known how many landed, as a counter cannot go back."""

    found: Hit
    tokens: range
    good_until: int
    by_layer: bool


class HitStats:
    def __init__(self, geometry: Geometry, store: Store) -> None:
        self._geometry, self._store = geometry, store
        self.savings = Savings()
        self.is_private = False  # then nobody can tell what is new
        self._loading: dict[str, _Loading] = {}
        registry.show_zero("hit_tokens", _OWN_CACHE, *store.tiers)
        registry.show_zero("missed_tokens", *MISS_REASONS)
        registry.show_zero("interval_lookup_hit_rates")

    def log_lookup(self, request_id: str, tokens: int, local: int, loaded: int) -> None:
        step = self._geometry.step_tokens
        logger.info(
            "request_id: %s, total_blocks_num: %d, hit hbm: %d, hit external: %d",
            printable(request_id),
            tokens // step,
            local // step,
            -(-loaded // step),
        )

    def note(
        self,
        request_id: str,
        tokens: int,
        loaded: range,
        found: Hit,
        offered: int,
        shared: int,
        *,
        by_layer: bool,
    ) -> None:
        """The engine has the tokens before `loaded`, and was offered those up to `offered`.
        An earlier request had those up to `shared`."""
        step = self._geometry.step_tokens
        if blocks := tokens // step:
            registry.update("interval_lookup_hit_rates", -(-len(loaded) // step) / blocks)
        registry.update("hit_tokens", loaded.start, _OWN_CACHE)
        if loaded:
            self._loading[request_id] = _Loading(found, loaded, loaded.stop, by_layer)
        ends = {"opted_out": offered, **self._ends(tokens, found, shared)}
        self._note_misses(request_id, loaded.stop, ends)

    def note_no_lookup(self, request_id: str, tokens: int, local: int, reason: str) -> None:
        registry.update("hit_tokens", local, _OWN_CACHE)
        self._note_misses(request_id, local, {reason: tokens})

    def loading_by_tier(self, request_id: str) -> dict[str, int]:
        """The tokens of a request's first load, once it is admitted."""
        load = self._loading.get(request_id)
        return self._by_tier(load.found, load.tokens.start, load.tokens.stop) if load else {}

    def note_failure(self, failure: FailedLoad) -> None:
        if load := self._loading.get(failure.request_id):
            good = failure.first_bad_block * self._geometry.groups[failure.group].block_tokens
            keeps_some = self._geometry.recovers_by_block and not load.by_layer
            load.good_until = max(load.tokens.start, min(load.good_until, good * keeps_some))

    def note_step(self, request_id: str) -> None:
        """A request that runs has its blocks, unless they land layer by layer."""
        if (load := self._loading.get(request_id)) and not load.by_layer:
            self.count_load(request_id)

    def abandon(self, request_id: str) -> None:
        self._loading.pop(request_id, None)

    def count_load(self, request_id: str) -> None:
        if load := self._loading.pop(request_id, None):
            if load.good_until > load.tokens.start:
                self.savings.add(range(load.tokens.start, load.good_until))
                landed = self._by_tier(load.found, load.tokens.start, load.good_until)
                for tier, count in landed.items():
                    registry.update("hit_tokens", count, tier)
            self._note_misses(request_id, load.good_until, {"load_failed": load.tokens.stop})

    def _by_tier(self, found: Hit, start: int, end: int) -> dict[str, int]:
        group = min(self._geometry.groups, key=lambda each: each.kind is not Kind.FULL)
        size, tiers = group.block_tokens, self._store.tiers
        first = max(start // size, group.first_needed(end))
        places = found.tiers[group.number][first : -(-end // size)]
        tokens = np.bincount(places[places >= 0], minlength=len(tiers)) * size
        # Blocks at either end count in part, and a window or a state stands for all before it.
        tokens[tokens.argmax()] += end - start - tokens.sum()
        return dict(zip(tiers, tokens.tolist(), strict=True))

    def _ends(self, tokens: int, found: Hit, shared: int) -> dict[str, int]:
        """Each reason holds from the end of the one before it."""
        geometry, gap = self._geometry, found.gap
        reusable = geometry.matched(geometry.reusable(tokens), tokens)
        named = reusable if gap.is_all_new else min(geometry.covered(found.chain), reusable)
        has_pages = any(group.kind is not Kind.STATE for group in geometry.groups)
        paged = gap.paged if has_pages else shared
        ends = {"slower_to_load": found.matched, "no_state": min(paged, named)}
        if gap.is_unanswered:
            ends["lookup_timeout"] = named
        elif found.matched < named and not self._store.is_healthy():
            ends["tier_down"] = named
        recorded = shared if shared >= named else shared - shared % geometry.record_tokens
        ends |= {"evicted": min(recorded, named), "fork": min(shared, named)}
        ends["private" if self.is_private else "new"] = named
        return ends | {"not_cacheable": reusable, "tail": tokens}

    def _note_misses(self, request_id: str, start: int, ends: dict[str, int]) -> None:
        missed = {}
        for reason, end in ends.items():
            if end > start:
                missed[reason], start = end - start, end
                registry.update("missed_tokens", missed[reason], reason)
        if missed.keys() - {"tail"}:
            listed = ", ".join(f"{reason} {count}" for reason, count in missed.items())
            logger.info("request_id: %s, missed tokens: %s", printable(request_id), listed)
