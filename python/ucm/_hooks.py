import functools
import inspect
from collections.abc import Callable
from typing import Any


def parameters(owner: Any, name: str) -> list[str]:
    method = getattr(owner, name, None)
    return list(inspect.signature(method).parameters) if method else []


def run_around(owner: Any, name: str, hook: Callable[..., Any]) -> None:
    """`hook` gets the original and then its arguments. A class or a module is hooked only once."""
    original = getattr(owner, name)
    if hasattr(original, "_ucm_is_hooked") and (inspect.isclass(owner) or inspect.ismodule(owner)):
        return

    @functools.wraps(original)  # vLLM decodes a utility call's arguments by their annotations
    def hooked(*arguments: Any, **options: Any) -> Any:
        return hook(original, *arguments, **options)

    hooked.__dict__["_ucm_is_hooked"] = True
    setattr(owner, name, hooked)


def run_before(owner: Any, name: str, hook: Callable[[Any], None]) -> None:
    """`hook` gets each call's first argument."""

    def before(original: Any, first: Any, *more: Any, **options: Any) -> Any:
        hook(first)
        return original(first, *more, **options)

    run_around(owner, name, before)
