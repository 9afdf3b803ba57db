"""Names LoRA adapters by their contents."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ucm._background import in_background
from ucm._weights.file_digests import UnknownContentError, digest_files, identity
from ucm.integration.vllm._engine.compat import is_tensorized
from ucm.integration.vllm._identity.sources import adapter_files, is_fetched_on_use
from ucm.integration.vllm._patches import added_adapters
from ucm.logger import init_logger

logger = init_logger(__name__)

# Two writes within one tick of the kernel's clock leave the same ctime.
_CLOCK_TICK = 0.02
_ANY_TIME = 2**63


def _identify(path: str) -> list[str] | None:
    try:
        return [identity(file) for file in adapter_files(path)]
    except (OSError, UnknownContentError):
        return None


def _settled_files(path: str) -> list[str] | None:
    """Any write after this returns changes their identity."""
    files = _identify(path)
    time.sleep(_CLOCK_TICK)
    return files


def _times(path: str) -> dict[Path, int]:
    """A mount's clock may be ahead of this host's."""
    try:
        return {file: max(time.time_ns(), file.stat().st_ctime_ns) for file in adapter_files(path)}
    except (OSError, UnknownContentError):
        return {}


def _keys(request: Any) -> tuple[int, str]:
    return request.lora_int_id, request.lora_name


def _source(request: Any) -> tuple[str, bool]:
    return request.lora_path, getattr(request, "is_3d_lora_weight", False)


class Adapter:
    """Workers keep an adapter by its number, and may read its files again at any time; vLLM keeps
    its KV by its name. So once the files behind either change, nobody knows which weights count."""

    def __init__(self, request: Any) -> None:
        self._name = request.lora_name
        self._path = request.lora_path
        self._source = _source(request)
        self.is_uncacheable = False
        self.unchanged_since = _times(self._path)
        self.files = _settled_files(self._path)
        self._digest = in_background(lambda: digest_files(adapter_files(self._path), _ANY_TIME))

    def digest(self) -> bytes | None:
        """None while it is being computed, and empty if the adapter cannot be cached."""
        if not self._digest.done():
            return None
        if error := self._digest.exception():
            self.disable_caching(str(error))
        elif _identify(self._path) != self.files:
            self.disable_caching("its files have changed")
        return b"" if self.is_uncacheable else self._digest.result()

    def stands_for(self, request: Any) -> bool:
        is_same = _source(request) == self._source and _identify(self._path) == self.files
        return is_same and not self.is_uncacheable

    def disable_caching(self, reason: str) -> None:
        if not self.is_uncacheable:
            logger.warning("adapter %r is not cached until a restart: %s", self._name, reason)
        self.is_uncacheable = True


class Adapters:
    """Workers load an adapter for a request that names it, or earlier, when told to add it."""

    def __init__(self, lora_config: Any) -> None:
        self._known: dict[int | str, Adapter] = {}
        self._sees_additions = lora_config is not None and added_adapters.watch(self)

    def knows(self, request: Any) -> bool:
        return request.lora_int_id in self._known

    def files_of(self, requests: Iterable[Any]) -> dict[Path, int]:
        """Of those that can be cached, each with a time since which it has not changed."""
        adapters = {self._known[each.lora_int_id] for each in requests if each and self.knows(each)}
        sure = (each for each in adapters if not each.is_uncacheable)
        return {file: since for each in sure for file, since in each.unchanged_since.items()}

    def get(self, request: Any) -> Adapter:
        is_loaded = request.lora_int_id in self._known
        adapter = self._register(request)
        if not self._sees_additions:
            adapter.disable_caching("UCM cannot tell when this version of vLLM loads it")
        elif request.load_inplace:  # too often to tell which files a step has read
            adapter.disable_caching("with load_inplace, vLLM reads its files again at every step")
        elif is_tensorized(request):
            adapter.disable_caching("Tensorizer reads it, so give its files as lora_path instead")
        elif not is_loaded and is_fetched_on_use(request.lora_path):
            adapter.disable_caching(
                "a worker may fetch a newer one from the Hub, so name a folder instead"
            )
        return adapter

    @contextmanager
    def adding(self, request: Any) -> Iterator[None]:
        """One that fails to load is not noted, so that it can be fixed and added again."""
        self._confirm(request)
        files = _settled_files(request.lora_path)  # None if they are yet to be downloaded
        yield
        adapter = self._register(request)
        if files not in (None, adapter.files):
            adapter.disable_caching("its files changed while it was loaded")

    def _confirm(self, request: Any) -> list[Adapter]:
        """Those that are known by the request's number or name."""
        known = [self._known[key] for key in _keys(request) if key in self._known]
        if not all(adapter.stands_for(request) for adapter in known):
            for adapter in known:
                adapter.disable_caching("the files behind its name or number have changed")
        return known

    def _register(self, request: Any) -> Adapter:
        known = self._confirm(request)
        adapter = known[0] if known else Adapter(request)
        for key in _keys(request):
            self._known.setdefault(key, adapter)
        return adapter
