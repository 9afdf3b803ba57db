"""Chats that together outgrow vLLM's pool, with UCM and without."""

import random
from dataclasses import replace

from bench.common.figures import UCM, Figure, ratio_figure
from bench.common.options import Options
from bench.common.trials import say
from bench.engine.servers import PLAIN, Answer, ask, engines, prompt

USERS = 4
OPENING_TOKENS = 1200
TURN_TOKENS = 48  # the last answer and the next message
POOL_TOKENS = 3072
_BLOCK_TOKENS = 128


def _share(answers: list[Answer], source: str) -> str:
    total = sum(sum(vars(answer.sources).values()) for answer in answers)
    return f"{sum(getattr(answer.sources, source) for answer in answers) / total:.0%}"


def measure(options: Options) -> list[Figure]:
    """The users take turns, and each server gets the same transcripts."""
    turns = 1 + 2 * options.repeats
    flags = [
        f"--block-size={_BLOCK_TOKENS}",
        f"--num-gpu-blocks-override={POOL_TOKENS // _BLOCK_TOKENS}",
        f"--max-model-len={POOL_TOKENS - 2 * _BLOCK_TOKENS}",
    ]
    longest = OPENING_TOKENS + turns * TURN_TOKENS
    chats = [prompt(f"chat {user}", longest) for user in range(USERS)]
    answers: dict[str, list[Answer]] = {UCM: [], PLAIN: []}
    order = random.Random(0)
    with engines(flags) as side_by_side:
        side_by_side.start(PLAIN)
        side_by_side.start(UCM, side_by_side.ucm_flags())
        side_by_side.wait_until_ready()
        for turn in range(turns):
            say(f"Turn {turn + 1} of {turns}")
            for chat in chats:
                history = chat[: OPENING_TOKENS + turn * TURN_TOKENS]
                for name in order.sample(list(answers), len(answers)):
                    answers[name].append(ask(side_by_side.servers[name], history))
                if answers[UCM][-1].text != answers[PLAIN][-1].text:
                    raise RuntimeError(f"the servers' answers differ in turn {turn + 1}")
    ours, plain = (answers[name][USERS:] for name in (UCM, PLAIN))
    over, under = ([answer.seconds for answer in each] for each in (ours, plain))
    figure = ratio_figure(
        "First token of a later turn, UCM over none",
        over,
        under,
        control=(over[::2], over[1::2]),
        most=0.2,
    )
    note = (
        f"{USERS} chats of {OPENING_TOKENS:,} tokens and {TURN_TOKENS} more a turn, in a pool of "
        f"{POOL_TOKENS:,}. UCM served {_share(ours, 'connector')} of the tokens; without it, "
        f"vLLM's own cache served {_share(plain, 'own_cache')}"
    )
    return [replace(figure, note=note)]
