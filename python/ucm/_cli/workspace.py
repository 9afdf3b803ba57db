import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

POOLS = "/dev/shm"


@dataclass(frozen=True)
class Workspace:
    """A store's directory and a place for its pool, apart from any other UCM on the machine."""

    root: Path
    pools: Path

    @property
    def disk(self) -> Path:
        return self.root / "kv"

    def store_config(self, **more: Any) -> dict[str, Any]:
        return {"storage_backends": str(self.disk), "cache_directory": str(self.pools), **more}

    def settings(self, **store: Any) -> dict[str, Any]:
        entry = {
            "ucm_connector_name": "UcmPipelineStore",
            "ucm_connector_config": self.store_config(**store),
        }
        return {"ucm_connectors": [entry]}

    def files(self) -> list[Path]:
        """Records and temporary files. Unlike a glob, a walk survives a bucket's removal."""
        root = self.disk / "ucm-v1"
        buckets = (each for each in os.walk(root) if Path(each[0]).parent == root)
        return sorted(Path(bucket, name) for bucket, _, names in buckets for name in names)

    def records(self) -> list[Path]:
        return [file for file in self.files() if not file.suffix]

    def remove_pool(self) -> None:
        """A pool can outlive its server, and would hide a disk tier that does not work."""
        for pool in self.pools.iterdir():
            pool.unlink()


@contextmanager
def temporary_workspace() -> Iterator[Workspace]:
    # /var/tmp, because /tmp is often memory too.
    made = [Path(tempfile.mkdtemp(prefix="ucm-", dir=place)) for place in ("/var/tmp", POOLS)]
    try:
        yield Workspace(*made)
    finally:
        for directory in made:
            shutil.rmtree(directory, ignore_errors=True)
