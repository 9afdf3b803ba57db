class StoreError(RuntimeError):
    """A RuntimeError, because that is what users of upstream's stores catch."""


class BadInputError(StoreError, ValueError):
    """A setting or an argument that cannot work."""
