"""The versions of vLLM that UCM works with. `_engine/compat.py` has how they differ."""

from ucm._errors import BadInputError

_OLDEST, _NEWEST = 31, 36
TESTED_VERSIONS = tuple(f"0.{minor}" for minor in range(_OLDEST, _NEWEST + 1))
RANGE = f"0.{_OLDEST} to 0.{_NEWEST}"
INSTALL = f"pip install 'vllm>=0.{_OLDEST},<0.{_NEWEST + 1}'"


def check_version(version: str) -> None:
    parts = version.split(".")
    if all(map(str.isdigit, parts)) and tuple(map(int, parts)) < (0, _OLDEST):
        raise BadInputError(f"UCM works with vLLM {RANGE}, not {version}: run `{INSTALL}`")


def unrecognised(version: str, cause: object) -> BadInputError:
    return BadInputError(
        f"UCM works with vLLM {RANGE}, and does not recognise the interfaces of this {version} "
        f"({cause}): upgrade UCM, or run `{INSTALL}`"
    )
