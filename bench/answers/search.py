"""A search among many stored questions, beside FAISS's flat index."""

import itertools
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from bench.common.figures import UCM, UCM_AGAIN, Figure, speed_figure
from bench.common.options import Options
from bench.common.trials import interleave, say
from ucm import _native
from ucm._settings.serving import EMBEDDING_MODEL, SIMILARITY_THRESHOLD
from ucm.serving._embedder import Vector, load_embedder
from ucm.serving._index import AnswerIndex
from ucm.serving._question import Question

ENTRIES, DIMENSIONS = 100_000, 384


def _unit(vectors: Vector) -> Vector:
    scaled: Vector = vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)
    return scaled


def _question(number: int, vector: Vector) -> Question:
    return Question("", b"", b"", f"What is {number} squared?", vector)


def measure(options: Options) -> list[Figure]:
    """UCM's time also covers reading the answer and the guards; neither embeds the question."""
    import faiss

    draw = np.random.default_rng(0)
    vectors = _unit(draw.standard_normal((ENTRIES, DIMENSIONS), np.float32))
    flat = faiss.IndexFlatIP(DIMENSIONS)
    flat.add(vectors)

    def trial(search: Callable[[int, Vector], int]) -> Callable[[], float]:
        numbers = itertools.count(0, 997)

        def timed() -> float:
            number = next(numbers) % ENTRIES
            noise = _unit(draw.standard_normal(DIMENSIONS, np.float32))
            query = _unit(vectors[number] + noise / np.float32(2))
            started = time.perf_counter()
            found = search(number, query)
            seconds = time.perf_counter() - started
            if found != number:
                raise RuntimeError(f"a search found {found}, not {number}")
            return seconds

        return timed

    def ours(number: int, query: Vector) -> int:
        hit, _ = index.similar(_question(number, query), SIMILARITY_THRESHOLD)
        return int(hit.answer) if hit else -1

    def theirs(_: int, query: Vector) -> int:
        return int(flat.search(query[None], _native.MAX_NEIGHBOURS)[1][0, 0])

    with tempfile.TemporaryDirectory() as folder:
        say(f"Storing {ENTRIES:,} answers")
        index = AnswerIndex(Path(folder), 1 << 30, load_embedder(EMBEDDING_MODEL))
        for number, vector in enumerate(vectors):
            index.put(_question(number, vector), str(number), b"", None)
        first = trial(ours)()
        trials = {UCM: trial(ours), UCM_AGAIN: trial(ours), "FAISS flat": trial(theirs)}
        samples = interleave(trials, 10 * options.rounds)
        index.close()
    note = f"A process's first search reads the vectors from the file, and took {first:.2f} s"
    return [speed_figure(f"A search of {ENTRIES:,} entries", samples, least=1, note=note)]
