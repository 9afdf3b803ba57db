"""ReRoPE on real vLLM, at twice a model's training length: its loss, its recall and its time."""

import functools
import random
import statistics
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace

from bench.common.figures import Figure, lag_control, ratio_figure
from bench.common.options import Options
from bench.common.trials import interleave
from bench.sparse.engine import Engine, Method, attention_seconds, running
from bench.sparse.methods import Rows, solves
from bench.sparse.prompts import PROMPT_TOKENS, Case, load_tokenizer, texts_of
from harness.workspace import Workspace, temporary_workspace

_MODEL, _TRAINED = "HuggingFaceTB/SmolLM-135M", 2048
_REROPE: Method = {"ReRoPE": {}}
_SCORED_TOKENS, _TIMED_STEPS = 256, 16
_KEY_PLACES = (300, 1050, 1800, 2550)  # all beyond the window; the last within the training length
_PLANTED = "\n\nThe pass key is {0}. Remember it. {0} is the pass key.\n\n"
_QUESTION = "\n\nWhat is the pass key? The pass key is "


def _running(
    workspace: Workspace, method: Method | None, caches: bool
) -> AbstractContextManager[Engine]:
    length = PROMPT_TOKENS + 128
    overrides = {"max_position_embeddings": length}
    return running(
        workspace, method, caches=caches, model=_MODEL, max_model_len=length, hf_overrides=overrides
    )


def _cases(texts: Sequence[str]) -> list[Case]:
    """Each passkey has a prompt of its own."""
    encode = functools.partial(
        load_tokenizer(_MODEL).encode, add_special_tokens=False, verbose=False
    )
    cases, rng, cut = [], random.Random(0), PROMPT_TOKENS - _SCORED_TOKENS
    for tokens in map(encode, texts):
        cases.append(Case("text", tokens[:cut], tokens[cut:PROMPT_TOKENS], _SCORED_TOKENS))
        for at in _KEY_PLACES:
            key = str(rng.randrange(10_000, 100_000))
            prompt = [*tokens[:at], *encode(_PLANTED.format(key)), *tokens[at:]][:PROMPT_TOKENS]
            cases.append(Case("passkey", prompt, encode(_QUESTION + key), len(encode(key))))
    return cases


def _scores(cases: Sequence[Case], rows: Rows) -> tuple[float, int]:
    pairs = list(zip(cases, rows, strict=True))
    losses = [
        -each[range(case.scored), case.fed].mean() for case, each in pairs if case.kind == "text"
    ]
    return statistics.fmean(losses), sum(solves(*each) for each in pairs if each[0].kind != "text")


def _quality(workspace: Workspace, cases: Sequence[Case]) -> Iterator[Figure]:
    from bench.sparse.teacher_forcing import feed

    truncated = [replace(case, prompt=case.prompt[len(case.fed) - _TRAINED :]) for case in cases]
    with _running(workspace, None, True) as engine:
        plain_loss, plain_keys = _scores(cases, engine.run(feed, cases, False)[0])
        short_loss, short_keys = _scores(cases, engine.run(feed, truncated, False)[0])
    with _running(workspace, _REROPE, True) as engine:
        loss, keys = _scores(cases, engine.run(feed, cases, False)[0])
    asked = sum(case.kind != "text" for case in cases)
    yield Figure(
        f"Loss at {PROMPT_TOKENS:,} tokens, less that with only the last {_TRAINED:,}",
        f"{loss - short_loss:+.3f}",
        target="<= 0.1",
        met=loss - short_loss <= 0.1,
        detail=f"ReRoPE {loss:.2f}, truncated {short_loss:.2f}, plain RoPE {plain_loss:.2f}",
    )
    yield Figure(
        "Distant passkeys",
        f"{keys} of {asked}",
        target=">= 5 of 8",
        met=keys / asked >= 5 / 8,
        detail=f"truncated {short_keys}, plain RoPE {plain_keys}",
    )


def _times(workspace: Workspace, prompt: Sequence[int], rounds: int) -> Iterator[Figure]:
    """One run gives both times, so `interleave` only orders the runs."""
    runs: dict[str, list[tuple[float, float]]] = {"dense": [], "ReRoPE": []}

    def run(name: str, engine: Engine) -> float:
        runs[name].append(engine.run(attention_seconds, prompt, _TIMED_STEPS))
        return 0

    with _running(workspace, None, False) as dense, _running(workspace, _REROPE, False) as ours:
        engines = zip(runs, (dense, ours), strict=True)
        interleave({name: functools.partial(run, name, each) for name, each in engines}, rounds)
    for index, stage in enumerate(("prefill of", "a decode step at")):
        usual, capped = ([each[index] for each in series[1:]] for series in runs.values())
        yield ratio_figure(
            f"Attention's time in {stage} {PROMPT_TOKENS:,} tokens, ReRoPE over dense",
            capped,
            usual,
            control=lag_control(usual),
            most=1.5,
        )


def measure(options: Options) -> list[Figure]:
    cases = _cases(texts_of(options)[-2:])
    with temporary_workspace() as workspace:
        return [*_quality(workspace, cases), *_times(workspace, cases[-1].prompt, options.rounds)]
