"""Records requests in the form that `ucm replay` reads."""

import contextlib
import hashlib
import json
import os
import secrets
import threading
import time
from collections import deque
from pathlib import Path
from typing import NamedTuple

from ucm._errors import StoreError
from ucm._ids import split_ids
from ucm._prefix.groups import Geometry
from ucm._prefix.scheduler.request import Chain
from ucm._rate_limit import warn_limited
from ucm._sizes import size_text
from ucm.logger import init_logger

logger = init_logger(__name__)

_PERIOD = 0.5  # seconds between writes
_MAX_WAITING = 4096  # requests, while a disk hangs
_ID_BYTES = 6  # as a number, any reader of JSON takes it exactly


class _Entry(NamedTuple):
    arrived_at: float
    prompt_tokens: int
    output_tokens: int
    ids: bytes


class TraceRecorder:
    """Anyone can compute a guessed prompt's block ids. So the trace has their digests under a key
    that never leaves this process."""

    def __init__(self, folder: Path, capacity: int, geometry: Geometry) -> None:
        self._capacity, self._geometry = capacity, geometry
        name = f"trace-{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{secrets.token_hex(4)}"
        self._file = folder.expanduser() / f"{name}.jsonl"
        self._key = secrets.token_bytes(32)
        self._chains: dict[str, Chain] = {}
        self._waiting: deque[_Entry] = deque()
        self._closed = threading.Event()
        self._thread = threading.Thread(None, self._run, "ucm-trace", daemon=True)
        self._thread.start()
        logger.info("Recording a trace in %s", self._file)

    def add(self, request_id: str, chain: Chain) -> None:
        self._chains[request_id] = chain

    def finish(self, request_id: str, arrived_at: float, prompt: int, output: int) -> None:
        if not (chain := self._chains.pop(request_id, None)) or self._closed.is_set():
            return
        if len(self._waiting) >= _MAX_WAITING:
            warn_limited(logger, "the trace leaves requests out: %s is too slow", self._file.parent)
            return
        with contextlib.suppress(StoreError):  # its lookup has warned of the same
            if ids := chain.ids(self._geometry.reusable(prompt)):
                self._waiting.append(_Entry(arrived_at, prompt, output, ids))

    def close(self) -> None:
        self._closed.set()
        self._thread.join(2 * _PERIOD)

    def _run(self) -> None:
        is_last = False
        try:
            while not is_last:
                is_last = self._closed.wait(_PERIOD)
                if entries := [self._waiting.popleft() for _ in range(len(self._waiting))]:
                    self._append(b"".join(map(self._line, entries)))
        except (OSError, StoreError) as error:
            self._closed.set()
            logger.warning("the trace in %s ends here: %s", self._file, error)

    def _line(self, entry: _Entry) -> bytes:
        """An id for each record of the prompt, the last of which may be short."""
        ids, stride = split_ids(entry.ids), self._geometry.record_tokens // self._geometry.id_tokens
        ends = ids[stride - 1 : -1 : stride] + ids[-1:]
        digests = (hashlib.blake2s(each, key=self._key, digest_size=_ID_BYTES) for each in ends)
        request = {
            "timestamp": round(entry.arrived_at * 1000),
            "input_length": entry.prompt_tokens,
            "output_length": entry.output_tokens,
            "block_tokens": self._geometry.record_tokens,
            "hash_ids": [int.from_bytes(each.digest()) for each in digests],
        }
        return json.dumps(request, separators=(",", ":")).encode() + b"\n"

    def _append(self, lines: bytes) -> None:
        """Whole lines only. The traces of other runs and engines count against the capacity."""
        folder = self._file.parent
        folder.mkdir(0o700, parents=True, exist_ok=True)
        room = self._capacity
        for each in folder.glob("trace-*.jsonl"):
            with contextlib.suppress(FileNotFoundError):
                room -= each.stat().st_size
        if fitting := lines[: lines.rfind(b"\n", 0, max(room, 0)) + 1]:
            flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW
            with open(os.open(self._file, flags, 0o600), "ab", buffering=0) as file:
                size = file.tell()
                if file.write(fitting) != len(fitting):
                    file.truncate(size)
                    raise StoreError("its disk is full")
        if len(fitting) < len(lines):
            raise StoreError(
                f"the traces there have reached trace_capacity, {size_text(self._capacity)}: "
                "remove some or raise it, and restart"
            )
