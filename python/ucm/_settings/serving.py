"""The request layer's settings. docs/reference/request-layer.md explains each."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any

import pydantic
from pydantic import Field

from ucm._errors import BadInputError, unknown_key
from ucm._paths import ANSWERS_FILE, cache_home
from ucm._settings.names import check_names

KEY = "ucm_serving"
EMBEDDING_MODEL = "Xenova/all-MiniLM-L6-v2"
SIMILARITY_THRESHOLD = 0.8
MAX_SECONDS = 10 * 365 * 86400

Seconds = Annotated[float, Field(gt=0, le=MAX_SECONDS)]
Cosine = Annotated[float, Field(gt=0, le=1)]


def _at_least_a_mib(size: int) -> int:
    if not 1 << 20 <= size <= 1 << 60:
        raise ValueError("give a size of 1MiB or more with its unit, such as 512MiB or 2GB")
    return size


Capacity = Annotated[pydantic.ByteSize, pydantic.AfterValidator(_at_least_a_mib)]


class Checked(pydantic.BaseModel):
    """Its errors name one key and its fix."""

    model_config = pydantic.ConfigDict(extra="forbid", validate_assignment=True)

    def __init__(self, /, **values: Any) -> None:
        try:
            super().__init__(**values)
        except pydantic.ValidationError as error:
            problem = error.errors()[0]
            key = ".".join(map(str, problem["loc"]))
            if isinstance(cause := problem.get("ctx", {}).get("error"), BadInputError):
                raise cause from None
            if problem["type"] == "extra_forbidden":
                raise self._unknown(key) from None
            advice = problem["msg"].removeprefix("Value error, ").lower().replace("mib", "MiB")
            raise BadInputError(f"{key} is {problem['input']!r:.100}: {advice}") from None

    @classmethod
    def _unknown(cls, key: str) -> BadInputError:
        if key in Features.model_fields and "features" in cls.model_fields:
            return BadInputError(f"{key} belongs under features")
        return unknown_key(key, cls.model_fields, "the request layer's settings")


class Features(Checked):
    enable_caching: bool = True
    enable_cache_deduplication: bool = True
    enable_sampled_reuse: bool = False
    enable_similarity_search: bool = False
    enable_drafts: bool = False
    enable_detailed_logging: bool = False


class ServingSettings(Checked):
    max_concurrent: int | None = Field(default=None, ge=1)
    max_queue_size: int = Field(default=1024, ge=0, le=100_000)
    ageing_seconds: Seconds = 10
    request_timeout: Seconds | None = None
    max_retry_attempts: int = Field(default=2, ge=0, le=100)
    retry_delay_seconds: float = Field(default=0.5, ge=0, le=3600)
    cache_path: Path = Field(default_factory=lambda: cache_home() / ANSWERS_FILE)
    cache_capacity: Capacity = pydantic.ByteSize(1 << 30)
    cache_ttl_seconds: Seconds = 3600
    lookup_timeout: Seconds = 1
    embedding_model: str = EMBEDDING_MODEL
    similarity_threshold: Cosine = SIMILARITY_THRESHOLD
    verifier: Callable[..., object] | str | None = None
    draft_threshold: Cosine = 0.7
    draft_tokens: int = Field(default=8, ge=1, le=64)
    tenant_header: str | None = Field(default=None, pattern=r"^[A-Za-z0-9_-]+$")
    features: Features = Field(default_factory=Features)

    @property
    def needs_embedder(self) -> bool:
        features = self.features
        return features.enable_caching and (
            features.enable_similarity_search or features.enable_drafts
        )


def read_serving(value: object) -> ServingSettings | None:
    """A key with nothing after it, as YAML allows, means the defaults."""
    if value is False:
        return None
    if value is None or value is True:
        return ServingSettings()
    if not isinstance(value, Mapping):
        raise BadInputError(f"{KEY} is {value!r:.100}: give true, or keys and values")
    check_names(value)
    return ServingSettings(**{str(key): item for key, item in value.items() if item is not None})
