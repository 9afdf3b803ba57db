"""Names LoRA adapters by their contents."""

from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from ucm.integration.vllm._file_digests import UnknownContentError, digest_files, identity
from ucm.integration.vllm._model_files import adapter_files
from ucm.logger import init_logger

logger = init_logger(__name__)


class Adapter:
    """Workers keep an adapter by its number, and may read its files again at any time. So once the
    files behind a number or a name change, nobody knows which weights are in use."""

    def __init__(self, request: Any, started_at_ns: int, thread: ThreadPoolExecutor) -> None:
        self._name = request.lora_name
        self._path = request.lora_path
        self._in_doubt = False
        self._files = self._identify_files()
        self._digest: Future[bytes] = thread.submit(
            lambda: digest_files(adapter_files(self._path), started_at_ns)
        )

    def digest(self) -> bytes | None:
        """None while it is being computed, and empty if the adapter cannot be cached."""
        if not self._digest.done():
            return None
        if error := self._digest.exception():
            self._doubt(str(error))
        elif self._identify_files() != self._files:
            self._doubt("its files have changed")
        return b"" if self._in_doubt else self._digest.result()

    def confirm(self, request: Any) -> None:
        if request.lora_path != self._path:
            self._doubt("its name or number now stands for other files")

    def _identify_files(self) -> list[str] | None:
        try:
            return [identity(file) for file in adapter_files(self._path)]
        except (OSError, UnknownContentError):
            return None

    def _doubt(self, reason: str) -> None:
        if not self._in_doubt:
            logger.warning("adapter %r is not cached until a restart: %s", self._name, reason)
        self._in_doubt = True


class Adapters:
    def __init__(self, started_at_ns: int) -> None:
        self._started_at_ns = started_at_ns
        self._thread = ThreadPoolExecutor(1, "ucm-adapters")
        self._known: dict[int | str, Adapter] = {}

    def get(self, request: Any) -> Adapter:
        keys = (request.lora_int_id, request.lora_name)
        known = [self._known[key] for key in keys if key in self._known]
        for earlier in known:
            earlier.confirm(request)
        adapter = known[0] if known else Adapter(request, self._started_at_ns, self._thread)
        for key in keys:
            self._known.setdefault(key, adapter)
        return adapter
