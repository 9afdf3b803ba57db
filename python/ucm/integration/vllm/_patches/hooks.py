import functools
from collections.abc import Callable
from typing import Any


def run_before(owner: Any, name: str, hook: Callable[[Any], None]) -> None:
    """`hook` gets each call's first argument. What has a hook already is left alone."""
    original = getattr(owner, name)
    if hasattr(original, "_ucm_is_hooked"):
        return

    @functools.wraps(original)
    def hooked(first: Any, *more: Any, **options: Any) -> Any:
        hook(first)
        return original(first, *more, **options)

    hooked.__dict__["_ucm_is_hooked"] = True
    setattr(owner, name, hooked)
