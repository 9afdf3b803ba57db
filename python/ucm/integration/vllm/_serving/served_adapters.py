"""Names the adapter that an answer came from by its contents."""

import asyncio
from typing import Any

from ucm._rate_limit import warn_limited
from ucm._weights.file_digests import UnknownContentError, digest_files
from ucm.integration.vllm._engine.compat import is_tensorized
from ucm.integration.vllm._identity.sources import adapter_files, is_fetched_on_use
from ucm.logger import init_logger

logger = init_logger(__name__)


class ServedAdapters:
    """The API server cannot see when a worker reads an adapter. So one counts only while its files
    are older than the engine, and its name and number have stood for no others."""

    def __init__(self, started_at_ns: int) -> None:
        self._started_at_ns = started_at_ns
        self._digests: dict[int | str, bytes | None] = {}

    async def digest(self, request: Any) -> bytes | None:
        """None if it is in doubt."""
        keys = request.lora_int_id, request.lora_name
        try:
            digest: bytes | None = await asyncio.to_thread(self._read, request)
            if any(self._digests.get(key, digest) != digest for key in keys):
                raise UnknownContentError("its name or number has stood for other files")
        except (UnknownContentError, OSError) as reason:
            warn_limited(logger, "answers of adapter %r are not cached: %s", keys[1], reason)
            digest = None
        self._digests.update(dict.fromkeys(keys, digest))
        return digest

    def _read(self, request: Any) -> bytes:
        if request.load_inplace or is_tensorized(request) or is_fetched_on_use(request.lora_path):
            raise UnknownContentError("vLLM may load other files for it at any time")
        digest = digest_files(adapter_files(request.lora_path), self._started_at_ns)
        return digest + bytes([getattr(request, "is_3d_lora_weight", False)])
