"""Removes a stopped server's pool, once the lower tiers have all of its records."""

import os
from contextlib import closing
from dataclasses import dataclass

from ucm import _native
from ucm._cli.probe import run_trials
from ucm._cli.terminal import progress
from ucm._core import Settings, Store
from ucm._errors import StoreError
from ucm._inspection.scan import Medium, State, TierInfo

_TEST_BYTES = 64 << 10
_OR_DISCARD = "or give --discard to lose them"


@dataclass
class Outcome:
    location: str
    freed_bytes: int = 0
    written_back: int = 0  # records
    problem: str | None = None


def _remove(path: str, *, discards: bool) -> int:
    """Gives the dirty records for which it stays."""
    return _native.check(_native.cache_free(os.fsencode(path), discards))


def _write_back(settings: Settings, lower: TierInfo, dirty: int) -> None:
    """A store gives up a record whose write fails, so the tier is tried first."""
    try:
        run_trials(settings, lower, _TEST_BYTES, _TEST_BYTES, 1)
    except (StoreError, OSError) as error:
        raise StoreError(
            f"{dirty:,} of its records are not in {lower.name}, which takes no writes ({error}): "
            f"repair that, {_OR_DISCARD}"
        ) from None
    with progress("Writing back", None), closing(Store([*settings, ("device", "none")])) as store:
        try:
            store.flush().finish()
        except StoreError as error:
            raise StoreError(
                f"up to {dirty:,} of its records did not reach {lower.name} ({error})"
            ) from None


def _empty_and_remove(settings: Settings, pool: TierInfo, tiers: list[TierInfo]) -> int:
    """Gives the records that it wrote back."""
    lowers = [tier for tier in tiers if tier.medium is not Medium.POOL]
    if pool.state is State.UNLISTED:
        raise StoreError(
            "it is damaged or from another version of UCM, and may have records that no lower "
            f"tier has: free it with that version, {_OR_DISCARD}"
        )
    if not lowers and pool.state is State.LEFT_OVER:
        raise StoreError(f"no lower tier has its records: keep it, {_OR_DISCARD}")
    if not (dirty := _remove(pool.location, discards=False)):
        return 0
    if pool.index == 0:
        _write_back(settings, lowers[-1], dirty)
    if left := _remove(pool.location, discards=False):
        raise StoreError(
            f"{left:,} of its records are not in its lower tiers: give the --config of the server "
            f"that made it, {_OR_DISCARD}"
        )
    return dirty


def free_pool(
    settings: Settings, pool: TierInfo, tiers: list[TierInfo], *, discards: bool
) -> Outcome:
    outcome = Outcome(pool.location)
    try:
        size = os.lstat(pool.location).st_blocks * 512
    except FileNotFoundError:  # the start of a store has reclaimed it
        return outcome
    try:
        if discards:
            _remove(pool.location, discards=True)
        else:
            outcome.written_back = _empty_and_remove(settings, pool, tiers)
    except StoreError as error:
        outcome.problem = str(error)
    outcome.freed_bytes = 0 if os.path.lexists(pool.location) else size
    return outcome
