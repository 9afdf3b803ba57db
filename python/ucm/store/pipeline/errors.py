"""Failures of a transfer that a caller may want to tell from the others."""

from ucm._errors import StoreNotFoundError, StoreUnhealthyError

__all__ = ["StoreNotFoundError", "StoreUnhealthyError"]
