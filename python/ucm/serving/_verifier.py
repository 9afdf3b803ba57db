"""The user's last word on a similar hit: `verifier(prompt, hit)`."""

import inspect
import pkgutil
from collections.abc import Callable

import numpy as np

from ucm._errors import BadInputError
from ucm._rate_limit import warn_limited
from ucm.logger import init_logger
from ucm.serving._index import Hit

logger = init_logger(__name__)

THE_MODEL = "model"
Verifier = Callable[[str, Hit], object]


def find_verifier(given: Verifier | str) -> Verifier:
    advice = f"give {THE_MODEL!r}, or a plain function as package.module:name"
    try:
        verifier: Verifier = pkgutil.resolve_name(given) if isinstance(given, str) else given
    except (ImportError, AttributeError, ValueError) as error:
        raise BadInputError(f"cannot import the verifier {given} ({error}): {advice}") from None
    if not callable(verifier) or inspect.iscoroutinefunction(verifier):
        raise BadInputError(f"the verifier is {given!r:.100}: {advice}")
    return verifier


def agrees(verifier: Verifier, prompt: str, hit: Hit) -> bool:
    """Only True is a yes: a score, or the text "no", would pass for one too."""
    try:
        verdict = verifier(prompt, hit)
        if not isinstance(verdict, bool | np.bool_):
            warn_limited(logger, "the verifier must return a bool, not %s", type(verdict).__name__)
            return False
    except Exception as error:  # its message may quote the prompt
        warn_limited(logger, "the verifier failed with %s, which is a miss", type(error).__name__)
        return False
    return bool(verdict)
