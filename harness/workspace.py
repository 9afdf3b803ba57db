"""The package's own workspace, with what only tests and benchmarks ask of it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ucm._cli import workspace


class Workspace(workspace.Workspace):
    def files(self) -> list[Path]:
        """Records and temporary files. Unlike a glob, a walk survives a bucket's removal."""
        root = self.disk / "ucm-v1"
        buckets = (each for each in os.walk(root) if Path(each[0]).parent == root)
        return sorted(Path(bucket, name) for bucket, _, names in buckets for name in names)

    def records(self) -> list[Path]:
        return [file for file in self.files() if not file.suffix]


@contextmanager
def temporary_workspace() -> Iterator[Workspace]:
    with workspace.temporary_workspace() as made:
        yield Workspace(made.root, made.pools)
