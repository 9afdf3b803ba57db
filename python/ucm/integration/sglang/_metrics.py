"""The back end's counts, and their way to SGLang's /metrics, which reads each process's files."""

import threading

import numpy as np

from ucm._core import Blocks, Results, Store, leading_successes
from ucm._metrics import registry
from ucm._metrics.catalogue import MISS_REASONS
from ucm._metrics.exporter import Exporter
from ucm._metrics.listing import read_listing
from ucm._settings.config import Options

_PERIOD_SECONDS = 0.25


def publish_until(closed: threading.Event, options: Options, model: str, worker_id: str) -> None:
    exporter = Exporter(read_listing(options.metrics_config_path), model)

    def publish() -> None:
        while not closed.wait(_PERIOD_SECONDS):
            exporter.publish(worker_id, registry.take())

    if options.enable_metrics:
        threading.Thread(None, publish, "ucm-metrics", daemon=True).start()


class HitStats:
    def __init__(self, store: Store, page_tokens: int) -> None:
        """Ranks all see the same tokens, so give all but one 0 for `page_tokens`."""
        self._store, self._page_tokens = store, page_tokens
        registry.show_zero("hit_tokens", *store.tiers)
        registry.show_zero("missed_tokens", *MISS_REASONS)
        registry.show_zero("failed_loads")
        registry.show_zero("failed_save_blocks")

    def miss(self, reason: str, pages: int) -> None:
        registry.update("missed_tokens", max(pages, 0) * self._page_tokens, reason)

    def note_lookup(self, chain: Blocks, hit_end: int, is_late: bool) -> None:
        seen = max(self._store.shared_blocks(chain, 1, adds=True), hit_end)
        if is_late or not self._store.is_healthy():
            self.miss("lookup_timeout" if is_late else "tier_down", len(chain) - hit_end)
        else:
            self.miss("evicted", seen - hit_end)
            self.miss("new", len(chain) - seen)

    def note_load(self, results: Results) -> None:
        landed = leading_successes(results)
        counts = np.bincount(results[:landed], minlength=len(self._store.tiers))
        for tier, pages in zip(self._store.tiers, counts.tolist(), strict=True):
            registry.update("hit_tokens", pages * self._page_tokens, tier)
        self.miss("load_failed", len(results) - landed)
