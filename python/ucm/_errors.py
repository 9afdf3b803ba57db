import difflib
from collections.abc import Iterable


class StoreError(RuntimeError):
    """A RuntimeError, because that is what users of upstream's stores catch."""


class BadInputError(StoreError, ValueError):
    """A setting or an argument that cannot work."""


class StoreNotFoundError(StoreError):
    """A block to load is not stored."""


class StoreUnhealthyError(StoreError):
    """A tier did not answer within `timeout_ms`, or is kept from new calls until it does."""


def unknown_key(key: object, known: Iterable[str], where: str) -> BadInputError:
    nearest = difflib.get_close_matches(str(key), sorted(known), n=1, cutoff=0)[0]
    return BadInputError(
        f"unknown key {str(key)!r:.100} in {where}: the nearest known one is {nearest!r}"
    )
