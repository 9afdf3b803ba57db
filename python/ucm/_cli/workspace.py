from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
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

    def remove_pool(self) -> None:
        """A pool can outlive its server, and would hide a disk tier that does not work."""
        for pool in self.pools.iterdir():
            pool.unlink()


@contextmanager
def temporary_workspace() -> Iterator[Workspace]:
    folder_in = partial(TemporaryDirectory, prefix="ucm-", ignore_cleanup_errors=True)
    # /var/tmp, because /tmp is often memory too.
    with folder_in(dir="/var/tmp") as root, folder_in(dir=POOLS) as pools:
        yield Workspace(Path(root), Path(pools))
