"""What the soak asks, and how an answer is judged against the cold one."""

import enum
import math
import random
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from harness.models import VOCABULARY
from harness.server import Server

ROUTE = "/v1/completions"
BLOCK_TOKENS = 32
MAX_TOKENS = 1664
# Batches of other shapes round differently, by a tenth of this or less.
TOLERANCE = 2e-4


class Verdict(enum.Enum):
    RIGHT = enum.auto()
    NEAR_TIE = enum.auto()
    WRONG = enum.auto()


@dataclass(frozen=True)
class Step:
    token: int
    logprobs: dict[int, float]  # of that token and the next most likely ones


@dataclass(frozen=True)
class Question:
    prompt: list[int]
    cold: list[Step]


Conversation = list[Question]


def request_body(prompt: Sequence[int], max_tokens: int, **more: Any) -> dict[str, Any]:
    greedy = {"temperature": 0, "ignore_eos": True, "max_tokens": max_tokens}
    shown = {"logprobs": 3, "return_token_ids": True, "return_tokens_as_token_ids": True}
    return {"prompt": prompt, **greedy, **shown, **more}


def ask(server: Server, body: dict[str, Any]) -> list[Step]:
    (choice,) = server.post(ROUTE, body)["choices"]
    return [
        Step(token, {int(name.removeprefix("token_id:")): value for name, value in top.items()})
        for token, top in zip(choice["token_ids"], choice["logprobs"]["top_logprobs"], strict=True)
    ]


def judge(answer: Sequence[Step], cold: Sequence[Step]) -> tuple[Verdict, float]:
    """Also gives the largest difference of a logprob. Another token is a near-tie if the cold run
    rated it as high as its own; what follows it has nothing to be compared with."""
    if len(answer) != len(cold):
        return Verdict.WRONG, math.inf
    largest = 0.0
    for step, expected in zip(answer, cold, strict=True):
        cold_logprob = expected.logprobs.get(step.token, -math.inf)
        difference = abs(step.logprobs[step.token] - cold_logprob)
        largest = max(difference, largest)
        if not difference <= TOLERANCE:
            return Verdict.WRONG, largest
        if step.token != expected.token:
            is_tie = expected.logprobs[expected.token] - cold_logprob <= TOLERANCE
            return Verdict.NEAR_TIE if is_tie else Verdict.WRONG, largest
    return Verdict.RIGHT, largest


class _ConversationBuilder:
    """Writes one conversation, with the cold server's answers."""

    def __init__(self, server: Server, seed: str) -> None:
        self._server = server
        self._random = random.Random(seed)

    def questions_on_a_document(self) -> Conversation:
        document = self._text(150, 800)
        return [self._question(document + self._text(1, 90), 16) for _ in range(3)]

    def chat(self) -> Conversation:
        turns, history = [], self._text(20, 200)
        for _ in range(3):
            turns.append(self._question(history + self._text(5, 60), 70))
            history = turns[-1].prompt + [step.token for step in turns[-1].cold]
        return turns

    def repeat_near_a_blocks_end(self) -> Conversation:
        length = BLOCK_TOKENS * self._random.randint(1, 16) + self._random.choice((-1, 0, 0, 1))
        return [self._question(self._text(length, length), 8)] * 2

    def short_prompt(self) -> Conversation:
        return [self._question(self._text(1, 40), 24)]

    def long_prompt(self) -> Conversation:
        return [self._question(self._text(1000, MAX_TOKENS - 40), 40)]

    def long_answer(self) -> Conversation:
        return [self._question(self._text(300, 600), 160)]

    def _text(self, least: int, most: int) -> list[int]:
        return self._random.choices(range(3, VOCABULARY), k=self._random.randint(least, most))

    def _question(self, prompt: list[int], max_tokens: int) -> Question:
        max_tokens = self._random.randint(1, max_tokens)
        return Question(prompt, ask(self._server, request_body(prompt, max_tokens)))


def make_corpus(cold_server: Server, seed: int) -> list[Conversation]:
    kinds = [
        *[_ConversationBuilder.questions_on_a_document] * 16,
        *[_ConversationBuilder.chat] * 12,
        *[_ConversationBuilder.repeat_near_a_blocks_end] * 16,
        *[_ConversationBuilder.short_prompt] * 8,
        *[_ConversationBuilder.long_prompt] * 6,
        *[_ConversationBuilder.long_answer] * 6,
    ]
    with ThreadPoolExecutor(8) as clients:
        written = [
            clients.submit(kind, _ConversationBuilder(cold_server, f"{seed} {number}"))
            for number, kind in enumerate(kinds)
        ]
    return [conversation.result() for conversation in written]
