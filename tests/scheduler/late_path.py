"""Stands between a worker and its real path, so that transfers run late, out of order, or fail."""

import errno

import numpy as np

from tests.scheduler.worker import GARBAGE
from ucm._native import ID_BYTES

_POLLS_TO_DRAIN = 20


class LateTransfer:
    """Does all its work at the moment at which it ends."""

    def __init__(self, work, polls):
        self._work, self._polls_left = work, polls
        self._results = None
        self._cancelled = False

    def wait(self, seconds=None):
        self._polls_left -= 1
        if self._results is None and (seconds is None or seconds >= 1 or self._polls_left < 0):
            self._results = self._work(self._cancelled)
        return self._results is not None

    def cancel(self):
        self._cancelled, self._polls_left = True, min(self._polls_left, _POLLS_TO_DRAIN)

    def results(self):
        self.wait()
        return self._results


def _spoil(caches, block_ids):
    for cache in caches:
        cache.words[block_ids] = GARBAGE


class LatePath:
    def __init__(self, rank, worker):
        self._path, self._worker, self._engine = rank.path, worker, worker.engine
        groups = worker.engine.ucm._geometry.groups
        self._groups = {share: groups[number].table for number, share in rank.shares.items()}
        self.store, self.close = rank.path.store, rank.path.close
        self.mark, self.loads_take_turns = rank.path.mark, rank.path.loads_take_turns

    def load(self, share, blocks, block_ids, shard=None):
        caches = [
            cache
            for cache in self._caches(share)
            if shard in (None, share.pages.shard_of[cache.name])
        ]

        def work(cancelled):
            if shard is not None:
                self._engine.events.append(("landed", shard))
                self._engine.counts["loaded layers"] += 1
                is_unwritten = (caches[0].words[block_ids] == GARBAGE).all()
                assert is_unwritten, "a load overwrites new KV"
            results = self._path.load(share, blocks, block_ids, shard).results()
            if cancelled or self._engine.chance.random() < self._engine.load_failures:
                first = self._engine.chance.randrange(len(results))
                results[first:] = -errno.ECANCELED if cancelled else -errno.EIO
            if shard is not None and shard == self._engine.failing_layer:
                results[len(results) // 2 :] = -errno.EIO
            failed = np.array(block_ids)[results < 0]
            _spoil(caches, failed)
            self._worker.failed_blocks.update(failed.tolist())
            self._engine.counts["failed loads" if (results < 0).any() else "loads"] += 1
            self._engine.counts["loaded blocks"] += (results >= 0).sum()
            return results

        _spoil(caches, block_ids)
        self._engine.before_load()
        transfer, share_instant = self._late(work), self._engine.instant_loads
        if share_instant and self._engine.chance.random() < share_instant:
            transfer.wait()
        return transfer

    def dump(self, share, blocks, block_ids):
        def work(cancelled):
            if cancelled:
                return np.full(len(blocks), -errno.ECANCELED, np.int32)
            if self._engine.drops_ordinary_saves and not blocks.hand_off:
                return np.zeros(len(blocks), np.int32)
            self._audit(share, blocks, block_ids)
            if self._engine.chance.random() < self._engine.save_failures:
                return np.full(len(blocks), -errno.ENOSPC, np.int32)
            self._engine.counts["saved blocks"] += len(blocks)
            self._engine.counts["blocks handed off"] += len(blocks) * blocks.hand_off
            results = self._path.dump(share, blocks, block_ids).results()
            self._engine.after_save(self._groups[share])
            return results

        return self._late(work)

    def _late(self, work):
        assert self.store.handle  # a closed store raises, as it does when a real transfer starts
        return LateTransfer(work, self._engine.chance.randint(*self._engine.delays))

    def _caches(self, share):
        return [cache for cache in self._worker.caches if cache.group == self._groups[share]]

    def _audit(self, share, blocks, block_ids):
        """Each block must hold all that its id names, just when it is read."""
        for row, block_id in enumerate(block_ids):
            script, end, weights = self._engine.named[blocks.ids[row * ID_BYTES :][:ID_BYTES]]
            for cache in self._caches(share):
                tokens = 1 if cache.layer.kind == "state" else cache.block_tokens
                positions = cache.entries(end - tokens, end)
                words = cache.words[block_id].swapaxes(0, 1)
                is_right = cache.holds(words, script, positions, weights)
                assert is_right, f"a wrong block was saved: {cache.layer} up to token {end}"
