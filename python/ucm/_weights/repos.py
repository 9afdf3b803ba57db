"""Where a model's files are on this host: a folder, or the cache of a hub."""

import functools
import glob
import importlib
import json
import os
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import huggingface_hub

from ucm._weights.file_digests import Download, ModelFile, UnknownContentError


@dataclass(frozen=True)
class Repo:
    folder: Path
    download: Download | None = None

    def names(self, *patterns: str) -> list[str]:
        """Like vLLM, and unlike pathlib, it skips hidden files."""
        found = {name for each in patterns for name in glob.glob(each, root_dir=self.folder)}
        return sorted(found)

    def file(self, name: str, role: str = "") -> ModelFile:
        file = ModelFile(self.folder, name)
        file.role, file.download = role, self.download
        return file

    def by_name(self, *patterns: str) -> list[ModelFile]:
        """Files whose names say what they are for."""
        return [self.file(name, role=name) for name in self.names(*patterns)]


@dataclass(frozen=True)
class _HubSnapshot:
    folder: Path
    revision: str

    def check_revision(self, since_ns: int) -> None:
        snapshots = self.folder.parent
        branch = snapshots.with_name("refs") / self.revision
        has_moved = branch.exists() and branch.stat().st_ctime_ns > since_ns
        if has_moved and len(os.listdir(snapshots)) > 1:
            raise UnknownContentError(f"{branch} changed after the engine started")

    def listed_hash(self, file: Path, since_ns: int) -> str | None:
        return self._listing.get(str(file.relative_to(self.folder)))

    @functools.cached_property
    def _listing(self) -> dict[str, str]:
        """huggingface_hub keeps one beside each snapshot, unless files were fetched one by one."""
        tree = self.folder.parent.with_name("trees") / f"{self.folder.name}.json"
        try:
            files = json.loads(tree.read_bytes())["files"]
            return {name: each.get("lfs_sha256") or each["blob_id"] for name, each in files.items()}
        except (OSError, ValueError, LookupError):
            return {}


@dataclass(frozen=True)
class _ModelScopeSnapshot:
    folder: Path
    name: str
    revision: str

    def check_revision(self, since_ns: int) -> None:
        """A revision's folder is updated in place, so its files' own times tell."""

    def listed_hash(self, file: Path, since_ns: int) -> str | None:
        sha256, committed_at = self._listing.get(str(file.relative_to(self.folder)), (None, 0))
        return sha256 if committed_at * 1e9 < since_ns else None

    @functools.cached_property
    def _listing(self) -> dict[str, tuple[str, float]]:
        """ModelScope's cache keeps no hashes, but the hub has just been reached for the files."""
        api = importlib.import_module("modelscope.hub.api").HubApi()
        try:
            if hasattr(api, "list_repo_files"):  # from 1.38, where get_model_files has no hashes
                files = api.list_repo_files(self.name, "model", revision=self.revision)
                return {each.path: (each.sha256, _seconds(each.last_modified)) for each in files}
            files = api.get_model_files(self.name, revision=self.revision, recursive=True)
            return {each["Path"]: (each["Sha256"], each.get("CommittedDate", 0)) for each in files}
        except Exception as error:  # its errors have no common kind
            raise UnknownContentError(f"ModelScope does not list {self.name} ({error})") from None


def _seconds(time: Any) -> float:
    return time.timestamp() if isinstance(time, datetime) else 0


def _in_modelscope(name: str, revision: str | None, cache_dir: str | None) -> Repo:
    try:
        library = importlib.import_module("modelscope.hub.snapshot_download")
        folder = library.snapshot_download(
            model_id=name, revision=revision, cache_dir=cache_dir, local_files_only=True
        )
    except Exception:  # its errors have no common kind
        raise UnknownContentError(f"{name} is neither a folder nor in ModelScope's cache") from None
    return Repo(Path(folder), _ModelScopeSnapshot(Path(folder), name, revision or "master"))


def _in_hub(name: str, revision: Any, cache_dir: str | None) -> Repo:
    revision = getattr(revision, "resolved", revision) or "main"
    try:
        folder = huggingface_hub.snapshot_download(
            name, revision=revision, cache_dir=cache_dir, local_files_only=True, allow_patterns=[]
        )
    except (OSError, ValueError):
        raise UnknownContentError(
            f"{name} is neither a folder nor in the Hugging Face cache"
        ) from None
    return Repo(Path(folder), _HubSnapshot(Path(folder), revision))


def find_repo(
    name: str, revision: Any = None, cache_dir: str | None = None, *, in_modelscope: bool
) -> Repo:
    if (local := Path(os.path.expanduser(name))).exists():
        return Repo(local)
    find = _in_modelscope if in_modelscope else _in_hub
    return find(name, revision, cache_dir)
