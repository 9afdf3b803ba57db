from collections.abc import Iterator
from contextlib import contextmanager

from ucm._errors import StoreError
from ucm.logger import init_logger

logger = init_logger(__name__)


@contextmanager
def stopping_start_up() -> Iterator[None]:
    """vLLM buries an exception in tracebacks, so the cause also gets a line of its own."""
    try:
        yield
    except StoreError as error:
        logger.error("UCM cannot start: %s", error)
        raise error.with_traceback(None) from None
