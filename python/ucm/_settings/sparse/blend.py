from typing import Annotated, Any, Self

import pydantic
from pydantic import Field

from ucm._settings.sparse.options import MethodOptions

MAX_SEPARATOR_LENGTH = 256
_Token = Annotated[int, Field(ge=0, lt=2**31)]
_Ratio = Annotated[float, Field(ge=0, le=1)]


class _CheckLayer(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(frozen=True, allow_inf_nan=False, extra="forbid")

    ratio: _Ratio | None = None


class BlendSettings(MethodOptions):
    separator: str | list[_Token] | None = None
    ratio: _Ratio = 0.15
    chunk_end_token_id: _Token | None = None
    compute_meta: dict[str, _CheckLayer | None] = Field(default_factory=dict, max_length=1)

    @pydantic.field_validator("separator", mode="before")
    @classmethod
    def _text_or_tokens(cls, value: Any) -> Any:
        value = [value] if type(value) is int else value
        is_tokens = isinstance(value, list | tuple) and all(
            type(token) is int and 0 <= token < 2**31 for token in value
        )
        if not (is_tokens or isinstance(value, str)) or not 0 < len(value) <= MAX_SEPARATOR_LENGTH:
            raise ValueError(
                f"give text or a list of token ids, from 1 to {MAX_SEPARATOR_LENGTH} long"
            )
        if isinstance(value, str):
            value.encode()  # which refuses a lone surrogate
        return value

    @pydantic.model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if (self.separator is None) == (self.chunk_end_token_id is None):
            raise ValueError("give either the separator that ends each chunk or chunk_end_token_id")
        if "ratio" in self.model_fields_set and self._layers_ratio not in (None, self.ratio):
            raise ValueError("ratio differs from the one in compute_meta: remove one")
        return self

    @property
    def mark(self) -> str | list[int]:
        return [self.chunk_end_token_id or 0] if self.separator is None else self.separator

    @property
    def recomputed_share(self) -> float:
        return self.ratio if self._layers_ratio is None else self._layers_ratio

    @property
    def check_layer(self) -> str | None:
        return next(iter(self.compute_meta), None)

    @property
    def _layers_ratio(self) -> float | None:
        return next((each.ratio for each in self.compute_meta.values() if each), None)
