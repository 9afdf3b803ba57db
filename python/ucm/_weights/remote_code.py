"""The Python files that `--trust-remote-code` imports and that shape KV."""

import json
import posixpath
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from transformers.dynamic_module_utils import get_relative_imports

from ucm._weights.file_digests import ModelFile, UnknownContentError
from ucm._weights.repos import Repo
from ucm._weights.source import ModelSource

_PROCESSORS = ("AutoProcessor", "AutoImageProcessor", "AutoVideoProcessor", "AutoFeatureExtractor")


def with_imports(folder: Path, module: str) -> list[str]:
    """The module's file and those that it imports, as far as they are there."""
    found, waiting = [], [f"{module}.py"]
    while waiting:
        if (name := waiting.pop()) not in found and (folder / name).is_file():
            found.append(name)
            imported = get_relative_imports(folder / name)
            waiting += (posixpath.join(posixpath.dirname(name), f"{each}.py") for each in imported)
    return sorted(found)


def _references(auto_map: Mapping[str, Any] | None, kinds: tuple[str, ...]) -> Iterator[str]:
    for kind, given in (auto_map or {}).items():
        if kind.startswith(kinds):
            several = given.values() if isinstance(given, Mapping) else given
            yield from filter(None, [given] if isinstance(given, str) else several)


def _inner_maps(config: Any) -> Iterator[Mapping[str, Any]]:
    for value in vars(config).values():
        if hasattr(value, "to_dict") and hasattr(value, "__dict__"):
            yield getattr(value, "auto_map", None) or {}
            yield from _inner_maps(value)
        elif isinstance(value, Mapping):
            yield value.get("auto_map") or {}


def _files(
    source: ModelSource,
    references: Iterable[str],
    name: str,
    revision: Any,
    code_revision: str | None,
) -> list[ModelFile]:
    files = []
    for reference in set(references):
        other, _, class_path = reference.rpartition("--")
        try:
            if other and other != name:
                repo = source.repo(other, code_revision)
            else:
                repo = source.repo(name, code_revision or revision)
        except UnknownContentError:
            continue  # whatever was imported is in the cache
        names = with_imports(repo.folder, class_path.rpartition(".")[0])
        files += [repo.file(each, role=f"code {other} {each}") for each in names]
    return files


def _processor_maps(repo: Repo) -> Iterator[Mapping[str, Any]]:
    for name in repo.names("*processor_config.json", "tokenizer_config.json"):
        config = json.loads((repo.folder / name).read_bytes())
        for part in (config, *config.values()):
            if isinstance(part, Mapping) and isinstance(part.get("auto_map"), Mapping):
                yield part["auto_map"]


def remote_code(source: ModelSource) -> list[ModelFile]:
    if not source.trust_remote_code:
        return []
    config, name, revision = source.hf_config, source.name, source.revision
    own_map = getattr(config, "auto_map", None) or {}
    files: list[ModelFile] = []
    if not type(config).__module__.startswith(("transformers.", "vllm.")):
        origin = source.config_name or name, source.config_revision or revision
        configs = _references(own_map, ("AutoConfig",))
        files += _files(source, configs, *origin, source.code_revision)
    # An engine's own classes leave only parts, such as a vision tower, to remote code.
    maps = [*_inner_maps(config), {key: own_map[key] for key in source.auto_classes & {*own_map}}]
    models = [each for auto_map in maps for each in _references(auto_map, ("AutoModel",))]
    files += _files(source, models, name, revision, source.code_revision)
    if source.takes_media:
        maps = [own_map, *_processor_maps(source.repo(name, revision))]
        processors = [each for auto_map in maps for each in _references(auto_map, _PROCESSORS)]
        # Only some of vLLM's classes pass --code-revision on to their processor.
        for each in {None, source.code_revision}:
            files += _files(source, processors, name, revision, each)
    return list({(file, file.role): file for file in files}.values())
