"""`ucm_sparse_config`: a method's name and its options, and Blend's before it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ucm._errors import BadInputError
from ucm._settings.sparse import rerope
from ucm._settings.sparse.blend import BlendSettings
from ucm._settings.sparse.options import MethodOptions
from ucm._settings.sparse.presets import PRESETS

KEY = "ucm_sparse_config"
BLEND, REROPE = "Blend", "ReRoPE"
_OURS: dict[str, type[MethodOptions]] = {
    **PRESETS,
    BLEND: BlendSettings,
    REROPE: rerope.ReRoPESettings,
}


class Choice(NamedTuple):
    name: str
    options: Mapping[str, Any]
    settings: MethodOptions | None  # of one of ours

    @property
    def unneeded_keys(self) -> set[str]:
        return self.options.keys() & (self.settings.unneeded_keys if self.settings else set())


def _entry(name: object, options: object) -> tuple[str, dict[str, Any]]:
    if not isinstance(options, Mapping | None):
        raise BadInputError(
            f"in {KEY}, {name!s:.100} must hold keys and values, or be {{}}: give a method, with "
            "its options indented under its name"
        )
    text = str(name).strip()
    spelt = next((each for each in _OURS if each.lower() == text.lower()), text)
    return spelt, {key: value for key, value in (options or {}).items() if value is not None}


def _choice(name: str, options: dict[str, Any]) -> Choice:
    if name == REROPE:
        options = rerope.from_environment() | options
    return Choice(name, options, _OURS[name].read(name, options) if name in _OURS else None)


def read_choices(given: object) -> tuple[Choice | None, Choice | None]:
    """The method that changes attention, and Blend."""
    given = {given: {}} if given and isinstance(given, str) else given or {}
    if not isinstance(given, Mapping):
        raise BadInputError(
            f"{KEY} is {given!r:.100}: give one method, with its options indented under its name, "
            "such as {Sketch: {sparse_ratio: 0.25}}"
        )
    entries = dict(_entry(*each) for each in given.items())
    if rerope.is_switched_on():
        entries.setdefault(REROPE, {})
    if len(entries) > (2 if BLEND in entries and REROPE not in entries else 1):
        switch = f" ({rerope.SWITCH} counts as ReRoPE)" if REROPE in entries else ""
        raise BadInputError(
            f"{KEY} has {', '.join(entries):.100}{switch}: give one method, or Blend and one for "
            "sparse decoding"
        )
    choices = {name == BLEND: _choice(name, options) for name, options in entries.items()}
    return choices.get(False), choices.get(True)
