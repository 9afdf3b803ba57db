"""Standard loggers whose lines go out through the C library's, and so share its settings."""

import logging
import re
from collections.abc import Mapping
from functools import partialmethod
from typing import Any, cast

from ucm import _native
from ucm._rate_limit import is_due

__all__ = ["init_logger"]

_LEVELS = (logging.DEBUG, logging.INFO, logging.WARNING, logging.ERROR)  # enum ucm_log_level
_SECRET_KEY = re.compile(
    r"secret|passw|pwd|credential|auth|(^|_|api|access)(key|token)(_id)?$", re.IGNORECASE
)
_ID_KEY = re.compile(r"token_id$")
_USER_IN_URL = re.compile(r"(?<=://)\S*@")
_SECRET_IN_TEXT = re.compile(r"(password|pwd|secret|token|key)=[^\s&;]+", re.IGNORECASE)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            level = sum(record.levelno >= each for each in _LEVELS[1:])
            text = self.format(record).replace("\0", r"\0")
            _native.log(level, text.encode(errors="backslashreplace"))
        except Exception:
            self.handleError(record)


class _Logger(logging.Logger):
    """With upstream's methods that log a message once, or once in ten seconds."""

    def _once(self, level: int, message: str, *arguments: object) -> None:
        if is_due(f"{message}{arguments}", period=float("inf")):
            self.log(level, message, *arguments)

    def _limited(self, level: int, message: str, *arguments: object) -> None:
        if is_due(message):
            self.log(level, message, *arguments)

    debug_once = partialmethod(_once, logging.DEBUG)
    info_once = partialmethod(_once, logging.INFO)
    warning_once = partialmethod(_once, logging.WARNING)
    debug_limit = partialmethod(_limited, logging.DEBUG)
    info_limit = partialmethod(_limited, logging.INFO)
    warning_limit = partialmethod(_limited, logging.WARNING)


def init_logger(name: str = "ucm") -> _Logger:
    root = logging.getLogger("ucm")
    if not root.handlers:
        root.addHandler(_Handler())
        root.setLevel(next(each for rank, each in enumerate(_LEVELS) if _native.log_wants(rank)))
        root.propagate = False
    logger = logging.getLogger(name) if name.partition(".")[0] == "ucm" else root.getChild(name)
    logger.__class__ = _Logger  # setLoggerClass would also reach other packages' loggers
    return cast(_Logger, logger)


def _without_secrets(value: Any, key: str = "") -> Any:
    """Of a config. A store of the user's own may take a password."""
    if _SECRET_KEY.search(key) and not _ID_KEY.search(key):
        return "***"
    if isinstance(value, Mapping):
        return {name: _without_secrets(item, str(name)) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without_secrets(item) for item in value]
    if isinstance(value, str):
        return _SECRET_IN_TEXT.sub(r"\1=***", _USER_IN_URL.sub("***@", value))
    return value
