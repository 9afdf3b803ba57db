"""Which namespace an engine's KV belongs to now, and whether it may be cached at all."""

import socket
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any

from ucm._metrics import registry
from ucm._metrics.catalogue import IMPAIRMENTS
from ucm.integration.vllm._identity import namespaces
from ucm.integration.vllm._identity.model_digest import digest_here
from ucm.integration.vllm._identity.namespaces import Identity
from ucm.integration.vllm._patches import weight_calls
from ucm.logger import init_logger

logger = init_logger(__name__)


class NamespaceTracker:
    def __init__(
        self,
        vllm_config: Any,
        manager: Any,
        first: Future[Identity],
        on_change: Callable[[Identity], None],
        *,
        hosts: set[str],
        static_weights: bool,
    ) -> None:
        """`manager` is vLLM's KVCacheManager, or None inside a wrapper that hides it. The workers'
        `hosts` must have the weights that this one has."""
        self.unconfirmed_hosts = hosts - {socket.gethostname()}
        self._digests = {digest_here(vllm_config)} if self.unconfirmed_hosts else set()
        self._first: Future[Identity] | None = first
        self._reported: set[bytes] = set()
        self._on_change = on_change
        self._sees_resets = manager is not None
        self._has_own_cache = bool(vllm_config.cache_config.enable_prefix_caching)
        self._own_cache_is_empty = True
        self._own_cache_is_stale = False
        self._epoch = b""
        self._is_private = False
        self._updates = None if static_weights else weight_calls.watch(self._checked_epoch)
        if manager is not None:
            weight_calls.watch_resets(manager, self._note_reset)
        self._show_state()

    @property
    def reason_not_to_cache(self) -> str | None:
        """As the metrics name it."""
        if self._own_cache_is_stale:
            return "unusable"
        return "hashing_weights" if self._first else None

    def before_work(self) -> None:
        """Before a lookup, or a step that computes."""
        if self._updates and self._updates.have_changed():
            self._first = None
            self._own_cache_is_stale = self._has_own_cache and not self._own_cache_is_empty
            self._epoch = namespaces.private_epoch("the weights have changed")
            self._change(Identity(self._epoch))
            if self._own_cache_is_stale:
                logger.warning(
                    "nothing is cached until vLLM's prefix cache is reset, because it holds KV of "
                    "the old weights: call reset_prefix_cache"
                )
        self.adopt_first()

    def adopt_first(self) -> None:
        if self.unconfirmed_hosts or not (self._first and self._first.done()):
            return
        if not all(each.done() for each in self._digests):
            return
        identity, self._first = self._first.result(), None
        if len({each.result() for each in self._digests} | self._reported) > 1:
            reason = "the engine's hosts differ in the weights' files"
            identity = Identity(namespaces.private_epoch(reason))
        self._change(identity)

    def note_digests(self, by_host: Mapping[str, bytes]) -> None:
        self.unconfirmed_hosts -= by_host.keys()
        self._reported.update(by_host.values())

    def note_admission(self) -> None:
        self._own_cache_is_empty = False

    def note_pause(self) -> None:
        if self._updates:
            self._updates.after_pause()

    def note_connector_reset(self) -> None:
        if not self._sees_resets:
            self._note_reset(True)

    def _change(self, identity: Identity) -> None:
        self._is_private = not identity.weights
        self._show_state()
        self._on_change(identity)

    def _show_state(self) -> None:
        state = self.reason_not_to_cache or ("private" if self._is_private else None)
        for reason in IMPAIRMENTS:
            registry.update("cache_impaired", reason == state, reason)

    def _checked_epoch(self, is_idle: bool) -> bytes | None:
        """Empty for the weights that the engine started with; None while answers are of two."""
        if is_idle:
            self.note_pause()
        self.before_work()
        return None if self._own_cache_is_stale else self._epoch

    def _note_reset(self, is_empty: bool) -> None:
        if self._updates:
            self._updates.after_wake_or_reset()
        if is_empty:
            self._own_cache_is_empty, self._own_cache_is_stale = True, False
            self._show_state()
