"""Ends a start that cannot work with one line that says why."""

import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from ucm import _vllm_versions
from ucm._errors import StoreError
from ucm.logger import init_logger

logger = init_logger(__name__)


def _is_between_ucm_and_vllm(error: Exception) -> bool:
    """Rather than in a user's own store or sparse method."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    return package in {"ucm", "vllm", *sys.stdlib_module_names}


def _logged(error: StoreError) -> StoreError:
    if not error.__dict__.get("is_logged"):
        logger.error("UCM cannot start: %s", error)
    error.__dict__["is_logged"] = True
    return error.with_traceback(None)


@contextmanager
def stopping_start_up() -> Iterator[None]:
    """vLLM buries an exception in tracebacks, so the cause also gets a line of its own."""
    try:
        yield
    except StoreError as error:
        raise _logged(error) from None
    except (AttributeError, ImportError, TypeError) as error:
        if not _is_between_ucm_and_vllm(error):
            raise
        logger.debug("%s", traceback.format_exc())
        version = getattr(sys.modules.get("vllm"), "__version__", "version")
        raise _logged(_vllm_versions.unrecognised(version, error)) from None
