"""Which SGLang is installed, and whether UCM runs on it. Imports no SGLang."""

import sys
from importlib import metadata

from ucm._errors import BadInputError

TESTED_VERSION = "1.0"
INSTALL = f"{sys.executable} -m pip install 'sglang=={TESTED_VERSION}.*'"


def installed_version() -> str | None:
    return next((each.version for each in metadata.distributions(name="sglang")), None)


def minor_version() -> str:
    return ".".join((installed_version() or "").split(".")[:2])


def check_version() -> None:
    if not (version := installed_version()):
        raise BadInputError(f"SGLang is not installed beside UCM: run `{INSTALL}`")
    if version.startswith("0."):
        raise BadInputError(f"SGLang {version} is too old for UCM: run `{INSTALL}`")
