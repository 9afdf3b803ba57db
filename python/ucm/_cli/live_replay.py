"""A trace's requests, sent to a server at the trace's own times."""

import random
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from ucm._cli.trace import Request
from ucm._cli.users_server import FAILURES, UsersServer, send_all

_TOKENS = range(128, 256)  # in every vocabulary, and past the special ones that start many


@dataclass(frozen=True)
class Pace:
    block_tokens: int
    speed: float
    concurrency: int
    max_output: int | None
    seed: int


@dataclass
class Reply:
    prompt_tokens: int
    late_seconds: float  # between its time in the trace and its sending
    first_token_seconds: float | None = None
    cached_tokens: int | None = None  # if the server tells
    error: str | None = None


def prompt_length(request: Request, block_tokens: int) -> int:
    whole = len(request.blocks) * block_tokens
    return min(request.input_length or whole, whole)


def prompt_of(request: Request, pace: Pace) -> list[int]:
    """A block is the same tokens wherever it comes."""
    tokens: list[int] = []
    for block in request.hash_ids:
        tokens += random.Random(f"{pace.seed} {block}").choices(_TOKENS, k=pace.block_tokens)
    return tokens[: prompt_length(request, pace.block_tokens)]


def _send(server: UsersServer, request: Request, due: float | None, pace: Pace) -> Reply:
    prompt = prompt_of(request, pace)
    room = server.max_model_len - len(prompt) if server.max_model_len else None
    limits = (request.output_length or 1, pace.max_output, room)
    body = {
        "model": server.model,
        "prompt": prompt,
        "max_tokens": min(limit for limit in limits if limit),
        "ignore_eos": True,
        "stream_options": {"include_usage": True},
    }
    started = time.perf_counter()
    reply = Reply(len(prompt), 0 if due is None else started - due)
    try:
        for came, event in server.events("/v1/completions", body):
            match event:
                case {"error": _}:
                    reply.error = "the server ended its answer with an error: see its log"
                case {"choices": [_, *_]} if reply.first_token_seconds is None:
                    reply.first_token_seconds = came - started
                case {"usage": {"prompt_tokens_details": {"cached_tokens": int(cached)}}}:
                    reply.cached_tokens = cached
    except FAILURES as error:
        reply.error = server.explain(error)
    if reply.first_token_seconds is None and not reply.error:
        reply.error = "the server sent no token: see its log"
    return reply


def _when_due(requests: Sequence[Request], speed: float) -> Iterator[tuple[Request, float | None]]:
    """One that has no time goes as soon as it can."""
    stamps = (each.milliseconds for each in requests if each.milliseconds is not None)
    first, started = min(stamps, default=0), time.perf_counter()
    for request in requests:
        due = None
        if request.milliseconds is not None:
            due = started + (request.milliseconds - first) / 1000 / speed
            time.sleep(max(due - time.perf_counter(), 0))
        yield request, due


def send_trace(
    server: UsersServer, requests: Sequence[Request], pace: Pace, advance: Callable[[], None]
) -> list[Reply]:
    timed = _when_due(requests, pace.speed)
    return send_all(lambda each: _send(server, *each, pace), timed, pace.concurrency, advance)
