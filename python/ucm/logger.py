"""Loggers that write to stderr in the same form, and at the same level, as the C library."""

import logging
import os

_FORMAT = "[%(asctime)s.%(msecs)03d][UC][%(levelname).1s] %(message)s"


def _configured_level() -> int:
    name = os.environ.get("UC_LOGGER_LEVEL") or os.environ.get("UNIFIED_CACHE_LOG_LEVEL", "")
    level = logging.getLevelName(name.upper())
    return level if isinstance(level, int) else logging.INFO


def init_logger(name: str = "ucm") -> logging.Logger:
    root = logging.getLogger("ucm")
    if not root.handlers:
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter(_FORMAT, "%Y-%m-%d %H:%M:%S"))
        root.addHandler(handler)
        root.setLevel(_configured_level())
        root.propagate = False
    return logging.getLogger(name) if name.partition(".")[0] == "ucm" else root.getChild(name)
