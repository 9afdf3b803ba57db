"""Warnings about faults that can strike every request."""

import logging
import time

_PERIOD = 10.0  # as in the C library
_next_due: dict[str, float] = {}


def is_due(message: str, period: float = _PERIOD) -> bool:
    now = time.monotonic()
    if now < _next_due.get(message, now):
        return False
    _next_due[message] = now + period
    return True


def warn_limited(logger: logging.Logger, message: str, *arguments: object) -> None:
    """Each `message` is logged once a period, whatever its arguments."""
    if is_due(message, _PERIOD):
        logger.warning(message, *arguments)
