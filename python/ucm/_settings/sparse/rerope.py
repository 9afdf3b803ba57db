"""ReRoPE's keys, and upstream's environment variables for them."""

import os
from typing import Any

from pydantic import Field

from ucm._errors import BadInputError
from ucm._settings.sparse.options import MethodOptions

SWITCH = "VLLM_USE_REROPE"
_VARIABLES = {"window": "REROPE_WINDOW", "training_length": "TRAINING_LENGTH"}
_ON, _OFF = ("1", "true", "yes", "on"), ("", "0", "false", "no", "off")


class ReRoPESettings(MethodOptions):
    window: int | None = Field(None, ge=1)
    training_length: int | None = Field(None, ge=2)
    log_n: bool = False


def is_switched_on() -> bool:
    value = os.environ.get(SWITCH, "")
    if value.strip().lower() not in _ON + _OFF:
        raise BadInputError(f"{SWITCH} is {value!r:.100}: give true or false")
    return value.strip().lower() in _ON


def from_environment() -> dict[str, Any]:
    """Upstream's switch always scales by log n."""
    options: dict[str, Any] = {"log_n": is_switched_on()}
    for key, variable in _VARIABLES.items():
        if text := os.environ.get(variable, "").strip():
            if not (text.isascii() and text.isdigit() and len(text) < 10):
                raise BadInputError(f"{variable} is {text!r:.100}: give a number of tokens")
            options[key] = int(text)
    return options
