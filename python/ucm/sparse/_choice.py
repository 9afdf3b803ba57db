"""`ucm_sparse_config`: a method's name, and its options."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ucm._errors import BadInputError
from ucm.sparse._settings import PRESETS, Settings, parse

KEY = "ucm_sparse_config"


class Choice(NamedTuple):
    name: str
    options: Mapping[str, Any]
    preset: Settings | None

    @property
    def unneeded_keys(self) -> set[str]:
        return self.options.keys() & (self.preset.unneeded_keys if self.preset else set())


def read_choice(given: object) -> Choice | None:
    if not given:
        return None
    if isinstance(given, str):
        given = {given: {}}
    if not isinstance(given, Mapping) or len(given) != 1:
        raise BadInputError(
            f"{KEY} is {given!r:.100}: give one method, with its options indented under its name, "
            "such as {Sketch: {sparse_ratio: 0.25}}"
        )
    ((name, options),) = given.items()
    if not isinstance(options, Mapping | None):
        raise BadInputError(f"in {KEY}, {name!s:.100} must hold keys and values, or be {{}}")
    name, options = str(name).strip(), options or {}
    name = next((each for each in PRESETS if each.lower() == name.lower()), name)
    return Choice(name, options, parse(name, options) if name in PRESETS else None)
