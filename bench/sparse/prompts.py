"""Long prompts with planted keys, and what is then fed through decoding to test their use."""

import argparse
import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, Literal

from bench.common.options import Options
from harness.server import SMALL_MODEL

PROMPT_TOKENS = 4096
_SCORED_TOKENS = 64
_LEAD_TOKENS = 16
_LICENCES = Path("/usr/share/common-licenses")
_PLACES = ("lighthouse", "bakery", "volcano", "submarine", "orchestra")
_PLANTED = "\n\nThe {0} is {1}. Remember it. Again, the {0} is {1}.\n\n"
_QUESTIONS = ("\n\nQuestion: What is the {0}?\nAnswer: The {0} is ", "\n\nThe {0} is ")
_COPIED_FROM = 1500

Kind = Literal["text", "copy", "passkey"]


@dataclass(frozen=True)
class Case:
    kind: Kind
    prompt: list[int]
    fed: list[int]
    scored: int  # the last of those


def load_tokenizer(model: str = SMALL_MODEL) -> Any:
    import transformers

    library: Any = transformers
    return library.AutoTokenizer.from_pretrained(model)


def texts_of(options: Options) -> list[str]:
    return [path.read_text() for path in options.texts] or default_texts()


def default_texts() -> list[str]:
    return [
        (_LICENCES / "GPL-3").read_text(),
        (_LICENCES / "MPL-1.1").read_text(),
        "\n".join(topics.values())[:60_000],
        Path(argparse.__file__).read_text(),
    ]


def _cases_of(text: str, tokenizer: Any, rng: random.Random) -> list[Case]:
    def encode(words: str) -> list[int]:
        return list(tokenizer.encode(words, add_special_tokens=False, verbose=False))

    tokens = encode(text)
    if len(tokens) < PROMPT_TOKENS + _LEAD_TOKENS + _SCORED_TOKENS:
        raise ValueError(f"a text has only {len(tokens)} tokens: give one of 4,200 or more")
    keys = {place: str(rng.randrange(10_000, 100_000)) for place in _PLACES}
    for number, place in reversed(list(enumerate(_PLACES))):
        at = 300 + 750 * number
        tokens[at:at] = encode(_PLANTED.format(f"secret code of the {place}", keys[place]))
    prompt, length = tokens[:PROMPT_TOKENS], _LEAD_TOKENS + _SCORED_TOKENS
    cases = [
        Case("text", prompt, tokens[PROMPT_TOKENS:][:length], _SCORED_TOKENS),
        Case("copy", prompt, encode("\n\n") + prompt[_COPIED_FROM:][:length], _SCORED_TOKENS),
    ]
    for question in _QUESTIONS:
        for place, key in keys.items():
            fed = encode(question.format(f"secret code of the {place}") + key)
            cases.append(Case("passkey", prompt, fed, len(encode(key))))
    return cases


def make_cases(texts: Sequence[str], tokenizer: Any) -> list[Case]:
    rng = random.Random(0)
    return [case for text in texts for case in _cases_of(text, tokenizer, rng)]
