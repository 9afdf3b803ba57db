"""A config file, in YAML or JSON."""

import json
import os
from pathlib import Path
from typing import Any

import yaml

from ucm._errors import BadInputError

_MAX_FILE_BYTES = 1 << 20
_MAX_DEPTH = 16


def _refuse_costly_yaml(text: bytes) -> None:
    depth = 0
    for event in yaml.parse(text):
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        if depth > _MAX_DEPTH:
            raise ValueError(f"it nests too deeply, past {_MAX_DEPTH} levels")
        if isinstance(event, yaml.AliasEvent):  # a few lines of these can stand for gigabytes
            raise ValueError("it uses a YAML alias: write the value out")


def read_bytes(path: object, setting: str) -> bytes:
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
        return json.loads(text)
    except (ValueError, RecursionError):
        _refuse_costly_yaml(text)
        return yaml.safe_load(text)


def parse(path: object, text: bytes) -> dict[str, Any]:
    try:
        content = _load(text)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise BadInputError(
            f"{path}{line} is not valid YAML: {error.problem}. Check its indentation, "
            "which takes plain spaces"
        ) from None
    except yaml.YAMLError:
        raise BadInputError(f"{path} is not text: save it as UTF-8") from None
    except ValueError as error:
        raise BadInputError(f"{path}: {error}") from None
    if content is not None and not isinstance(content, dict):
        raise BadInputError(f"{path} must hold keys and values, such as 'ucm_connectors:'")
    return content or {}


def read_config_file(path: object, setting: str) -> dict[str, Any]:
    return parse(path, read_bytes(path, setting))
