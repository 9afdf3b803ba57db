"""Names each media item by the tensors that the model gets for it.

vLLM's own name will not do. It may be a client's, a number, or a hash of either, and all can look
like a hash of the contents.
"""

import weakref
from collections import OrderedDict
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from vllm.multimodal.hasher import MultiModalHasher

from ucm._rate_limit import warn_limited
from ucm.logger import init_logger

logger = init_logger(__name__)

_MAX_NAMES = 1 << 16  # more than vLLM's caches hold
_LONGEST_NAME = 256  # that is remembered; clients choose theirs


@dataclass
class _Known:
    digest: str | None  # None once the name has stood for unknown contents, or for two
    data: Callable[[], Any]  # a weak reference


class MediaDigests:
    def __init__(self, vllm_config: Any) -> None:
        media = vllm_config.model_config.multimodal_config
        self._algorithm = media.mm_hasher_algorithm if media else "sha256"
        self._known: OrderedDict[str, _Known] = OrderedDict()  # by vLLM's name, oldest use first
        # One, so that a name's first contents are those that vLLM saw first.
        self._thread = ThreadPoolExecutor(1, "ucm-media")

    def start(self, items: Sequence[Any]) -> Future[list[str | None]]:
        """A digest for each item, or None if its KV must not be cached."""
        named = [(name_of(item)[:_LONGEST_NAME], item.data) for item in items]  # vLLM drops data
        return self._thread.submit(lambda: [self._digest(*each) for each in named])

    def _digest(self, name: str, data: Any) -> str | None:
        # vLLM's own caches go by the name, and may give a request the KV of an earlier item.
        known = self._known.pop(name, None)
        is_same = known and data is not None and known.data() is data
        digest = known.digest if known and is_same else self._hash(data)
        if known and known.digest and digest and known.digest != digest:
            warn_limited(logger, "media are not cached: a client gave two of them one UUID")
        if known and known.digest != digest:
            digest = None
        self._known[name] = _Known(digest, weakref.ref(data) if data is not None else lambda: None)
        if len(self._known) > _MAX_NAMES:
            self._known.popitem(last=False)
        return digest

    def _hash(self, data: Any) -> str | None:
        if not data or "monotonic_id" in data:
            warn_limited(
                logger,
                "media are not cached, because the scheduler does not get their contents, as with "
                "--mm-processor-cache-type shm: use lru, or set trust_media_uuids",
            )
            return None
        try:
            return str(MultiModalHasher.hash_kwargs(self._algorithm, tensors=data.get_data()))
        except Exception as error:  # no input, however odd, may stop the engine
            warn_limited(logger, "media are not cached, because they cannot be hashed: %s", error)
            return None


def name_of(item: Any) -> str:
    return str(item.mm_hash or item.identifier)
