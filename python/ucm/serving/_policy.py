"""What one request may do with the cache: the directives of `Cache-Control`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from ucm._errors import BadInputError
from ucm._settings.serving import MAX_SECONDS, ServingSettings

Directives = Mapping[str, object]


@dataclass(frozen=True)
class Policy:
    may_reuse: bool  # another request's answer would do for this one
    may_read: bool
    may_store: bool
    may_store_kv: bool
    may_draft: bool
    only_if_cached: bool
    max_age: float
    ttl: float
    min_similarity: float | None  # None for exact hits alone


def parse_cache_control(header: str) -> dict[str, object]:
    pairs = (directive.partition("=") for directive in header.split(",") if directive.strip())
    return {
        name.strip().lower(): value.strip('" \t') if has else True for name, has, value in pairs
    }


def _number(directives: Directives, name: str, default: float) -> float:
    value = directives.get(name, default)
    try:
        number = float(str(value))
    except ValueError:
        number = math.nan
    if not number >= 0:
        raise BadInputError(f"the cache directive {name} is {value!r:.60}: give a number from 0 up")
    return min(number, MAX_SECONDS)


def _flag(directives: Directives, name: str) -> bool:
    value = directives.get(name, False)
    if not isinstance(value, bool):
        raise BadInputError(f"the cache directive {name} is {value!r:.60}: give it alone, or true")
    return value


def policy_of(
    settings: ServingSettings, directives: Directives, *, is_greedy: bool, is_seeded: bool
) -> Policy:
    """A caller can only be stricter than the settings, except that it may reuse samples.

    Unknown directives are ignored, as HTTP requires.
    """
    features, longest = settings.features, settings.cache_ttl_seconds
    max_age = min(
        longest, *(_number(directives, name, longest) for name in ("max-age", "s-maxage"))
    )
    ttl = min(longest, _number(directives, "ttl", longest))
    threshold = max(settings.similarity_threshold, _number(directives, "similarity", 0))
    wants_fresh = _flag(directives, "no-cache") or max_age == 0
    may_reuse = _flag(directives, "use-cache") or is_greedy or is_seeded
    may_reuse = may_reuse or features.enable_sampled_reuse
    is_on = features.enable_caching
    has_drafts = is_on and features.enable_drafts
    keeps_nothing = _flag(directives, "no-store") or ttl == 0
    return Policy(
        may_reuse=may_reuse and not wants_fresh,
        may_read=is_on and may_reuse and not wants_fresh,
        may_store=is_on and (may_reuse or has_drafts) and not keeps_nothing,
        may_store_kv=not _flag(directives, "no-store"),
        # Drafts change which random numbers a sample takes, and a seed promises the same ones.
        may_draft=has_drafts and (is_greedy or not is_seeded),
        only_if_cached=_flag(directives, "only-if-cached"),
        max_age=max_age,
        ttl=ttl,
        min_similarity=threshold if features.enable_similarity_search and threshold < 1 else None,
    )
