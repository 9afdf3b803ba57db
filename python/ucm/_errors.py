class StoreError(RuntimeError):
    """A RuntimeError, because that is what users of upstream's stores catch."""


class BadInputError(StoreError, ValueError):
    """A setting or an argument that cannot work."""


class StoreNotFoundError(StoreError):
    """A block to load is not stored."""


class StoreUnhealthyError(StoreError):
    """A tier did not answer within `timeout_ms`, or is kept from new calls until it does."""
