from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Options:
    """`python -m bench.main --help` describes them."""

    rounds: int
    size: int
    shapes: Sequence[str]
    settings: Sequence[tuple[str, str]]
    prompts: int
    repeats: int
    traces: list[Path]
    texts: Sequence[Path]
    pairs: Sequence[Path]
