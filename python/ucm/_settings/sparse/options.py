"""What the settings of UCM's own sparse methods have in common."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

import pydantic

from ucm._errors import BadInputError, unknown_key


class MethodOptions(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(frozen=True, allow_inf_nan=False)

    unneeded_keys: ClassVar[frozenset[str]] = frozenset()

    @pydantic.field_validator("*")
    @classmethod
    def _within_32_bits(cls, value: object) -> object:
        if isinstance(value, int) and value >= 2**31:
            raise ValueError("it is too large")
        return value

    @classmethod
    def read(cls, name: str, options: Mapping[str, Any]) -> Self:
        known = {*cls.model_fields, *cls.unneeded_keys}
        for field in cls.model_fields.values():
            known.update(getattr(field.validation_alias, "choices", ()))
        for key in options.keys() - known:
            raise unknown_key(key, known, f"ucm_sparse_config's {name}")
        try:
            return cls.model_validate(options)
        except pydantic.ValidationError as error:
            problem = error.errors()[0]
            place = problem["loc"]
            subject = f"{place[0]} is {problem['input']!r:.100}" if place else name
            reason = problem["msg"].removeprefix("Value error, ")
            raise BadInputError(f"in ucm_sparse_config, {subject}: {reason}") from None
