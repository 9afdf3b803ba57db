"""3FS without RDMA: mounts that cache as its own do, and a stand-in for its client library."""

import ctypes
import functools
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from harness.backends.nfs import Nfs, build

_LIBRARY = "libhf3fs_api_shared.so"
_SWITCHES = ("is_stalled", "is_dead", "daemon", "io_error", "creation_error")
_COUNTS = (
    "files", "buffers", "most_buffers", "named_buffers", "rings", "rings_made", "most_in_flight"
)  # fmt: skip


class Controls(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int32) for name in _SWITCHES + _COUNTS),
        ("breach", ctypes.c_char * 128),
    )


@functools.cache
def _load_stand_in() -> Controls:
    """Once it is loaded, this process's dlopen finds it by its name alone."""
    with tempfile.TemporaryDirectory() as place:
        flags = ("-shared", "-fPIC", f"-Wl,-soname,{_LIBRARY}")
        library = ctypes.CDLL(str(build("hf3fs_stand_in.c", Path(place, _LIBRARY), *flags)))
    return Controls.in_dll(library, "stand_in")


class Ds3fs(Nfs):
    """For the stores of this process."""

    tier = "DS3FS"
    caching = "3fs"

    def __init__(self, root: Path) -> None:
        self.library = _load_stand_in()
        super().__init__(root)
        (self.root / "3fs-virt").touch()

    @contextmanager
    def stalled(self) -> Iterator[None]:
        """The mounts answer, but no ring does."""
        self.library.is_stalled = True
        try:
            yield
        finally:
            self.library.is_stalled = False

    @contextmanager
    def paused(self) -> Iterator[None]:
        with self.stalled(), super().paused():
            yield

    def kill(self) -> None:
        self.library.is_dead = True
        super().kill()

    def restart(self) -> None:
        self.library.daemon += 1
        self.library.is_dead = False
        super().restart()
