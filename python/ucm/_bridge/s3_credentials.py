"""Keeps the C library's S3 tier supplied with the AWS profile and with fresh keys."""

import os
import threading
import weakref
from contextlib import ExitStack

from ucm import _native
from ucm._background import in_background
from ucm._bridge.aws_chain import Chain, Keys
from ucm._errors import BadInputError, StoreError
from ucm._rate_limit import warn_limited
from ucm.logger import init_logger

logger = init_logger(__name__)

START_SECONDS = 15.0
POLL_SECONDS = 1.0

# A process's stores share one, so that it takes its role once.
_chains: weakref.WeakValueDictionary[object, Chain] = weakref.WeakValueDictionary()


def _chain() -> Chain:
    variables = (each for each in os.environ.items() if each[0].startswith(("AWS_", "HOME")))
    return _chains.setdefault((os.getpid(), frozenset(variables)), Chain())


def _first_keys(chain: Chain) -> Keys:
    seconds = POLL_SECONDS if chain.last_keys else START_SECONDS
    try:
        return in_background(chain.keys).result(seconds)
    except StoreError as error:
        failure = error
    except TimeoutError:
        failure = StoreError(f"S3 has no credentials yet: their source gave none in {seconds:g} s")
    if chain.last_keys:
        return chain.last_keys
    raise failure


def _set_keys(bridge_id: bytes, keys: Keys) -> None:
    _native.check(_native.s3_profile_set_keys(bridge_id, *map(os.fsencode, keys)))


def _follow(bridge_id: bytes, chain: Chain, closed: threading.Event) -> None:
    while not closed.wait(POLL_SECONDS):
        try:
            _set_keys(bridge_id, chain.keys())
        except StoreError as error:
            warn_limited(logger, "%s. UCM will try again", error)


def supply(bridge_id: bytes, cleanup: ExitStack) -> None:
    chain = _chain()
    try:
        _native.check(_native.s3_profile_add(bridge_id, *map(os.fsencode, chain.settings())))
    except BadInputError as error:  # the C library's reader is more lenient
        warn_limited(logger, "S3 takes no role, only a profile's own keys, because %s", error)
        return
    cleanup.callback(_native.s3_profile_remove, bridge_id)
    try:
        _set_keys(bridge_id, _first_keys(chain))
    except BadInputError:
        raise
    except StoreError as error:  # the store starts as if S3 were down
        _native.s3_profile_fail(bridge_id, os.fsencode(str(error)))
    closed = threading.Event()
    cleanup.callback(closed.set)
    arguments = (bridge_id, chain, closed)
    threading.Thread(None, _follow, "ucm-credentials", arguments, daemon=True).start()
