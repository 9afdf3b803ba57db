"""A purge, and the file beside the store's notes on its models that tells engines of one."""

import contextlib
import glob
import os
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from ucm._core import Settings
from ucm._errors import StoreError
from ucm._inspection.erasure_logs import LOCAL_NOTICE_SECONDS, LOCAL_POLL_SECONDS
from ucm._inspection.model_notes import (
    home_folder,
    make_home_folder,
    read_json,
    store_folders,
    write_json,
)
from ucm._inspection.reports import Tiers, reach, unseen
from ucm._inspection.scan import Inspection, ScanOptions, TierInfo, tiers_of


def _file_name(namespace: bytes | None) -> str:
    return f"{namespace.hex() if namespace else 'all'}.purged"


def announce_purge(tiers: Sequence[TierInfo], options: ScanOptions) -> str | None:
    """Returns once engines have had the time to stop saving, or else says why they cannot know."""
    now = time.time_ns()
    content = {"time": now, "used_before": min(now, options.used_before_ns)}
    errors = []
    # A directory may have been deleted under a running engine, or be read-only.
    for folder in (*store_folders(tiers), None):
        try:
            for name in map(_file_name, options.namespaces or [b""]):
                write_json((folder or make_home_folder()) / name, content)
        except OSError as error:
            errors.append(f"{error.filename} ({error.strerror})")
        else:
            time.sleep(LOCAL_NOTICE_SECONDS)
            return None
    return (
        f"A running vLLM may save these blocks again from its own cache, since UCM cannot write "
        f"{errors[0]}: run this as the server's user, or restart vLLM and purge again."
    )


def purge_namespace(settings: Settings, namespace: bytes) -> None:
    with contextlib.closing(Inspection(settings)) as inspection:
        reach(inspection, settings)
        tiers = Tiers(inspection, unseen)
        reports = tiers.scan("Purging", ScanOptions(namespaces={namespace}, removes=True))
        reports = tiers.erase_pools(reports, drops_unfinished=True)
    if gaps := [f"{each.tier.name}: {each.gap}" for each in reports if each.gap]:
        raise StoreError(f"some records may remain, so run `ucm purge` ({'; '.join(gaps)})")


class PurgeWatch:
    """Polls on threads of its own, since a mount may hang."""

    def __init__(self, settings: Settings, on_purge: Callable[[int], None]) -> None:
        """`on_purge` gets the time before which a record's last use lay if it was removed."""
        self.namespace: bytes | None = None
        self._on_purge = on_purge
        self._started_ns = time.time_ns()
        self._closed = threading.Event()
        for folder in (*store_folders(tiers_of(settings)), home_folder()):
            threading.Thread(None, self._watch, "ucm-purges", (folder,), daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def _watch(self, folder: Path) -> None:
        seen: dict[str, object] = {}
        while True:
            for name in map(_file_name, {None, self.namespace}):
                content = read_json(folder / name)
                match content:
                    case {"time": int(at), "used_before": int(used_before)}:
                        # Clocks step and differ between hosts, so they judge only the first look.
                        is_new = content != seen[name] if name in seen else at >= self._started_ns
                        if is_new:
                            self._on_purge(used_before)
                if content or name not in seen:
                    seen[name] = content
            if self._closed.wait(LOCAL_POLL_SECONDS):
                return


def deleted_but_open(patterns: Iterable[str]) -> list[str]:
    """A server goes on serving from such a file, and no path leads a purge to it."""
    wanted, found = [f"{pattern} (deleted)" for pattern in patterns], set()
    for link in glob.iglob("/proc/[0-9]*/fd/*"):
        with contextlib.suppress(OSError):
            target = os.readlink(link)
            if any(fnmatchcase(target, each) for each in wanted):
                found.add(f"process {link.split('/')[2]} still uses {target}")
    return [f"NOT purged: {each}. Restart it, and purge again." for each in sorted(found)]
