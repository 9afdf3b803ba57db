"""Blend on real vLLM: the first token's time, and how far its answers are from full prefill's."""

import functools
import random
from collections.abc import Iterator, Sequence
from typing import Any

from bench.common.figures import UCM, UCM_AGAIN, Figure, ratio_figure
from bench.common.options import Options
from bench.common.trials import interleave
from bench.sparse.engine import Engine, Method, running, seconds_to_first_token
from bench.sparse.methods import divergence
from bench.sparse.prompts import Case, load_tokenizer, texts_of
from harness.workspace import temporary_workspace

_SEPARATOR = "\n###\n"
_OPENING = "Some documents follow."
_QUESTION = "Question: In one sentence, what are these documents about?\nAnswer:"
_CHUNK_TOKENS, _CONTINUATION_TOKENS = 256, 48
_TIMED_CHUNKS, _SCORED_CHUNKS = 8, 5
_PLACES = ("lighthouse", "bakery", "volcano", "submarine", "orchestra")


def _method(ratio: float) -> Method:
    return {"Blend": {"separator": _SEPARATOR, "ratio": ratio}}


def _planted(sentence: str, passage: str) -> str:
    middle = passage.index(" ", len(passage) // 2)
    return f"{passage[:middle]}\n\n{sentence}\n\n{passage[middle + 1 :]}"


class _Corpus:
    """Prompts are tokenised as whole texts, as a server would get them."""

    def __init__(self, texts: Sequence[str]) -> None:
        self._tokenizer: Any = load_tokenizer()
        self._texts = [self.encode(text) for text in texts]

    def encode(self, *parts: str) -> list[int]:
        text = _SEPARATOR.join(parts)
        return list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def passage(self, text: int, number: int, tokens: int = _CHUNK_TOKENS) -> str:
        words = self._texts[text % len(self._texts)][number * _CHUNK_TOKENS :][:tokens]
        return str(self._tokenizer.decode(words)).strip()

    def scored_case(self, sources: Sequence[tuple[int, int]]) -> tuple[list[str], Case]:
        """Each chunk has a key. What is scored is the last one's continuation, and a question."""
        rng = random.Random(str(sources))
        keys = [f"The code of the {each} is {rng.randrange(10_000, 100_000)}." for each in _PLACES]
        passages = [self.passage(*at) for at in sources]
        chunks = [_planted(*each) for each in zip(keys, passages, strict=True)]
        text, number = sources[-1]
        continuation = self.passage(text, number + 1, _CONTINUATION_TOKENS)
        fed = self.encode(
            f"{continuation}\n\nQuestion: What is the code of the volcano?\nAnswer: {keys[2]}"
        )
        return chunks, Case("text", self.encode(*chunks, ""), fed, len(fed))


def _store(engine: Engine, corpus: _Corpus, chunks: Sequence[str]) -> None:
    """In an order that no measured prompt has."""
    engine.run(seconds_to_first_token, corpus.encode(_OPENING, *reversed(chunks), _QUESTION))


def _first_token(corpus: _Corpus, rounds: int) -> Figure:
    chunks = [corpus.passage(n, 8 + n // 4) for n in range(_TIMED_CHUNKS)]
    rng = random.Random(0)

    def in_a_new_order(engine: Engine, is_blended: bool) -> float:
        prompt = corpus.encode(*rng.sample(chunks, len(chunks)), _QUESTION)
        seconds, cached = engine.run(seconds_to_first_token, prompt)
        if is_blended != (cached > len(prompt) - _CHUNK_TOKENS) or (cached and not is_blended):
            raise RuntimeError(f"{cached} of a prompt's {len(prompt)} tokens were cached")
        return seconds

    with (
        temporary_workspace() as workspace,
        running(workspace, _method(0.15)) as blending,
        running(workspace, None, caches=False) as dense,
    ):
        _store(blending, corpus, chunks)
        for chunk in chunks:  # a prompt's first has other tokens: no separator comes before it
            blending.run(seconds_to_first_token, corpus.encode(chunk, _QUESTION))
        blend = functools.partial(in_a_new_order, blending, True)
        full = functools.partial(in_a_new_order, dense, False)
        seconds = interleave({UCM: blend, UCM_AGAIN: blend, "full": full}, rounds)
    return ratio_figure(
        f"First token of {_TIMED_CHUNKS} chunks in a new order, full prefill over Blend",
        seconds["full"],
        seconds[UCM],
        control=(seconds[UCM_AGAIN], seconds[UCM]),
        least=4,
    )


def _quality(corpus: _Corpus) -> Iterator[Figure]:
    from bench.sparse.teacher_forcing import feed

    numbers = range(_SCORED_CHUNKS)
    mixed = [[(first + n, 6 + first + n // 4 * 6) for n in numbers] for first in (0, 1)]
    cut_up = [[(text, 1 + n) for n in numbers] for text in (0, 2)]
    all_chunks, cases = zip(*map(corpus.scored_case, mixed + cut_up), strict=True)
    distances: dict[float, float] = {}
    with temporary_workspace() as workspace:
        with running(workspace, None, caches=False) as engine:
            dense, _ = engine.run(feed, cases, False)
        for ratio in (0, 0.15, 1):
            with running(workspace, _method(ratio)) as engine:
                for chunks in all_chunks if not distances else ():
                    _store(engine, corpus, chunks[1:])
                distances[ratio] = divergence(dense, engine.run(feed, cases, False)[0])
    scored, share = sum(case.scored for case in cases), distances[0.15] / distances[0]
    yield Figure(
        "KL from full prefill at ratio 0.15",
        f"{distances[0.15]:.3f}",
        target="<= 0.06",
        met=distances[0.15] <= 0.06,
        detail=f"{scored} tokens; at ratio 1, {abs(distances[1]):.4f}",
    )
    yield Figure(
        "  over that at ratio 0",
        f"{share:.2f}",
        target="<= 0.5",
        met=share <= 0.5,
        detail=f"{distances[0.15]:.3f} / {distances[0]:.3f}",
    )


def measure(options: Options) -> list[Figure]:
    corpus = _Corpus(texts_of(options))
    return [_first_token(corpus, options.rounds), *_quality(corpus)]
