"""Sizes, spans of time and counts, as people type and read them."""

import math
import re

from ucm._cli.terminal import CommandError
from ucm._sizes import size_text as size_text

NUMBER = r"(\d{1,18}(?:\.\d+)?|\.\d+)"
_SECONDS = {
    spelling: seconds
    for spellings, seconds in (
        ("s sec second seconds", 1),
        ("m min minute minutes", 60),
        ("h hr hour hours", 3600),
        ("d day days", 86400),
        ("w week weeks", 604800),
    )
    for spelling in spellings.split()
}


def parse_size(option: str, text: str, *, bare_unit: int = 0) -> int:
    """`bare_unit` is the bytes in the unit of a number that has none."""
    from ucm import _native

    if not 1 <= (size := _native.parse_size(text, bare_unit)) < math.inf:
        raise CommandError(f"{option} is {text!r:.60}: give a size such as 128KiB, 64GiB or 2TB")
    return int(size)


def parse_seconds(option: str, text: str, *, bare: str = "") -> float:
    match = re.fullmatch(rf"{NUMBER}\s*([a-z]*)", text.strip().lower())
    if not match or not (unit := _SECONDS.get(match[2] or bare)):
        raise CommandError(f"{option} is {text!r:.60}: give a time such as 90s, 30m, 12h or 7d")
    return float(match[1]) * unit


def budget_text(budget: int) -> str:
    return size_text(budget) if budget else "unlimited"


def age_text(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= length:
            return f"{seconds / length:.0f} {unit} ago"
    return "just now"


def duration_text(seconds: float) -> str:
    for unit, length in (("h", 3600), ("min", 60)):
        if seconds >= length:
            return f"{seconds / length:,.1f} {unit}"
    return f"{seconds:.2f} s"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
