"""A config file, in YAML or JSON."""

import json
import os
from pathlib import Path
from typing import Any

import yaml

from ucm._errors import BadInputError
from ucm._settings.names import NAME_KEYS

_MAX_FILE_BYTES = 1 << 20
_MAX_DEPTH = 16
_TAG = "tag:yaml.org,2002:"
_RESPELT_TAGS = {f"{_TAG}{kind}" for kind in ("int", "float", "timestamp")}


class _Loader(yaml.SafeLoader):
    """Keeps names as they are written. To YAML, 1.10 is 1.1 and 010 is 8."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        for key, value in node.value if isinstance(node, yaml.MappingNode) else ():
            if (
                key.tag == f"{_TAG}str"
                and str(key.value) in NAME_KEYS
                and value.tag in _RESPELT_TAGS
            ):
                value.tag = f"{_TAG}str"
        return super().construct_mapping(node, deep)


def _with_names_as_text(level: dict[str, Any]) -> dict[str, Any]:
    """JSON has one spelling for a whole number, but not for a fraction."""
    return level | {key: str(level[key]) for key in NAME_KEYS if type(level.get(key)) is int}


def _refuse_costly_yaml(text: bytes) -> None:
    depth = 0
    for event in yaml.parse(text):
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        if depth > _MAX_DEPTH:
            raise ValueError(f"it nests too deeply, past {_MAX_DEPTH} levels")
        if isinstance(event, yaml.AliasEvent):  # a few lines of these can stand for gigabytes
            raise ValueError("it uses a YAML alias: write the value out")


def _read_bytes(path: object, setting: str) -> bytes:
    if not isinstance(path, str | os.PathLike):
        raise BadInputError(f"{setting} is {path!r:.100}: give the path of a YAML file")
    try:
        with Path(path).expanduser().open("rb") as file:
            text = file.read(_MAX_FILE_BYTES + 1)
    except (OSError, ValueError, RuntimeError) as error:
        cause = getattr(error, "strerror", error)
        raise BadInputError(f"cannot read {setting} {path} ({cause}): correct the path") from None
    if len(text) > _MAX_FILE_BYTES:
        raise BadInputError(f"{path} is larger than 1 MiB, so it is not a config file")
    return text


def _load(text: bytes) -> object:
    try:  # YAML refuses JSON that is indented with tabs
        return json.loads(text, object_hook=_with_names_as_text)
    except (ValueError, RecursionError):
        _refuse_costly_yaml(text)
        return yaml.load(text, _Loader)


def read_config_file(path: object, setting: str) -> dict[str, Any]:
    text = _read_bytes(path, setting)
    try:
        content = _load(text)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        if error.problem == "found unhashable key":  # how YAML sees {{ name }}
            raise BadInputError(
                f"{path}{line} has a template, and UCM expands none: write the value out"
            ) from None
        raise BadInputError(
            f"{path}{line} is not valid YAML: {error.problem}. Check its indentation, "
            "which takes plain spaces"
        ) from None
    except yaml.reader.ReaderError as error:
        cause = f"{error.reason}, at offset {error.position}"
        raise BadInputError(f"{path} is not UTF-8 text ({cause}): save it as UTF-8") from None
    except ValueError as error:
        raise BadInputError(f"{path}: {error}") from None
    if content is not None and not isinstance(content, dict):
        raise BadInputError(f"{path} must hold keys and values, such as 'ucm_connectors:'")
    return content or {}
