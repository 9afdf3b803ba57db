"""Failures of a transfer that a caller may want to tell from the others."""

from ucm._errors import StoreError


class StoreNotFoundError(StoreError):
    """A block to load is not stored."""


class StoreUnhealthyError(StoreError):
    """A tier did not answer within `timeout_ms`, or is kept from new calls until it does."""
