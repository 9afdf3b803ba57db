from ucm._errors import BadInputError

TESTED_VERSIONS = ("0.32", "0.35")
_OLDEST_VERSION = (0, 32)


def check_version(version: str) -> None:
    parts = version.split(".")
    if all(map(str.isdigit, parts)) and tuple(map(int, parts)) < _OLDEST_VERSION:
        raise BadInputError(f"UCM needs vLLM 0.32 or later, not {version}: upgrade vLLM")
