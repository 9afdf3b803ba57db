from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Options:
    """`python -m bench.main --help` describes them."""

    rounds: int
    size: int
    shapes: Sequence[str]
    settings: Sequence[tuple[str, str]]
    prompts: int
    restarts: int
