"""How often a similar hit is wrong, beside a threshold on the cosine alone."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from bench.answers.pairs import EVERYDAY, FREER, Pair, read_pairs
from bench.common.figures import Figure
from bench.common.options import Options
from bench.common.trials import say
from ucm._settings.serving import EMBEDDING_MODEL, SIMILARITY_THRESHOLD
from ucm.serving._embedder import load_embedder
from ucm.serving._index import AnswerIndex
from ucm.serving._question import Question

_COSINES = (0.8, 0.9, 0.95)  # the first is GPTCache's default


def _ask(pairs: Sequence[Pair]) -> tuple[list[bool], list[float]]:
    """Whether UCM serves each pair, which has a tenant to itself, and its cosine."""
    served, cosines = [], []
    with tempfile.TemporaryDirectory() as folder:
        index = AnswerIndex(Path(folder), 1 << 30, load_embedder(EMBEDDING_MODEL))
        for number, pair in enumerate(pairs):
            stored, asked = (Question(str(number), b"", b"", text) for text in pair[:2])
            index.put(stored, "an answer", b"", None)
            served.append(index.similar(asked, SIMILARITY_THRESHOLD)[0] is not None)
            if stored.vector is None or asked.vector is None:
                cosines.append(0.0)
            else:
                cosines.append(float(stored.vector @ asked.vector))
        index.close()
    return served, cosines


def _figure(
    name: str,
    pairs: Sequence[Pair],
    served: Sequence[bool],
    most_wrong: float = 1,
    least: float = 0,
) -> Figure:
    labels = [pair.is_same for pair, is_served in zip(pairs, served, strict=True) if is_served]
    right, true = sum(labels), sum(pair.is_same for pair in pairs)
    wrong, share = (len(labels) - right) / max(1, len(labels)), right / max(1, true)
    limits = [f"<= {most_wrong:.0%}"] * (most_wrong < 1) + [f">= {least:.0%}"] * (least > 0)
    return Figure(
        name,
        f"{wrong:.1%} wrong, {share:.1%} served",
        target=", ".join(limits),
        met=wrong <= most_wrong and share >= least if limits else None,
        detail=f"{len(labels) - right} wrong, {right} right; {true} of {len(pairs)} pairs are true",
    )


def _compare(name: str, pairs: Sequence[Pair], most_wrong: float, least: float) -> list[Figure]:
    say(f"Asking {len(pairs)} pairs of {name}")
    served, cosines = _ask(pairs)
    return [
        _figure(name, pairs, served, most_wrong, least),
        *(
            _figure(f"  cosine alone, from {floor}", pairs, [each >= floor for each in cosines])
            for floor in _COSINES
        ),
    ]


def measure(options: Options) -> list[Figure]:
    figures = []
    for name, file in (("Everyday questions", EVERYDAY), ("Reworded more freely", FREER)):
        for language, is_chinese in (("English", False), ("Chinese", True)):
            pairs = [pair for pair in read_pairs(file) if pair.is_chinese == is_chinese]
            figures += _compare(f"{name}, {language}", pairs, 1, 0.5)
    for file in options.pairs:
        pairs = read_pairs(file)
        is_chinese = sum(pair.is_chinese for pair in pairs) > len(pairs) / 2
        figures += _compare(file.name, pairs, *((0.1, 0.1) if is_chinese else (0.03, 0.22)))
    if not options.pairs:
        figures.append(Figure("PAWS", "not run", detail="name its files with --pairs"))
    return figures
