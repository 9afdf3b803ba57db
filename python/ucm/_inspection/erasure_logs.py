"""Which tenants were erased, and when. Each place that keeps data has a log of its own."""

import json
import os
import re
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from pathlib import Path

from ucm import _native
from ucm._core import Settings
from ucm._errors import StoreError
from ucm._inspection.model_notes import home_folder, read_json, store_folders, write_json
from ucm._inspection.scan import ANY_AGE, Inspection, Medium, TierInfo, tiers_of

Erasures = Mapping[bytes, int]  # by tag, the time of the latest, in ns since 1970

NAME = "tenants.erased"
# Each poll takes the GIL from the thread that schedules or launches steps.
LOCAL_POLL_SECONDS, REMOTE_POLL_SECONDS = 0.5, 2.0
# After these, every engine has seen a change.
LOCAL_NOTICE_SECONDS, REMOTE_NOTICE_SECONDS = LOCAL_POLL_SECONDS + 0.25, REMOTE_POLL_SECONDS + 1
MAX_ENTRIES = 10_000
_MAX_BYTES = 1 << 20
_TAG = re.compile("[0-9a-f]{32}")
_adding = threading.Lock()


def _parse(content: object) -> dict[bytes, int]:
    entries = content.items() if isinstance(content, dict) else ()
    return {
        bytes.fromhex(tag): at
        for tag, at in entries
        if _TAG.fullmatch(tag) and isinstance(at, int) and 0 < at < ANY_AGE
    }


def newer(erasures: Erasures, than: Erasures) -> dict[bytes, int]:
    return {tag: at for tag, at in erasures.items() if at > than.get(tag, 0)}


class Log:
    """A log that is absent or damaged is empty."""

    is_remote = False  # as of the latest read

    def read(self) -> Erasures:
        raise NotImplementedError

    def _write(self, content: dict[str, int]) -> None:
        raise NotImplementedError

    def close(self) -> None:
        pass

    def add(self, erasures: Erasures) -> None:
        """Another process that adds at the same moment may undo it."""
        with _adding:
            known = self.read()
            if added := newer(erasures, known):
                entries = sorted({**known, **added}.items(), key=lambda entry: entry[1])
                self._write({tag.hex(): at for tag, at in entries[-MAX_ENTRIES:]})


class FileLog(Log):
    def __init__(self, path: Path) -> None:
        self.path = path
        self._version: object = None
        self._erasures: Erasures = {}

    def read(self) -> Erasures:
        self.is_remote = _native.refresh_if_shared(*map(os.fsencode, (self.path.parent, self.path)))
        try:
            status = self.path.lstat()
        except OSError:
            return {}
        if (version := (status.st_ino, status.st_ctime_ns, status.st_size)) != self._version:
            content = read_json(self.path, _MAX_BYTES)
            # A file's times are coarse, so one that has just changed may change again unseen.
            is_settled = content is not None and abs(time.time() - status.st_ctime) > 1
            self._version, self._erasures = version if is_settled else None, _parse(content)
        return self._erasures

    def _write(self, content: dict[str, int]) -> None:
        try:
            write_json(self.path, content)
        except OSError as error:
            raise StoreError(f"cannot write {self.path} ({error.strerror})") from None


class RemoteLog(Log):
    is_remote = True

    def __init__(self, settings: Settings, tier: TierInfo) -> None:
        self._settings, self._tier = settings, tier
        self._inspection: Inspection | None = None

    def close(self) -> None:
        if self._inspection:
            self._inspection.close()

    def _opened(self) -> Inspection:
        self._inspection = self._inspection or Inspection(self._settings)
        return self._inspection

    def read(self) -> Erasures:
        content = self._opened().get_object(self._tier, NAME, _MAX_BYTES)
        try:
            return _parse(json.loads(content))
        except (ValueError, RecursionError):
            return {}

    def _write(self, content: dict[str, int]) -> None:
        self._opened().put_object(self._tier, NAME, json.dumps(content).encode())


def log_of_answers(file: Path) -> FileLog:
    return FileLog(Path(f"{file}.erased"))


def home_log() -> FileLog:
    """For the engines of a store that has nowhere else to tell them. No host follows it."""
    return FileLog(home_folder() / NAME)


def logs_of(settings: Settings, tiers: Sequence[TierInfo]) -> dict[int, Log]:
    """By the tier's index, from the top down. Close each."""
    return {
        tier.index: FileLog(store_folders([tier])[0] / NAME)
        if tier.medium is Medium.DIRECTORY
        else RemoteLog(settings, tier)
        for tier in tiers
        if tier.medium in (Medium.DIRECTORY, Medium.BUCKET, Medium.VALKEY)
    }


class ErasureWatch:
    """Polls each log on a thread of its own, since a tier may hang."""

    def __init__(
        self, settings: Settings, on_erasure: Callable[[Erasures], None], *, at_home: bool = False
    ) -> None:
        """`on_erasure` gets the times up to which a tenant's data is to go, by this host's clock.
        Its first calls give the erasures from before the start."""
        self._on_erasure = on_erasure
        self._started_ns = time.time_ns()
        self._closed = threading.Event()
        self._lock = threading.Lock()
        self._seen: dict[bytes, int] = {}
        logs = [*logs_of(settings, tiers_of(settings)).values(), *[home_log()] * at_home]
        self._first_looks = [threading.Event() for _ in logs]
        for each in zip(logs, self._first_looks, strict=True):
            threading.Thread(None, self._watch, "ucm-erasures", each, daemon=True).start()

    def wait_for_first_look(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        for look in self._first_looks:
            look.wait(deadline - time.monotonic())

    def close(self) -> None:
        self._closed.set()

    def _watch(self, log: Log, first_look: threading.Event) -> None:
        earlier: Erasures | None = None
        with closing(log):
            while True:
                try:
                    erasures = log.read()
                except StoreError:  # the store warns of a tier that is down
                    pass
                else:
                    if erasures is not earlier:
                        self._note(erasures, is_first=earlier is None)
                    earlier = erasures
                first_look.set()
                if self._closed.wait(REMOTE_POLL_SECONDS if log.is_remote else LOCAL_POLL_SECONDS):
                    return

    def _note(self, erasures: Erasures, *, is_first: bool) -> None:
        with self._lock:
            added, now = newer(erasures, self._seen), time.time_ns()
            self._seen |= added
        # Clocks differ between hosts, so they judge only the first look.
        past = self._started_ns if is_first else 0
        if added:
            self._on_erasure({tag: at if at < past else now for tag, at in added.items()})
