"""Finds where a prompt's chunks end. A chunk includes its separator, and any repeats of it."""

import itertools
import re
import sys
from array import array
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ucm._errors import BadInputError

MAX_CHUNKS = 256

Finder = Callable[["array[int]"], list[int]]


def _limited(ends: Iterable[int]) -> list[int]:
    return list(itertools.islice((end for end, _ in itertools.groupby(ends)), MAX_CHUNKS))


def by_tokens(separator: list[int]) -> Finder:
    mark = array("I", separator).tobytes()

    def ends_in(prompt: bytes, width: int) -> Iterator[int]:
        at = prompt.find(mark)
        while at >= 0:
            if at % width:
                at += 1
            else:
                while prompt.startswith(mark, at):
                    at += len(mark)
                yield at // width
            at = prompt.find(mark, at)

    return lambda words: _limited(ends_in(words.tobytes(), words.itemsize))


class _Spellings(dict[int, str]):
    """Each token's text after another's, since some tokenizers drop a leading space."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._lead = tokenizer.encode("a", add_special_tokens=False)[-1:]
        self._lead_length = len(self._decode(self._lead))

    def __missing__(self, token: int) -> str:
        try:
            text = self._decode([*self._lead, token])[self._lead_length :]
        except (LookupError, ValueError, TypeError):  # a model may have more tokens than it does
            text = ""
        return self.setdefault(token, text)

    def _decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=False))


def by_text(separator: str, tokenizer: Any) -> Finder:
    """A separator's tokens depend on its neighbours, so it is looked for in the prompt's text.
    Space at its end joins the next word, and so is left to the next chunk."""
    if tokenizer is None:
        raise BadInputError("with no tokenizer, Blend's separator must be a list of token ids")
    spellings, core = _Spellings(tokenizer), separator.rstrip() or separator
    tokens = list(tokenizer.encode(core, add_special_tokens=False))
    spelt = "".join(spellings[token] for token in tokens)
    if "\ufffd" in spelt:  # its characters are split among tokens, which then join no others
        return by_tokens(_from_first_word(tokens, spellings))
    if core.strip() not in spelt:
        raise BadInputError(
            f"the tokenizer turns Blend's separator {separator!r} into {spelt!r}: choose another"
        )
    pattern = re.compile(f"{re.escape(core)}(?={re.escape(separator[len(core) :])})")

    def ends_in(text: str) -> Iterator[int]:
        """Of each run. A pattern for whole runs would take quadratic time over near misses."""
        ends = itertools.chain((each.end() for each in pattern.finditer(text)), [sys.maxsize])
        return (end for end, later in itertools.pairwise(ends) if later - end > len(separator))

    def find(words: "array[int]") -> list[int]:
        pieces = list(map(spellings.__getitem__, words))
        token_ends = list(itertools.accumulate(map(len, pieces)))
        return _limited(bisect_left(token_ends, end) + 1 for end in ends_in("".join(pieces)))

    return find


def _from_first_word(tokens: list[int], spellings: _Spellings) -> list[int]:
    """Space before it may join the chunk's last word."""
    return list(itertools.dropwhile(lambda token: not spellings[token].strip(), tokens))
