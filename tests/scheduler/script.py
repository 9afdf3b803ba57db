"""A language in which every request's answer and KV are known beforehand."""

import random

import numpy as np

VOCABULARY = 64
_MARGIN = 16  # for steps that are scheduled past a request's end


class Script:
    """A token's mark is a hash of all tokens up to it. It gives its KV and the next token."""

    def __init__(self, prompt, max_tokens, extras=None):
        """`extras` has a number for each position from which more than tokens shapes the KV."""
        self.prompt, self.max_tokens = list(prompt), max_tokens
        self.tokens, marks = list(prompt), [1]
        for position in range(len(prompt) + max_tokens + _MARGIN):
            if extras and position in extras:
                marks.append(hash((marks[-1], self.tokens[position], extras[position])) >> 4)
            else:
                marks.append(hash((marks[-1], self.tokens[position])) >> 4)
            if position + 1 == len(self.tokens):
                self.tokens.append(marks[-1] % VOCABULARY)
        self.marks = np.array(marks[1:], np.int64)
        self.answer = self.tokens[len(prompt) : len(prompt) + max_tokens]


def prompt_of(seed, length):
    return random.Random(seed).choices(range(VOCABULARY), k=length)
