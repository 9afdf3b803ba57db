"""The request layer over HTTP: what a hit saves, what a miss costs, and what drafts gain."""

import json
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from bench.answers.pairs import FREER, Pair, read_pairs
from bench.common.figures import UCM, Figure, ratio_figure, speed_figure
from bench.common.options import Options
from bench.common.trials import say
from bench.engine.servers import PLAIN, Engines, engines, settle
from harness.server import Server

ANSWER_TOKENS = 64
DRAFT_TOKENS = 8
_PLAIN_AGAIN = "plain again"
_ACCEPTED, _DRAFTED = "spec_decode_num_accepted_tokens_total", "spec_decode_num_draft_tokens_total"
_NGRAMS = {"ngram": {}, "ngram 2 to 5": {"prompt_lookup_min": 2, "prompt_lookup_max": 5}}


@dataclass(frozen=True)
class Reply:
    seconds: float
    text: str
    tokens: int


def _ask(server: Server, text: str, tokens: int = ANSWER_TOKENS) -> Reply:
    body = {"messages": [{"role": "user", "content": text}], "temperature": 0, "max_tokens": tokens}
    started = time.perf_counter()
    reply = server.post("/v1/chat/completions", body)
    seconds = time.perf_counter() - started
    answer = reply["choices"][0]["message"]["content"]
    return Reply(seconds, answer, reply["usage"]["completion_tokens"])


def _rewordings(count: int) -> list[Pair]:
    english = [pair for pair in read_pairs(FREER) if pair.is_same and not pair.is_chinese]
    return random.Random(0).sample(english, min(count, len(english)))


def _start_ucm(side_by_side: Engines, **features: bool) -> None:
    layer = {"cache_path": str(side_by_side.workspace.root), "features": features}
    side_by_side.start(UCM, side_by_side.ucm_flags(ucm_serving=layer))


def _ask_each(servers: dict[str, Server], text: str, tokens: int) -> dict[str, Reply]:
    replies = {}
    for name in random.Random(text).sample(list(servers), len(servers)):
        settle()
        replies[name] = _ask(servers[name], text, tokens)
    return replies


def _seconds(rounds: Sequence[dict[str, Reply]]) -> dict[str, list[float]]:
    return {name: [replies[name].seconds for replies in rounds] for name in rounds[0]}


def measure_hits(options: Options) -> list[Figure]:
    whole, short, hits = [], [], []
    with engines() as side_by_side:
        side_by_side.start(PLAIN)
        side_by_side.start(_PLAIN_AGAIN)
        _start_ucm(side_by_side, enable_similarity_search=True)
        side_by_side.wait_until_ready()
        servers = side_by_side.servers
        _ask_each(servers, "Hello", 1)  # the first chat compiles its template
        for pair in _rewordings(16 * options.repeats):
            say(pair.stored)
            before = servers[UCM].metric("generation_tokens_total")
            short.append(_ask_each(servers, pair.stored, 1))
            whole.append(_ask_each(servers, pair.stored, ANSWER_TOKENS))
            hits.append(_ask(servers[UCM], pair.stored))
            generated = servers[UCM].metric("generation_tokens_total") - before
            if (hits[-1].text, generated) != (whole[-1][PLAIN].text, 1 + hits[-1].tokens):
                raise RuntimeError(f"{pair.stored!r} did not miss twice and then hit, as it should")
    times, brief = _seconds(whole), _seconds(short)
    control = times[_PLAIN_AGAIN], times[PLAIN]
    hit_times = [hit.seconds for hit in hits]
    share = statistics.median(a / b for a, b in zip(hit_times, times[PLAIN], strict=True))

    def with_added(name: str) -> list[float]:
        rounds = zip(times[PLAIN], brief[name], brief[PLAIN], strict=True)
        return [answer + ours - plain for answer, ours, plain in rounds]

    return [
        replace(
            ratio_figure("An exact hit over generating", hit_times, times[PLAIN], most=0.01),
            result=f"{share:.4f}",
        ),
        ratio_figure("A miss over no UCM", times[UCM], times[PLAIN], control=control, most=1.02),
        ratio_figure(
            "  from the time added to an answer of one token",
            with_added(UCM),
            times[PLAIN],
            control=(with_added(_PLAIN_AGAIN), times[PLAIN]),
            most=1.02,
        ),
    ]


def measure_drafts(options: Options) -> list[Figure]:
    """Similar hits are off, so the model answers every rewording."""
    rounds = []
    counts: dict[tuple[str, str], float] = defaultdict(float)
    with engines() as side_by_side:
        side_by_side.start(PLAIN)
        for name, lookup in _NGRAMS.items():
            config = {"method": "ngram", "num_speculative_tokens": DRAFT_TOKENS, **lookup}
            side_by_side.start(name, ["--speculative-config", json.dumps(config)])
        _start_ucm(side_by_side, enable_drafts=True)
        side_by_side.wait_until_ready()
        servers = side_by_side.servers
        _ask_each(servers, "Hello", 8)
        counters = [(name, each) for name in (UCM, *_NGRAMS) for each in (_ACCEPTED, _DRAFTED)]
        for pair in _rewordings(20 * options.repeats):
            say(pair.asked)
            _ask(servers[UCM], pair.stored)
            before = {(name, each): servers[name].metric(each) for name, each in counters}
            rounds.append(_ask_each(servers, pair.asked, ANSWER_TOKENS))
            for name, each in counters:
                counts[name, each] += servers[name].metric(each) - before[name, each]
    times = _seconds(rounds)
    tokens = {name: sum(replies[name].tokens for replies in rounds) for name in times}
    rates = ", ".join(f"{name} {tokens[name] / sum(times[name]):.1f}" for name in times)
    same = sum(replies[UCM].text == replies[PLAIN].text for replies in rounds)
    accepted = {name: counts[name, _ACCEPTED] for name in (UCM, *_NGRAMS)}
    best = max(accepted[name] for name in _NGRAMS)
    shares = (f"{name} {accepted[name]:.0f} of {counts[name, _DRAFTED]:.0f}" for name in accepted)
    return [
        speed_figure(
            "Tokens a second on reworded questions",
            times,
            least=1,
            note=f"Over all answers: {rates}. {same} of {len(rounds)} equal plain vLLM's",
        ),
        Figure(
            "Accepted draft tokens, over ngram's",
            f"{accepted[UCM] / max(1, best):.1f}",
            target="> 1",
            met=accepted[UCM] > best,
            detail=f"{', '.join(shares)}; {tokens[UCM]} tokens in all",
        ),
    ]
